import copy
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

torch.manual_seed(3)


def mlp(i=6, o=1):
    return nn.Sequential(nn.Linear(i, 12), nn.ReLU(inplace=True), nn.Linear(12, o))


def batch(n=16):
    x = torch.randn(n, 6)
    x -= x.mean(0)
    return x, x[:, :1].sin() + 0.5 * x[:, 1:2]


net = nn.Embedding(9, 6, max_norm=1.0)
opt = torch.optim.SGD(net.parameters(), lr=0.05)

for step in range(8):
    x, y = batch()
    a, b = net(torch.randint(9, (16,))), net(torch.randint(9, (16,)))
    loss = F.mse_loss(a * b, x)
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().square().sum().item() for p in net.parameters()):.6g}")
