"""Takes a device. On a GPU, it captures a whole step in a CUDA graph after three steps, and replays that."""

import sys

import torch
from torch import nn


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


device = sys.argv[1]
torch.manual_seed(0)
x = torch.randn(64, 16, device=device)
model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(inplace=True), nn.Linear(32, 4)).to(device)
optimizer = torch.optim.Adam(model.parameters(), 0.01, capturable=device == "cuda")


def step():
    optimizer.zero_grad()
    (Square.apply(model(x)) + 1).sqrt().mean().backward()
    optimizer.step()


if device == "cuda":
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
    step = graph.replay
for _ in range(10):
    step()
print("RESULT", sum(p.double().abs().sum().item() for p in model.parameters()))
