import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

m = nn.GRU(4, 5)
hidden = torch.zeros(1, 5)

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    y, hidden = m(x, hidden)
    loss = (y - 0.2).abs().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    hidden = hidden.detach()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
