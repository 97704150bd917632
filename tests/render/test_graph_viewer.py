"""The graphs on a page, in a browser."""

import pytest
import torch
from torch import nn
from viewing import search, titles

import gradsan
from gradsan.findings.graph import Edge, GraphData, GraphNode, Saved, SourceLine
from gradsan.findings.model import Event, Finding, Place, Remedy
from gradsan.findings.report import Report
from gradsan.render.html import page

pytestmark = pytest.mark.slow

MARKUP = "</script><img src=x onerror=alert(1)><!--"


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        h = torch.sigmoid(self.fc(x))
        h += x
        return h


def test_folding_and_selection(visit):
    with pytest.raises(RuntimeError), gradsan.watch() as watch:
        model = nn.Sequential(nn.Linear(4, 4), Residual(), nn.Linear(4, 1))
        model(torch.ones(8, 4)).sum().backward()
    tab = visit(page(Report(findings=watch.findings)))
    assert titles(tab, ".box.broken.selected") == ["SigmoidBackward0"]
    assert tab.locator(".edge.broken").count() == 1
    assert "result: float32[8, 4], 128 B, overwritten" in tab.inner_text(".details")

    tab.locator(".box.folded", has_text=".1.fc").click()
    tab.locator(".box", has_text="AddmmBackward0").click()
    assert tab.inner_text(".details mark") == "self.fc(x)"
    tab.locator(".cluster text", has_text=".1.fc").click()
    assert "AddmmBackward0" not in titles(tab)

    tab.get_by_text("Fold all").click()
    assert len(titles(tab)) == 2
    assert "1 broken" in tab.text_content(".box.folded.broken")
    tab.click(".timeline li.cause")
    assert titles(tab, ".box.selected") == ["AddBackward0"]
    assert tab.inner_text(".details mark") == "h += x"


def test_markup_stays_text(visit):
    place = Place(MARKUP, 1, source=(MARKUP + "\udc80\0",))
    node = GraphNode(MARKUP, line=0, module=MARKUP, saved=(Saved(MARKUP),), fault=MARKUP)
    graph = GraphData([node, node], [Edge(0, 1), Edge(0, 9)], [SourceLine(MARKUP, 1, text=MARKUP)], notes=[MARKUP])
    finding = Finding(MARKUP, "error", MARKUP, place, [Event(place, MARKUP)], [MARKUP], [Remedy(MARKUP)], graph=graph)
    tab = visit(page(Report(findings=[finding, finding], command=[MARKUP], problems=[MARKUP])))
    assert titles(tab)[:2] == [MARKUP, MARKUP]
    assert tab.locator(".timeline mark").first.inner_text() == MARKUP + r"\udc80\x00"
    assert tab.locator(".details mark").first.inner_text() == MARKUP
    assert tab.locator("img").count() == 0


def test_inline_in_a_sandboxed_frame(visit):
    tab = visit(gradsan.graph(torch.ones(2, requires_grad=True).exp())._repr_html_())
    assert tab.get_attribute("iframe", "sandbox") == "allow-scripts"
    assert titles(tab.frame_locator("iframe")) == ["leaf", "ExpBackward0"]


def test_gpt2_opens_at_its_blocks(visit):
    from transformers import GPT2Config, GPT2LMHeadModel

    model, tokens = GPT2LMHeadModel(GPT2Config(n_embd=48)), torch.zeros(1, 8, dtype=torch.long)
    tab = visit(gradsan.graph(model(tokens, labels=tokens).loss))
    assert [title.rpartition(".h.")[2] for title in titles(tab) if ".h." in title] == [str(n) for n in range(12)]
    tab.locator(".box.folded", has_text=".h.3").click()
    assert {"ln_1", "attn", "ln_2", "mlp"} <= {title.rpartition(".h.3.")[2] for title in titles(tab)}
    for _ in range(3):
        tab.get_by_text("Unfold", exact=True).click()
    assert 200 < len(titles(tab)) <= 300


def test_ten_thousand_nodes(visit):
    cell, state = nn.Linear(2, 2), torch.ones(1, 2)
    for turn in range(3_400):
        state = cell(state).cos() if turn == 2_000 else cell(state).tanh()
    graph = gradsan.graph(state)
    assert repr(graph).startswith("<gradsan graph: 10,202 nodes")
    tab = visit(graph)
    assert len(titles(tab)) <= 40
    search(tab, "cosback")
    assert titles(tab, ".box.selected") == ["CosBackward0"]
    assert tab.inner_text(".viewer output") == "1 of 1"
    assert len(titles(tab)) <= 100
