import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

users, items = nn.Parameter(torch.randn(10, 4)), nn.Parameter(torch.randn(10, 4))
opt = torch.optim.Adam([users, items], lr=0.05)
for epoch in range(3):
    nodes = torch.cat([users, items])
    for batch in range(6):
        u, i = torch.randint(10, (2, 16))
        score = (nodes[u] * nodes[i + 10]).sum(1)
        loss = F.mse_loss(score, ((u + i) % 2).float())
        opt.zero_grad()
        loss.backward()
        opt.step()

total = sum(p.detach().double().square().sum().item() for p in [users, items])
print(f"RESULT {total:.17g}")
