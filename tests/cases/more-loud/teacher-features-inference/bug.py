import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

backbone = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
m = nn.Linear(3, 4)
@torch.inference_mode()
def accuracy(f, y):
    return (m(f).argmax(1) == y).float().mean().item()
@torch.inference_mode()
def extract(x):
    return backbone(x)

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    f, y = extract(x), x.argmax(1)
    accuracy(f, y)
    loss = F.cross_entropy(m(f), y)
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
