"""Trains a compiled model in one of several ways, and prints its bits and all that the compiler counted."""

import sys
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters, orig_code_map
from torch.utils.checkpoint import checkpoint

way, backend = sys.argv[1:]


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(0.1))

    def forward(self, x):
        return x + Round.apply(self.layers(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(2)), nn.Linear(8, 3)
        self.mixer = nn.GRU(8, 8) if way == "breaks" else None
        self.teacher = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) if way == "attention" else None

    def forward(self, x):
        if self.teacher is not None:
            x = torch.compiler.disable(self.teacher)(x[None])[0]
        for block in self.blocks:
            x = block(x)
            if self.mixer is not None and x.sum().item() < 1e9:
                x = self.mixer(x)[0].sqrt().nan_to_num().detach() + self.mixer(x)[0]
        return checkpoint(self.head, x, use_reentrant=False)


torch.manual_seed(0)
model = Model()
if model.teacher is not None:
    model.teacher.eval().requires_grad_(False)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
forward, update = model, optimizer.step
if way in {"whole", "sizes", "breaks", "attention"}:
    forward = torch.compile(model, backend=backend, fullgraph=way == "whole")
if way == "blocks":
    for each in model.blocks:
        each.compile(backend=backend)
if way == "optimizer":
    update = torch.compile(optimizer.step, backend=backend)


def train(x, y):
    optimizer.zero_grad()
    with torch.autocast("cpu") if way == "blocks" else nullcontext():
        loss = F.cross_entropy(forward(x), y)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    update()
    return loss.detach()


train = torch.compile(train, backend=backend) if way == "step" else train
for step in range(60):
    size = 6 + step % 3 if way == "sizes" else 6
    loss = train(torch.randn(size, 8), torch.randint(3, (size,)))

print("RESULT", torch.cat([p.detach().flatten() for p in model.parameters()]).double().sum().item().hex())
print("RANDOM", torch.rand(1).item())
for group in ("stats", "aot_autograd", "inductor"):
    print(group, sorted(counters[group].items()))
print("compiled frames", len(orig_code_map.values))
print("graph breaks", sum(counters["graph_break"].values()))
