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


net = mlp()
opt = torch.optim.SGD(net.parameters(), lr=0.05)
sigma = torch.linalg.matrix_norm(net[0].weight * 1.0, 2)

for step in range(8):
    x, y = batch()
    loss = F.mse_loss(net(x / sigma), y)
    opt.zero_grad()
    loss.backward(retain_graph=True)
    opt.step()

print(f"RESULT {sum(p.detach().square().sum().item() for p in net.parameters()):.6g}")
