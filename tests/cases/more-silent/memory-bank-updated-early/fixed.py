import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
bank = F.normalize(torch.randn(16, 4), dim=1)
for step in range(12):
    z = F.normalize(net(torch.randn(8, 6)), dim=1)
    index = torch.randperm(16)[:8]
    loss = F.cross_entropy(z @ bank.clone().T, index)
    bank.data.index_copy_(0, index, z.detach())
    opt.zero_grad()
    loss.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
