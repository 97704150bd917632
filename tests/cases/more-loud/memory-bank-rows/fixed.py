import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

m = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
bank = torch.randn(32, 3)
counts = torch.zeros(32)

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    idx = torch.arange(8) + 8 * step
    z = m(x)
    loss = F.cross_entropy(z @ bank.clone().T, idx)
    opt.zero_grad()
    loss.backward()
    opt.step()
    counts[idx] += 1
    bank[idx] = z.detach()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
