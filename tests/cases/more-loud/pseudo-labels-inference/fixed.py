import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

m = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    with torch.no_grad():
        probs = m(x).softmax(1)
        confidence = probs.max().item()
        labels = probs.argmax(1)
    loss = confidence * F.cross_entropy(m(x + 0.1), labels)
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
