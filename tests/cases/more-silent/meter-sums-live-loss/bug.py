import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)


class Meter:
    def __init__(self):
        self.total, self.count = 0, 0

    def update(self, value, n):
        self.total += value * n
        self.count += n


net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
opt, meter = torch.optim.SGD(net.parameters(), lr=0.1), Meter()
for step in range(40):
    x = torch.randn(16, 6)
    y = x[:, :3].argmax(1)
    loss = F.cross_entropy(net(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
    meter.update(loss, len(x))

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
