import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
opt = torch.optim.SGD(net.parameters(), lr=0.1)

for step in range(12):
    x = torch.randn(16, 6)
    y = x[:, :3].argmax(1)
    delta = torch.zeros_like(x, requires_grad=True)
    for k in range(3):
        attack = F.cross_entropy(net(x + delta), y)
        attack.backward()
        delta.data = (delta + 0.04 * delta.grad.sign()).clamp(-0.1, 0.1)
        delta.grad.zero_()
    loss = F.cross_entropy(net(x + delta.detach()), y)
    opt.zero_grad()
    loss.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
