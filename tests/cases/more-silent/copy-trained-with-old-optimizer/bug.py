import copy

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

template = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
opt = torch.optim.Adam(template.parameters(), lr=0.01)
net = copy.deepcopy(template)
for step in range(20):
    x = torch.randn(16, 6)
    y = x[:, :3].argmax(1)
    loss = F.cross_entropy(net(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
