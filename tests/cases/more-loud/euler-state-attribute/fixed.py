import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

m = nn.Linear(4, 1)
class Pendulum:
    def __init__(self):
        self.angle = torch.ones(8, 1)
        self.speed = torch.zeros(8, 1)
    def advance(self, torque):
        self.speed += 0.1 * (torque - torch.sin(self.angle))
        self.angle = self.angle + 0.1 * self.speed

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    sim = Pendulum()
    for t in range(4):
        sim.advance(m(x))
    loss = sim.angle.pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
