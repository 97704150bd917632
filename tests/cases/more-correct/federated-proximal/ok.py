import copy

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

server = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))

for communication in range(4):
    states = []
    for client in range(3):
        local = copy.deepcopy(server)
        opt = torch.optim.SGD(local.parameters(), lr=0.1)
        for step in range(3):
            x = torch.randn(16, 6)
            y = x[:, :3].argmax(1)
            drift = sum((p - q).square().sum() for p, q in zip(local.parameters(), server.parameters()))
            loss = F.cross_entropy(local(x + 0.1 * client), y) + 0.05 * drift
            opt.zero_grad()
            loss.backward()
            opt.step()
        states.append(local.state_dict())
    server.load_state_dict({k: torch.stack([s[k] for s in states]).mean(0) for k in states[0]})

total = sum(p.detach().double().square().sum().item() for p in server.parameters())
print(f"RESULT {total:.17g}")
