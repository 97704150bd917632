import copy

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

query = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))
key = copy.deepcopy(query).requires_grad_(False)
queue = F.normalize(torch.randn(32, 4), dim=1)
opt = torch.optim.SGD(query.parameters(), lr=0.1)

for step in range(20):
    x = torch.randn(8, 6)
    q = F.normalize(query(x + 0.1 * torch.randn_like(x)), dim=1)
    for k, p in zip(key.parameters(), query.parameters()):
        k.data = 0.9 * k.data + 0.1 * p.data
    keys = F.normalize(key(x), dim=1)
    logits = torch.cat([(q * keys).sum(1, keepdim=True), q @ queue.clone().T], 1)
    queue.data[step % 4 * 8 : step % 4 * 8 + 8] = keys
    loss = F.cross_entropy(logits / 0.2, torch.zeros(8, dtype=torch.long))
    opt.zero_grad()
    loss.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in query.parameters())
print(f"RESULT {total:.17g}")
