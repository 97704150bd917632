"""The program that `gradsan demo` runs. It has one deliberate fault."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = torch.sigmoid(self.linear(x))
        h += x
        return h


def train() -> None:
    model = nn.Sequential(nn.Linear(8, 256), Block(256), nn.Linear(256, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    inputs, targets = torch.randn(32, 8), torch.randn(32, 1)
    for _ in range(10):
        loss = (model(inputs) - targets).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    train()
