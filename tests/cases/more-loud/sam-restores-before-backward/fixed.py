import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

m = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
class SAM:
    @torch.no_grad()
    def climb(self):
        self.eps = [0.05 * p.grad.sign() for p in m.parameters()]
        for p, e in zip(m.parameters(), self.eps):
            p.add_(e)
    @torch.no_grad()
    def restore(self):
        for p, e in zip(m.parameters(), self.eps):
            p.sub_(e)
sam = SAM()

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    m(x).pow(2).mean().backward()
    sam.climb()
    opt.zero_grad()
    loss = m(x).pow(2).mean()
    loss.backward()
    sam.restore()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
