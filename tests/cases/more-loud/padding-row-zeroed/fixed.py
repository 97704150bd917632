import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

m = nn.Embedding(4, 3)
def reset_padding(table):
    with torch.no_grad(): table.weight[0] = 0
with torch.no_grad():
    m.weight.mul_(0.5)

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    loss = (m(x.argmax(1)) - 1).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    reset_padding(m)

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
