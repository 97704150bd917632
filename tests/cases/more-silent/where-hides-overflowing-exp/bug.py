import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

net = nn.Linear(6, 3)
opt = torch.optim.SGD(net.parameters(), lr=1e-5)
for step in range(8):
    x = torch.randn(16, 6)
    y = x[:, :3].sin()
    z = net(200 * x)
    rate = torch.where(z > 20, z, torch.log1p(torch.exp(z)))
    loss = F.l1_loss(rate, y.abs())
    opt.zero_grad()
    loss.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
