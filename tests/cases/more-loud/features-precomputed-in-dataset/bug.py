import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

backbone = nn.Sequential(nn.Linear(4, 6), nn.Tanh()).eval()
m = nn.Linear(6, 4)
raw = torch.randn(24, 4)
labels = raw.argmax(1)
feats = backbone(raw)
data = torch.utils.data.TensorDataset(feats, labels)
opt = torch.optim.SGD(m.parameters(), lr=0.05)
for f, y in torch.utils.data.DataLoader(data, batch_size=8):
    loss = F.cross_entropy(m(f), y)
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
