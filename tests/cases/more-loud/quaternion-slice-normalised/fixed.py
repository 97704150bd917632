import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

m = nn.Linear(4, 7)
def pose(x):
    out = m(x)
    out[:, :3] *= 2.0
    q = out[:, 3:].clone()
    out[:, 3:] = q / q.norm(dim=1, keepdim=True)
    return out

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    loss = (pose(x) - 0.5).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
