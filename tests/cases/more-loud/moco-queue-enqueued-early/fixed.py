import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

m = nn.Linear(4, 6)
queue = F.normalize(torch.randn(6, 32), dim=0)
ptr = torch.zeros(1, dtype=torch.long)
@torch.no_grad()
def enqueue(k):
    i = int(ptr)
    queue[:, i:i + 8] = k.T
    ptr[0] = (i + 8) % 32

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    q = F.normalize(m(x), dim=1)
    k = F.normalize(m(x + 0.1), dim=1).detach()
    neg = torch.einsum("nc,ck->nk", q, queue.clone().detach())
    logits = torch.cat([(q * k).sum(1, keepdim=True), neg], 1)
    logits /= 0.2
    enqueue(k)
    loss = F.cross_entropy(logits, torch.zeros(8, dtype=torch.long))
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
