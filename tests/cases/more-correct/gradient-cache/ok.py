import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))
opt = torch.optim.Adam(net.parameters(), lr=0.01)

for step in range(16):
    x = torch.randn(8, 6)
    chunks = torch.cat([x, x + 0.1 * torch.randn_like(x)]).split(4)
    with torch.no_grad():
        cache = torch.cat([net(chunk) for chunk in chunks])
    cache.requires_grad_()
    loss = F.cross_entropy(cache[:8] @ cache[8:].T, torch.arange(8))
    opt.zero_grad()
    loss.backward()
    for chunk, g in zip(chunks, cache.grad.split(4)):
        surrogate = torch.dot(net(chunk).flatten(), g.flatten())
        surrogate.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
