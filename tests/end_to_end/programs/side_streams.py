"""Two models train on two CUDA streams, and a third stream updates them. The side streams lag behind the host."""

import torch
import torch.nn.functional as F
from torch import nn


def lag():
    """Fill this stream's free memory with NaN, which a read that comes too early will find. Then stall it."""
    [torch.full((size,), torch.nan, device="cuda") for size in (1, 1, 1, 1, 256, 2048) * 8]
    torch.cuda._sleep(60_000_000)


def differentiate(model):
    model.zero_grad()
    F.mse_loss(model(x).square().add(1).sqrt(), y).backward()


torch.manual_seed(0)
x, y = torch.randn(64, 16, device="cuda"), torch.randn(64, 4, device="cuda")
models = nn.ModuleList(nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)) for _ in range(2)).cuda()
optimizer = torch.optim.Adam(models.parameters(), 0.01, fused=True)
main, side, last = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()
for _ in range(30):
    main.wait_stream(last)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        lag()
        differentiate(models[0])
    differentiate(models[1])
    last.wait_stream(main)
    last.wait_stream(side)
    with torch.cuda.stream(last):
        lag()
        nn.utils.clip_grad_norm_(models.parameters(), 1.0)
        optimizer.step()
torch.cuda.synchronize()
print("RESULT", sum(p.double().abs().sum().item() for p in models.parameters()))
