"""The graph that a finding carries."""

from contextlib import suppress

import pytest
import torch
from torch import nn

import gradsan
from gradsan.findings.report import Report
from gradsan.findings.storage import read_report, write_report
from gradsan.render.html import page
from gradsan.rules.catalog import RULES


def findings_of(body):
    with suppress(RuntimeError), gradsan.watch() as watch:
        body()
    return watch.findings


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize(
    ("rule", "names"),
    [
        ("saved-tensor-modified", {"SigmoidBackward0"}),
        ("graph-freed", None),
        ("no-graph", None),
        ("hidden-write", {"sigmoid"}),
        ("nonfinite-gradient", {"sqrt"}),
        ("stale-value", {"cat"}),
        ("gradient-cut", {"tensor", "float"}),
    ],
)
def test_each_example_marks_one_node_and_its_edge(tmp_path, rule, names):
    path = tmp_path / "example.py"
    path.write_text(RULES[rule].text.split("## Faulty\n\n```python\n")[1].split("```")[0])
    code = compile(path.read_text(), str(path), "exec")
    [finding] = findings_of(lambda: exec(code, {"torch": torch, "nn": nn}))
    graph = finding.graph
    [fault] = [at for at, node in enumerate(graph.nodes) if node.fault]
    assert names is None or graph.nodes[fault].name in names
    assert {edge.target for edge in graph.edges if edge.broken} == {fault}
    assert graph.line_of(graph.nodes[fault]).file == str(path)
    write_report(Report(findings=[finding]), tmp_path / "report.json")
    stored = read_report(tmp_path / "report.json")
    assert stored.findings[0].graph == graph
    assert 'data-graph="1"' in page(stored)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rule", ["function-contract", "unused-input", "checkpoint-mismatch", "unexplained"])
def test_other_errors_are_still_explained(rule):
    example = RULES[rule].text.split("## Faulty\n\n```python\n")[1].split("```")[0]
    findings = findings_of(lambda: exec(example, {"torch": torch, "nn": nn}))
    assert [finding.rule for finding in findings] == [rule]
    assert f"[{rule}]" in page(Report(findings=findings))


def test_cut_through_python_stays_joined_to_the_loss():
    def train():
        w = nn.Parameter(torch.ones(2))
        number = w.sum().item()
        torch.tensor(number).exp().backward()

    [finding] = findings_of(train)
    names = [node.name for node in finding.graph.nodes]
    assert ("item", "tensor") in [(names[edge.source], names[edge.target]) for edge in finding.graph.edges]


def test_neighbourhood_is_bounded():
    def train():
        x = torch.ones(2, requires_grad=True)
        for turn in range(1_000):
            x = x.tanh()
            if turn == 500:
                x += 1
        x.sum().backward()

    [finding] = findings_of(train)
    graph = finding.graph
    assert (len(graph.nodes), graph.omitted) == (120, 883)
    assert [at for at, node in enumerate(graph.nodes) if node.fault] == [60]
    assert [at for at, node in enumerate(graph.nodes) if node.omitted] == [0, 119]


def chain_with_a_write(length):
    model = nn.Sequential(*[nn.Linear(2, 2) for _ in range(length)])
    x = torch.ones(1, 2)
    for at, layer in enumerate(model):
        x = layer(x).tanh()
        if at == length // 2:
            x += 1
    x.sum().backward()


def test_every_parameter_is_drawn_or_listed():
    [finding] = findings_of(lambda: chain_with_a_write(100))
    graph = finding.graph
    names = [each.name for each in (*graph.omitted_leaves, *(node for node in graph.nodes if node.kind == "leaf"))]
    wanted = [f"{layer}.{name}" for layer in range(100) for name in ("weight", "bias")]
    assert sorted(name.partition(".")[2] for name in names) == sorted(wanted)
    assert graph.lacks_leaves is False
    for leaf in graph.omitted_leaves:
        assert graph.nodes[leaf.near].omitted
    later = {leaf.name.partition(".")[2]: leaf.later for leaf in graph.omitted_leaves}
    assert (later["0.weight"], later["99.weight"]) == (False, True)


def test_the_list_of_parameters_is_bounded(monkeypatch):
    monkeypatch.setattr("gradsan.sketch.draft.MOST_OMITTED_LEAVES", 10)
    [finding] = findings_of(lambda: chain_with_a_write(100))
    assert (len(finding.graph.omitted_leaves), finding.graph.lacks_leaves) == (10, True)
    assert all(30 < int(leaf.name.split(".")[1]) < 70 for leaf in finding.graph.omitted_leaves)
