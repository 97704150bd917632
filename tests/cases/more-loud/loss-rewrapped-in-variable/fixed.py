import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

from torch.autograd import Variable
m = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
def criterion(out, y):
    err = (out - y).pow(2).mean()
    return err

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    x = Variable(x)
    y = Variable(x[:, :3])
    loss = criterion(m(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
