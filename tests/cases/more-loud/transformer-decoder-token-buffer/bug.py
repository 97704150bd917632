import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

m = nn.ModuleList([nn.Embedding(5, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.Linear(8, 5)])

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    tokens = torch.zeros(8, 4, dtype=torch.long)
    tokens[:, 0] = x.argmax(1)
    loss = 0
    for t in range(1, 4):
        e = m[0](tokens[:, :t])
        logits = m[2](m[1](e)[:, -1])
        loss += F.cross_entropy(logits, x.argmin(1))
        tokens[:, t] = logits.argmax(1)
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
