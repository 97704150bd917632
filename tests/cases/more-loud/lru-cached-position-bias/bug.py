import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

import functools
m = nn.ModuleList([nn.Linear(4, 3), nn.Embedding(8, 3)])
@functools.lru_cache
def positions(n):
    return torch.arange(n)
@functools.lru_cache
def bias(n):
    return m[1](positions(n)).tanh()

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    loss = (m[0](x) + bias(len(x))).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
