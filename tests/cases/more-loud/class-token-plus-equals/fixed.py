import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

m = nn.ParameterDict({"cls": torch.randn(1, 4), "pos": torch.randn(9, 4)})
def embed(x):
    x += m["pos"][1:]
    token = m["cls"].view(1, -1)
    token = token + m["pos"][:1]
    return torch.cat([token, x])

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    loss = embed(x).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
