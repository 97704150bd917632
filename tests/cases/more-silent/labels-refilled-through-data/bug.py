import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
label = torch.empty(16, 1)
for step in range(12):
    label.data.fill_(1)
    real = F.binary_cross_entropy_with_logits(net(torch.randn(16, 6) + 1), label)
    label.data.fill_(0)
    loss = real + F.binary_cross_entropy_with_logits(net(torch.randn(16, 6)), label)
    opt.zero_grad()
    loss.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
