"""`gradsan.graph`, and the files that it saves."""

import gc
import re
import subprocess
import sys
import threading
import weakref
from itertools import combinations
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import gradsan
from gradsan.render.folding import boxes, fold, span


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4, bias=False)

    def forward(self, x):
        y = torch.tanh(x)
        return torch.sigmoid(self.fc(y))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.exp()


def faults(graph):
    return {node.name: node.fault for node in graph._data.nodes if node.fault}


def test_nodes_carry_lines_and_saved_tensors():
    with gradsan.watch():
        x = torch.ones(8, 4, requires_grad=True)
        data = gradsan.graph(x.sigmoid().sum())._data
    assert [node.name for node in data.nodes][1:] == ["SigmoidBackward0", "SumBackward0"]
    assert [(edge.source, edge.target, edge.broken) for edge in data.edges] == [(0, 1, False), (1, 2, False)]
    line, [saved] = data.line_of(data.nodes[1]), data.nodes[1].saved
    assert line.text[line.column - 1 : line.end_column - 1] == "x.sigmoid()"
    assert (saved.name, saved.description, saved.size, saved.state) == ("result", "float32[8, 4]", 128, "kept")
    assert data.notes == []


def test_operations_without_parameters_go_to_the_module_that_ran_them():
    with gradsan.watch():
        net = Net()
        data = gradsan.graph(net(torch.ones(2, 4, requires_grad=True)).sum())._data
    modules = [(node.name.partition("Back")[0], node.module.partition(".")[2]) for node in data.nodes]
    assert [pair for pair in modules if pair[0] in {"Tanh", "Mm", "Sigmoid", "Exp"}] == [
        *[(name, f"blocks.{n}{fc}") for n in (0, 1) for name, fc in (("Tanh", ""), ("Mm", ".fc"), ("Sigmoid", ""))],
        ("Exp", ""),
    ]
    assert data.nodes[-1].module == ""


def test_overwritten_tensor_is_marked_before_backward():
    with gradsan.watch():
        h = (torch.ones(3, requires_grad=True) * 2).relu_()
        assert faults(gradsan.graph(h.sum())) == {}
        k = h.sigmoid()
        k.mul_(2)
        graph = gradsan.graph(k.sum())
    if not gradsan.probe.private.ARE_SAVES_OPAQUE:
        assert faults(graph) == {"SigmoidBackward0": "its saved `result` was overwritten"}
    assert [(edge.source, edge.target) for edge in graph._data.edges if edge.broken] == [(2, 3)]


def test_without_a_watch_a_freed_graph_is_drawn():
    loss = torch.ones(3, requires_grad=True).exp().sum()
    loss.backward()
    graph = gradsan.graph(loss)
    assert "would add source lines" in repr(graph)
    assert repr(graph).startswith("<gradsan graph: 3 nodes")
    if not gradsan.probe.private.ARE_SAVES_OPAQUE:
        assert list(faults(graph)) == ["ExpBackward0"]


def test_tensor_without_a_graph_shows_its_cut():
    with gradsan.watch():
        graph = gradsan.graph(torch.ones(3, requires_grad=True).exp().detach().sum())
    assert list(faults(graph)) == ["detach"]
    assert "has no graph" in repr(gradsan.graph(torch.ones(1)))


def test_looking_keeps_nothing_alive_and_leaves_views_alone():
    layer = nn.Linear(2, 2)
    hidden = layer(torch.ones(2, 2))
    row = hidden.unbind()[0]
    hidden.mul_(2)
    square = hidden.square()
    graphs = [gradsan.graph(row), gradsan.graph(square)]
    assert "the tensor's base" in repr(graphs[0])
    alive = weakref.ref(hidden.untyped_storage())
    del hidden, row, square
    gc.collect()
    assert alive() is None
    torch.utils.swap_tensors(layer.weight, nn.Parameter(torch.zeros(2, 2)))


def test_bad_arguments(tmp_path):
    with pytest.raises(TypeError, match="takes a tensor, not float"):
        gradsan.graph(1.0)
    with pytest.raises(ValueError, match=r"must end in \.html, \.svg or \.dot"):
        gradsan.graph(torch.ones(1)).save(tmp_path / "graph.png")


@pytest.mark.parametrize(("length", "count"), [(0, 1), (1, 3), (20, 41), (3_000, 12)])
def test_svg_and_dot(tmp_path, length, count):
    x = y = torch.ones(2, requires_grad=True)
    with gradsan.watch():
        for _ in range(length):
            y = y.sin() + x  # "<&\>"
        graph = gradsan.graph(y)
    graph.save(tmp_path / "g.svg")
    graph.save(tmp_path / "g.dot")
    drawn = ElementTree.parse(tmp_path / "g.svg").findall("{*}g")
    places = {box.get("transform") for box in drawn}
    assert len(places) == len(drawn) == count
    dot = (tmp_path / "g.dot").read_text("utf-8")
    assert len(re.findall(r"n\d+ \[label", dot)) == 2 * length + 1
    assert len(re.findall(r"n\d+ -> n\d+", dot)) == 3 * length
    assert (r"# \"<&amp;\\>\"" in dot) == bool(length)
    assert [at for box in boxes(fold(graph._data, 40)) for at in span(box)] == list(range(2 * length + 1))


def test_svg_is_a_still_picture_and_leaves_no_thread(tmp_path):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    graph = gradsan.graph(encoder(torch.ones(1, 2, 8)).sum())
    before = threading.enumerate(), threading.stack_size()
    graph.save(tmp_path / "g.svg")
    assert (threading.enumerate(), threading.stack_size()) == before
    picture = ElementTree.parse(tmp_path / "g.svg").getroot()
    assert picture.find(".//{*}script") is None
    areas = []
    for box in picture.findall("{*}g"):
        x, y = map(int, re.findall(r"-?\d+", box.get("transform")))
        areas.append((x, y, x + int(box[0].get("width")), y + int(box[0].get("height"))))
    assert len(areas) == len(list(boxes(fold(graph._data, 150))))
    assert all(0 <= a[0] < a[2] <= int(picture.get("width")) and a[3] <= int(picture.get("height")) for a in areas)
    assert not any(a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3] for a, b in combinations(areas, 2))


@pytest.mark.slow
def test_repeated_looks_at_a_growing_graph_do_not_crash():
    program = """
import torch, gradsan
total = torch.ones(1, requires_grad=True)
for _ in range(12):
    for _ in range(10_000):
        total = total + 1
    text = repr(gradsan.graph(total))
del total
print(text)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "only the newest 9,999 nodes" in done.stdout
