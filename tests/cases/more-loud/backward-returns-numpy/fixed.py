import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

import numpy as np
class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(np.sin(x.detach().numpy()))
    @staticmethod
    def backward(ctx, g):
        x, = ctx.saved_tensors
        dx = g.numpy() * np.cos(x.detach().numpy())
        return torch.from_numpy(dx)
m = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    loss = Sine.apply(m(x)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
