"""A model that no global holds is named by the statement that built it, and never after one of its layers."""

import pytest
import torch
from torch import nn

import gradsan


class Pair(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.first, self.last = first, nn.Linear(2, 2)

    def forward(self, x):
        return self.last(self.first(x))


class Wrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


def whole():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    return net.train()


def wrapped():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    return Wrapper(net)


def from_layers():
    layers = []
    for _ in range(2):
        layer = nn.Linear(2, 2)
        layers.append(layer)
    return nn.Sequential(*layers)


def from_blocks():
    blocks = []
    for _ in range(2):
        block = nn.Sequential(nn.Linear(2, 2))
        blocks.append(block)
    return nn.Sequential(*blocks)


def around_a_layer():
    encoder = nn.Linear(2, 2)
    return Pair(encoder)


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (whole, "net.1.weight"),
        (wrapped, "net.module.1.weight"),
        (from_layers, "Sequential.1.weight"),
        (from_blocks, "Sequential.1.0.weight"),
        (around_a_layer, "Pair.last.weight"),
    ],
)
def test_the_name_of_a_parameter(build, name):
    with gradsan.watch() as watcher:
        model = build()
        optimizer = torch.optim.SGD(list(model.parameters())[:2], lr=0.1)
        for _ in range(20):
            model.zero_grad()
            model(torch.ones(1, 2)).sum().backward()
            optimizer.step()
    (finding,) = watcher.findings
    assert f"`{name}`" in finding.message
