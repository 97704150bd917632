import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

m = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
history = []
def integrate(v):
    a = v.detach().cpu().numpy()
    return torch.from_numpy(a.cumsum(0))

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    out = m(x)
    history.append(out.detach().numpy().mean())
    loss = F.mse_loss(integrate(out), x[:, :3])
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
