import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

m = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
shift = torch.zeros(4, requires_grad=True)
z = (torch.randn(8, 4) * 0.1).requires_grad_()
opt = torch.optim.Adam([shift, z, *m.parameters()], lr=0.05)
for step in range(3):
    loss = (m(z + shift) - 1).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
