import copy

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))

for task in range(8):
    before = copy.deepcopy(net.state_dict())
    phase = torch.rand(())
    for k in range(4):
        x = torch.randn(10, 1)
        net.zero_grad()
        F.mse_loss(net(x), (x + phase).sin()).backward()
        for p in net.parameters():
            p.data -= 0.05 * p.grad.data
    after = net.state_dict()
    rate = 0.5 * (1 - task / 8)
    net.load_state_dict({k: before[k] + rate * (after[k] - before[k]) for k in before})

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
