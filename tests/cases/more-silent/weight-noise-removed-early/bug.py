import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(12):
    x = torch.randn(16, 6)
    y = x[:, :3].argmax(1)
    clean = net[2].weight.data.clone()
    net[2].weight.data.add_(0.2 * torch.randn_like(clean))
    loss = F.cross_entropy(net(x), y)
    opt.zero_grad()
    net[2].weight.data.copy_(clean)
    loss.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
