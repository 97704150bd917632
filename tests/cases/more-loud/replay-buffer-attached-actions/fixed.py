import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

from collections import deque, namedtuple
Item = namedtuple("Item", "state action reward")
actor = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
m = nn.Linear(7, 1)
replay = deque(maxlen=10)

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    action = actor(x)
    reward = -action.detach().pow(2).sum(1, keepdim=True)
    replay.append(Item(x, action.detach(), reward))
    s, a, r = (torch.cat(c) for c in zip(*replay))
    loss = F.mse_loss(m(torch.cat([s, a], 1)), r)
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
