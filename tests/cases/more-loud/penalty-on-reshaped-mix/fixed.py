import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

m = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    fake = torch.randn(8, 2, 2).detach()
    mix = (0.5 * x.view(8, 2, 2) + 0.5 * fake).requires_grad_()
    out = m(mix.flatten(1))
    g, = torch.autograd.grad(out.sum(), mix, create_graph=True)
    loss = (g.flatten(1).norm(dim=1) - 1).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
