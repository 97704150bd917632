import copy

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
opt = torch.optim.Adam(net.parameters(), lr=0.01)

for task in range(10):
    learner = copy.deepcopy(net)
    inner = torch.optim.SGD(learner.parameters(), lr=0.1)
    x = torch.randn(16, 6)
    y = x[:, :3].sin()
    for k in range(2):
        loss = F.mse_loss(learner(x[:8]), y[:8])
        inner.zero_grad()
        loss.backward()
        inner.step()
    inner.zero_grad()
    F.mse_loss(learner(x[8:]), y[8:]).backward()
    for p, q in zip(net.parameters(), learner.parameters()):
        p.grad = q.grad.clone()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
