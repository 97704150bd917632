import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
m = nn.ParameterList([torch.randn(8, 4)])
def gram(f):
    return f.T @ f / len(f)
style = torch.randn(8, 4)
content = net(style + 1).detach()
target = gram(net(style))
opt = torch.optim.LBFGS(m.parameters(), max_iter=4)
def closure():
    opt.zero_grad()
    f = net(m[0])
    loss = F.mse_loss(gram(f), target) + F.mse_loss(f, content)
    loss.backward()
    return loss
opt.step(closure)

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
