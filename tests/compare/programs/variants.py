"""One training, which the words on the command line make in other ways, rightly or wrongly."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

given = sys.argv[1:]
device = "cuda" if "cuda" in given else "cpu"
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
parts = 4 if "micro" in given else 1
torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self, is_odd):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 33), nn.Linear(33, 16)
        self.is_odd = is_odd

    def forward(self, x):
        h = F.relu(self.up(self.norm(x)))
        if self.is_odd and "detached" in given:
            h = h.detach()
        return self.down(h) + (0.9 * x if self.is_odd and "shrunk" in given else x)


class Refactored(nn.Module):
    def __init__(self, old):
        super().__init__()
        self.stem, self.blocks, self.head = old[0], nn.ModuleList(old[1:3]), old[3]

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def build():
    model = nn.Sequential(nn.Linear(8, 16), Block(False), Block(True), nn.Linear(16, 4)).to(device)
    model = Refactored(model) if "refactored" in given else model
    if "fsdp" in given:
        from torch.distributed.fsdp import fully_shard

        for part in (model[1], model[2], model):
            fully_shard(part)
    elif ranks > 1:
        model = nn.parallel.DistributedDataParallel(model)
    return model, torch.optim.AdamW(model.parameters(), 1e-2, fused="fused" in given)


def save():
    torch.save([model.state_dict(), optimizer.state_dict()], "checkpoint.pt")


def resume():
    model, optimizer = build()
    weights, state = torch.load("checkpoint.pt")
    model.load_state_dict(weights)
    if "forgetful" not in given:
        optimizer.load_state_dict(state)
    return model, optimizer


if ranks > 1:
    dist.init_process_group("gloo")
data, labels = torch.rand(20, 16, 8).to(device), torch.randint(4, (20, 16)).to(device)
model, optimizer = resume() if "resume" in given else build()
if "compiled" in given:
    model = torch.compile(model, backend="aot_eager" if "quickly" in given else "inductor")
for step in range(3 if "resume" in given else 0, 3 if "stop" in given else 20):
    if step == 3 and "reload" in given:
        save()
        model, optimizer = resume()
    own = slice(0 if "unsplit" in given else rank, None, ranks)
    optimizer.zero_grad()
    for x, y in zip(data[step, own].chunk(parts), labels[step, own].chunk(parts), strict=True):
        loss = F.cross_entropy((model.module if "bypassed" in given else model)(x), y)
        (loss / (1 if "undivided" in given else parts * ranks if "twice" in given else parts)).backward()
    optimizer.step()
if "stop" in given:
    save()
