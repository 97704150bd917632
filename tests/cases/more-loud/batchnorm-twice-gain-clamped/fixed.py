import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

class PositiveNorm(nn.BatchNorm1d):
    def forward(self, x):
        with torch.no_grad():
            if self.weight.min() < 0.1: self.weight.clamp_(min=0.1)
        return super().forward(x)
m = nn.Sequential(nn.Linear(4, 6), PositiveNorm(6), nn.ReLU(inplace=True), nn.Linear(6, 3))

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    a = m(x)
    b = m(x.flip(1))
    loss = F.mse_loss(a, b)
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
