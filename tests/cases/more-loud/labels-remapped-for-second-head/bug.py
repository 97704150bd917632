import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

m = nn.ModuleDict({"fine": nn.Linear(4, 4), "coarse": nn.Linear(4, 2)})

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    y = x.argmax(1) + 1
    y -= 1
    loss = F.cross_entropy(m["fine"](x), y)
    y //= 2
    loss += F.cross_entropy(m["coarse"](x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
