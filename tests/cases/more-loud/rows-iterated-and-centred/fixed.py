import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

m = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
def score(out):
    total = 0
    for row in out:
        row = row.clone()
        row[0] = 0
        total += row.logsumexp(0)
    return total

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    loss = score(m(x))
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
