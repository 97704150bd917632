import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

m = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
@torch.no_grad()
def target(x):
    return x[:, :3] * 0.9
@torch.no_grad()
def predict(x):
    return m(x)

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    y = target(x)
    loss = F.smooth_l1_loss(predict(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
