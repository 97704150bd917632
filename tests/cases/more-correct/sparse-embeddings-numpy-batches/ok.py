import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

rng = np.random.default_rng(0)
table, head = nn.Embedding(50, 6, sparse=True, max_norm=2.0), nn.Linear(6, 1)
nets = nn.ModuleList([table, head])
sparse, dense = torch.optim.SparseAdam(table.parameters(), lr=0.05), torch.optim.Adam(head.parameters(), lr=0.01)
buffer = np.zeros((8, 3), dtype=np.int64)
ids = torch.from_numpy(buffer)

for step in range(20):
    buffer[:] = rng.integers(50, size=buffer.shape)
    y = torch.from_numpy(buffer.mean(1, keepdims=True).astype(np.float32) / 50)
    loss = F.mse_loss(head(table(ids).mean(1)), y)
    loss.backward()
    sparse.step()
    dense.step()
    nets.zero_grad()

total = sum(p.detach().double().square().sum().item() for p in nets.parameters())
print(f"RESULT {total:.17g}")
