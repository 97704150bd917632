"""The module that each operation is drawn in, where a library's module calls the user's code."""

from contextlib import suppress

import pytest
import torch
from torch import nn

import gradsan
from gradsan.render.folding import Group, fold


def gate(x):
    h = torch.sigmoid(x)
    h += x
    return h


def through_helpers(x, depth=3):
    return through_helpers(x, depth - 1) if depth else gate(x)


class Gate(nn.Module):
    def forward(self, x):
        return gate(x)


class Wrapped(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
        self.encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
        self.adapter, self.head = nn.Linear(16, 16), nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.encoder(x))


def wrap_neighbours(net, layer):
    layer.activation, layer.linear1, layer.linear2 = gate, Wrapped(layer.linear1), Wrapped(layer.linear2)


WAYS = {
    "function": lambda net, layer: setattr(layer, "activation", gate),
    "helpers": lambda net, layer: setattr(layer, "activation", through_helpers),
    "module": lambda net, layer: setattr(layer, "activation", Gate()),
    "hook": lambda net, layer: layer.linear1.register_forward_hook(lambda module, args, out: gate(out)),
    "another module's parameters": lambda net, layer: setattr(layer, "activation", lambda x: gate(net.adapter(x))),
    "between the user's modules": wrap_neighbours,
}


def labels(group):
    return [label for each in group.members if isinstance(each, Group) for label in (each.label, *labels(each))]


def assert_in_second_layer(graph):
    [fault] = [node for node in graph.nodes if node.fault]
    assert fault.module.endswith("encoder.layers.1")
    assert [label for label in labels(fold(graph, 40)) if "#" in label] == []


def call(function, x, depth):
    return call(function, x, depth - 1) if depth else function(x)


@pytest.mark.parametrize("depth", [0, 12], ids=["shallow", "deep"])
@pytest.mark.parametrize("is_direct", [False, True], ids=["from a method", "from a function"])
@pytest.mark.parametrize("way", WAYS)
def test_a_callback_stays_in_the_layer_that_called_it(way, is_direct, depth):
    with suppress(RuntimeError), gradsan.watch() as watch:
        net = Net()
        WAYS[way](net, net.encoder.layers[1])
        call(net.encoder if is_direct else net, torch.ones(2, 1, 8), depth).sum().backward()
    assert_in_second_layer(watch.findings[0].graph)


def test_a_callback_stays_in_its_layer_in_a_light_step():
    def late_gate(x):
        h = torch.sigmoid(x)
        return h.add_(x) if step == 99 else h.add(x)

    with suppress(RuntimeError), gradsan.watch() as watch:
        net = Net()
        net.encoder.layers[1].activation = late_gate
        for step in range(100):  # noqa: B007
            net.zero_grad()
            net(torch.ones(2, 1, 8)).sum().backward()
    [graph] = [finding.graph for finding in watch.findings if finding.rule == "saved-tensor-modified"]
    assert any(line.inferred for line in graph.lines)
    assert_in_second_layer(graph)


def test_modules_that_take_turns_are_still_called_twice():
    with gradsan.watch():
        net = nn.ModuleDict({"a": nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), "b": Wrapped(nn.Linear(2, 2))})
        x = torch.ones(1, 2)
        for name in "aba":
            x = net[name](x)
        graph = gradsan.graph(x)._data
    [outer] = fold(graph, 40).members
    assert [each.label.partition(".")[2] for each in outer.members] == ["a", "b.base", "a #2"]
