import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
anchors = []

for task in range(2):
    for step in range(12):
        x = torch.randn(16, 6)
        y = x[:, :3].argmax(1)
        loss = F.cross_entropy(net(x), (y + task) % 3)
        for p, old, importance in anchors:
            loss = loss + (importance * (p - old) ** 2).sum()
        opt.zero_grad()
        loss.backward()
        opt.step()
    fisher = [torch.zeros_like(p) for p in net.parameters()]
    for sample, label in zip(x, y):
        net.zero_grad()
        F.cross_entropy(net(sample), (label + task) % 3).backward()
        for f, p in zip(fisher, net.parameters()):
            f += p.grad.data**2 / len(x)
    anchors += [(p, p.detach().clone(), f) for p, f in zip(net.parameters(), fisher)]

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
