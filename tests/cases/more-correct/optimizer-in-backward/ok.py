import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
optimizers = {p: torch.optim.Adam([p], lr=0.01) for p in net.parameters()}


def update(p):
    optimizers[p].step()
    optimizers[p].zero_grad()


for p in net.parameters():
    p.register_post_accumulate_grad_hook(update)

for step in range(16):
    x = torch.randn(16, 6)
    y = x[:, :3].argmax(1)
    loss = F.cross_entropy(net(x), y)
    loss.backward()

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
