import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

class Quantise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        codes = (x * 4).round().long()
        ctx.mark_non_differentiable(codes)
        return codes / 4, codes
    @staticmethod
    def backward(ctx, g):
        return g
m = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    z, codes = Quantise.apply(m(x))
    loss = (z - 1).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
