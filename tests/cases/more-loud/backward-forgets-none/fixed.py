import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()
    @staticmethod
    def backward(ctx, g):
        return g * ctx.factor, None
m = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    loss = Scale.apply(m(x), 0.5).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
