import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

m = nn.Linear(4, 12)
def attend(x):
    q, k, v = m(x).view(8, 3, 4).unbind(1)
    q = q * 0.5
    scores = q @ k.T
    scores += torch.eye(8)
    return scores.softmax(-1) @ v

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    loss = F.mse_loss(attend(x), x)
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
