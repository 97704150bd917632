import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

m = nn.LSTMCell(4, 5)
h, c = torch.zeros(8, 5), torch.zeros(8, 5)

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    h = h.detach()
    for t in range(3):
        h, c = m(x * t, (h, c))
    loss = (h - 0.3).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
