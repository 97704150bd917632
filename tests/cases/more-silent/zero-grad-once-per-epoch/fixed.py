import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for epoch in range(3):
    for batch in range(6):
        opt.zero_grad()
        x = torch.randn(16, 6)
        y = x[:, :3].argmax(1)
        F.cross_entropy(net(x), y).backward()
        opt.step()

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
