import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

import copy
m = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
best = copy.deepcopy(m)

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    learner = copy.deepcopy(m)
    loss = learner(x).pow(2).mean()
    grads = torch.autograd.grad(loss, list(learner.parameters()))
    for p, g in zip(m.parameters(), grads):
        p.grad = g
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
