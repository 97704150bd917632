import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

m = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Linear(8, 1))
def recalibrate(x):
    with torch.no_grad():
        h = m[0](x)
        h -= 0.1
        m[1].running_mean.lerp_(h.mean(0), 0.1)
m.eval()

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    source = m(x).pow(2).mean()
    recalibrate(x + 1)
    loss = source + m(x + 1).abs().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
