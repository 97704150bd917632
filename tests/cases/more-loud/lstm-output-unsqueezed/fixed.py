import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

m = nn.ModuleList([nn.LSTM(4, 5), nn.Linear(5, 4)])
def predict(x):
    x.unsqueeze_(1)
    h, _ = m[0](x)
    p = torch.sigmoid(m[1](h[:, 0]))
    p = p.unsqueeze(1)
    return p

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    p = predict(x)
    loss = F.binary_cross_entropy(p, (x > 0).float())
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
