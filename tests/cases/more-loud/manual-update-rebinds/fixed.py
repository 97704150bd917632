import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

m = nn.Linear(4, 1)
w = torch.ones(4, requires_grad=True)

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    x = x - x.mean(0)
    loss = m(x * w).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    w = (w - 0.1 * w.grad).detach().requires_grad_()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
