"""`gradsan.why`."""

import pytest
import torch
from torch import nn

import gradsan


@pytest.fixture
def weight():
    return torch.ones(3, requires_grad=True)


def test_shows_the_path_with_its_lines():
    with gradsan.watch():
        layer = nn.Linear(3, 3)
        hidden = layer(torch.ones(2, 3)).tanh()
        loss = hidden.sum()
        answer = gradsan.why(loss, layer.weight)
    text = str(answer)
    assert answer.flows and text.index("loss = hidden.sum()") < text.index("`tanh`") < text.index("`linear`")
    assert "float32[3, 3], and a leaf" in text


@pytest.mark.parametrize(
    ("cut", "words"),
    [
        (lambda h: h.detach(), "`detach` drops the graph"),
        (lambda h: torch.tensor([h.sum().item()]), "`item` gives plain numbers"),
        (lambda h: h.argmax().float(), "`argmax` has no derivative"),
        (lambda h: h.round(), "the derivative of `round` is zero"),
    ],
)
def test_names_the_cut(weight, cut, words):
    with gradsan.watch():
        other = torch.ones((), requires_grad=True)
        answer = gradsan.why((cut(weight * 2) * other).sum(), weight)
    assert not answer and words in str(answer) and "lambda h" in str(answer)


def test_names_the_block_that_switches_grad_off(weight):
    with gradsan.watch():
        with torch.no_grad():
            loss = weight.exp().sum()
        assert "with torch.no_grad():" in str(gradsan.why(loss, weight))


def test_tells_frozen_from_unused():
    with gradsan.watch():
        frozen, unused, used = (nn.Linear(2, 2) for _ in range(3))
        frozen.requires_grad_(False)
        loss = used(frozen(torch.ones(2))).sum()
        assert "frozen.requires_grad_(False)" in str(gradsan.why(loss, frozen.weight))
        assert "not computed from it" in str(gradsan.why(loss, unused.weight))


def test_describes_a_written_view_without_disturbing_it(weight):
    with gradsan.watch():
        whole = weight * 2
        first, _ = whole[None].expand(2, 3).unbind()
        loss = (first + 1).sum()
        with torch.no_grad():
            whole.mul_(2)
        text = str(gradsan.why(loss, first))
    assert "the gradient reaches" in text and "retain_grad" in text
    assert "it is a view of" in text and "`mul_` wrote to it at" in text


def test_answers_from_the_graph_without_a_watch(weight):
    text = str(gradsan.why(weight.exp().sum(), weight))
    assert "from the loss back: `sum`, `exp`" in text and "gradsan.watch()" in text
    assert "the loss has no graph" in str(gradsan.why(weight.detach().sum(), weight))
    assert weight.grad is None


def test_a_module_is_a_clear_error(weight):
    with pytest.raises(TypeError, match="one of its parameters"):
        gradsan.why(weight.sum(), nn.Linear(1, 1))
