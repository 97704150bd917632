import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

import torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.main = nn.Linear(4, 3)
        self.aux = nn.Linear(4, 3)
    def forward(self, x):
        return self.main(x), self.aux(x)
m = nn.parallel.DistributedDataParallel(Net())

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    out, aux = m(x)
    loss = out.pow(2).mean() + 0.4 * aux.pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
dist.destroy_process_group()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
