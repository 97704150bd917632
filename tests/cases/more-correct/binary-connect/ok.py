import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
opt = torch.optim.Adam(net.parameters(), lr=0.01)
weights = [net[0].weight, net[2].weight]

for step in range(20):
    x = torch.randn(16, 6)
    y = x[:, :3].argmax(1)
    real = [w.data.clone() for w in weights]
    for w in weights:
        w.data.copy_(w.data.sign())
    opt.zero_grad()
    loss = F.cross_entropy(net(x), y)
    loss.backward()
    for w, kept in zip(weights, real):
        w.data.copy_(kept)
    opt.step()
    for w in weights:
        w.data.clamp_(-1, 1)

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
