"""`gradsan.check`: names planted mistakes, passes right gradients, and leaves no trace."""

import copy
import random
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from forked import run_file, write_program
from torch import nn

import gradsan


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def op(forward, backward):
    class Op(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.save_for_backward(x, y)
            return forward(x, y)

        @staticmethod
        def backward(ctx, g):
            return backward(g, *ctx.saved_tensors)

    return Op


def found(result):
    return [(problem.input, problem.kind) for problem in result.problems]


def with_one_wrong(g):
    g = g.clone()
    g.view(-1)[7] *= -1
    return g


PLANTED = {
    "sign": (torch.sub, lambda g, x, y: (g, g), [("y", "sign")]),
    "factor": (lambda x, y: x * x + y, lambda g, x, y: (g * x, g), [("x", "factor")]),
    "one percent": (torch.mul, lambda g, x, y: (1.01 * g * y, g * x), [("x", "factor")]),
    "swapped": (torch.mul, lambda g, x, y: (g * x, g * y), [("x", "swapped"), ("y", "swapped")]),
    "deaf": (lambda x, y: (x * y).sum(), lambda g, x, y: (y, g * x), [("x", "ignores-incoming")]),
    "none": (torch.mul, lambda g, x, y: (g * y, None), [("y", "none")]),
    "zeros": (torch.mul, lambda g, x, y: (g * y, g * 0), [("y", "zeros")]),
    "formula": (lambda x, y: x.sin() + y, lambda g, x, y: (g * x.sin(), g), [("x", "differs")]),
    "one element": (torch.add, lambda g, x, y: (with_one_wrong(g), g), [("x", "differs")]),
    "reversal": (lambda x, y: x.clone(), lambda g, x, y: (-g, None), [("x", "sign")]),
    "rounding": (lambda x, y: x.round(), lambda g, x, y: (g, None), [("x", "straight-through")]),
    "clamp": (lambda x, y: x.clamp(-0.5, 0.5), lambda g, x, y: (g, None), [("x", "straight-through")]),
    "nan": (torch.add, lambda g, x, y: (g * x.sqrt(), g), [("x", "nonfinite")]),
    "mutation": (lambda x, y: x.data.mul_(2) + y, lambda g, x, y: (2 * g, g), [("x", "mutates-input")]),
    "overwrite": (lambda x, y: 2 * x, lambda g, x, y: (g.mul_(2), None), [(None, "overwrites-incoming")]),
    "random": (lambda x, y: x + y + torch.rand_like(x), lambda g, x, y: (g, g), [(None, "random")]),
    "raises": (torch.add, lambda g, x, y: g, [(None, "raises")]),
}


@pytest.mark.parametrize("shape", [(6, 5), pytest.param((400, 250), marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PLANTED)
def test_names_the_input_and_the_mistake(name, shape):
    forward, backward, expected = PLANTED[name]
    assert found(gradsan.check(op(forward, backward), *torch.randn(2, *shape))) == expected


@pytest.mark.parametrize("reduce", [lambda g: g.mean(0), lambda g: g[0]])
def test_missing_sum(reduce):
    function = op(torch.add, lambda g, x, y: (g, reduce(g))).apply
    assert found(gradsan.check(function, torch.randn(6, 5), torch.zeros(5))) == [("y", "missing-sum")]


def test_the_report():
    result = gradsan.check(op(torch.sub, lambda g, x, y: (g, g)), *torch.randn(2, 3))
    assert not result and not result.ok
    assert repr(result).splitlines() == [
        "`Op`: 1 problem (checked in float64)",
        "  sign: backward returns a gradient for `y` that has the wrong sign",
        "    help: negate the gradient for `y`",
    ]
    with pytest.raises(AssertionError, match="wrong sign"):
        result.raise_if_wrong()
    result = gradsan.check(F.softmax, torch.randn(3), dim=0)
    assert result and result.raise_if_wrong() is None
    assert str(result) == "`softmax`: ok, right gradients for `input` (checked in float64)"


RIGHT = {
    "many near a kink": (lambda x: x.clamp(-0.5, 0.5), lambda: torch.randn(100_000)),
    "many near a jump": (torch.frac, lambda: torch.randn(100_000)),
    "flat": (torch.round, lambda: torch.randn(100_000)),
    "float32 inside": (lambda x: x.float().exp(), lambda: torch.randn(100)),
    "float32 sum": (lambda x: x.float().square().sum(), lambda: torch.randn(1000)),
    "float32 only": (lambda x: (x @ torch.ones(5, 2)).tanh(), lambda: torch.randn(4, 5)),
    "constant": (lambda x: x.softmax(0).sum(), lambda: torch.randn(9)),
    "cancels": (lambda x: (x - x.mean()).sum(), lambda: torch.randn(9)),
    "stationary": (lambda x: x**3, lambda: torch.zeros(3)),
    "tiny": (torch.exp, lambda: torch.rand(4) * 1e-14),
    "tiny log": (torch.log, lambda: torch.rand(4) * 1e-14),
    "half": (torch.tanh, lambda: torch.randn(9).bfloat16()),
    "complex": (lambda z: (z * z.conj().exp(), z.abs()), lambda: torch.randn(5, dtype=torch.cfloat)),
    "masked": (lambda x: x.log_softmax(0), lambda: torch.tensor([1, -torch.inf, 2])),
    "symmetric": (torch.linalg.cholesky, lambda: torch.eye(3) + 0.5),
    "torch.func": (torch.func.grad(lambda x: x.sin().sum()), lambda: torch.randn(3)),
}


@pytest.mark.parametrize("name", RIGHT)
def test_right_gradients_pass(name):
    function, make = RIGHT[name]
    gradsan.check(function, make()).raise_if_wrong()


@pytest.mark.parametrize("function", [torch.relu, torch.max, torch.median, torch.sign, lambda x: x**1.5])
def test_a_kink_is_not_blamed(function):
    result = gradsan.check(function, torch.zeros(101))
    assert result.ok and "kink" in result.notes[0]


def test_a_fault_is_told_from_a_kink():
    at_kink = op(lambda x, y: x.relu() + y, lambda g, x, y: (2 * g * (x > 0), g))
    assert found(gradsan.check(at_kink, torch.zeros(9), torch.ones(9))) == [("x", "factor")]
    only_at_zero = op(torch.add, lambda g, x, y: (g * (x != 0), g))
    assert found(gradsan.check(only_at_zero, torch.arange(4.0), torch.ones(4))) == [("x", "differs")]


def test_small_errors_and_tolerance():
    function, inputs = op(torch.mul, lambda g, x, y: (1.001 * g * y, g * x)), torch.randn(2, 9)
    assert "1.001 times" in gradsan.check(function, *inputs).problems[0].message
    assert gradsan.check(function, *inputs, tolerance=0.01)


def test_a_missing_conjugate():
    function = op(torch.mul, lambda g, x, y: (g * y, g * x.conj()))
    assert found(gradsan.check(function, *torch.randn(2, 5, dtype=torch.cfloat))) == [("x", "differs")]


def test_only_inputs_that_require_grad_count_if_any_does():
    def function(x, y):
        return x * y.detach()

    assert gradsan.check(function, torch.randn(3, requires_grad=True), torch.randn(3))
    assert found(gradsan.check(function, torch.randn(3), torch.randn(3))) == [("y", "none")]
    assert found(gradsan.check(lambda x: x.detach().exp(), torch.randn(3))) == [("x", "none")]


def test_nested_inputs_and_outputs():
    @dataclass
    class Pair:
        left: torch.Tensor
        right: torch.Tensor

    def function(batch, index, power, *, pair):
        a, b = batch["items"]
        return {"a": a[index] ** power, "rest": [Pair(pair.left * b.detach(), pair.right), a.argmax(), None]}

    a, b, c, d = torch.randn(4, 3)
    result = gradsan.check(function, {"items": (a, b)}, torch.tensor([0, 2]), 2, pair=Pair(c, d))
    assert found(result) == [("batch['items'][1]", "none")]


def test_second_order():
    inputs = torch.randn(2, 5)
    assert gradsan.check(op(torch.mul, lambda g, x, y: (g * y, g * x)), *inputs, order=2)
    assert gradsan.check(nn.Sequential(nn.Linear(5, 3), nn.Tanh()), inputs, order=2)
    cut = op(lambda x, y: x.exp() + y, lambda g, x, y: (g * x.detach().exp(), g))
    assert gradsan.check(cut, *inputs)
    assert [(p.input, p.kind, p.order) for p in gradsan.check(cut, *inputs, order=2).problems] == [("x", "none", 2)]


def test_parameters_are_named():
    class Shift(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.zeros(4))

        def forward(self, x):
            return op(torch.add, lambda g, x, y: (g, g.mean(0))).apply(x, self.bias)

    model = nn.Sequential(nn.Linear(3, 4), Shift())
    for function in (model, model.forward):
        assert found(gradsan.check(function, torch.randn(5, 3))) == [("1.bias", "missing-sum")]


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 3),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, 0),
        lambda: nn.utils.spectral_norm(nn.Linear(4, 3)).eval(),
    ],
)
def test_layers_pass_and_still_run(make):
    layer, x = make(), torch.randn(3, 2, 4)
    gradsan.check(layer, x).raise_if_wrong()
    assert layer(x)[0].dtype == torch.float32


@pytest.mark.parametrize("in_closure", [False, True])
def test_leaves_no_trace(in_closure):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())
    x = torch.randn(8, 3, requires_grad=True)
    loss = model(x).square().sum()
    loss.backward(retain_graph=True)

    def state():
        tensors = [*model.state_dict().values(), x, x.grad, *(p.grad for p in model.parameters())]
        return [each.tolist() for each in (*tensors, torch.get_rng_state())], random.getstate(), model.training

    before = copy.deepcopy(state())
    assert found(gradsan.check((lambda x: model(x)) if in_closure else model, x)) == [(None, "random")]
    assert state() == before
    loss.backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_works_where_grad_is_off(mode):
    with mode():
        assert found(gradsan.check(op(torch.sub, lambda g, x, y: (g, g)), *torch.randn(2, 3))) == [("y", "sign")]
        assert not torch.is_grad_enabled()


def test_an_overwritten_saved_tensor_is_reported():
    (problem,) = gradsan.check(lambda x: x.exp().add_(1), torch.randn(3)).problems
    assert problem.kind == "raises" and "modified by an inplace operation" in problem.message


@pytest.mark.parametrize("alternating", [False, True])
def test_adds_no_findings_to_a_watched_run(tmp_path, alternating):
    text = """
    import gradsan

    class Op(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, g):
            return g

    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(8):
        optimizer.zero_grad()
        x = torch.randn(4, 3)
        loss = model(x).square().sum()
        functions = model, Op, lambda x: x.exp().add_(1), lambda x: (x * 0).sqrt(), lambda x: model(x.detach())
        print([problem.kind for each in functions for problem in gradsan.check(each, x).problems])
        loss.backward()
        optimizer.step()
    """
    outcome = run_file(write_program(tmp_path, text), check_functions=True, alternating=alternating)
    assert outcome.stdout.splitlines() == ["['factor', 'raises', 'nonfinite', 'none']"] * 8, outcome.stderr
    assert outcome.findings == []


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "words"),
    [
        ((torch.ones(1),), {}, TypeError, "not Tensor"),
        ((nn.ReLU, torch.ones(1)), {}, TypeError, "instance of `ReLU`"),
        ((torch.sin, torch.arange(3)), {}, ValueError, "given no floating-point"),
        ((torch.argmax, torch.ones(3)), {}, ValueError, "returns no floating-point"),
        ((torch.sin, torch.ones(3)), {"order": 3}, ValueError, "1 or 2"),
        ((torch.sin, torch.ones(3)), {"tolerance": 0}, ValueError, "between 0 and 1"),
        ((torch.sin, torch.ones(3).to_sparse().requires_grad_()), {}, TypeError, "not a dense"),
        ((nn.LazyLinear(2), torch.ones(3)), {}, ValueError, "call it once"),
        ((torch.dot, torch.ones(3), torch.ones(2)), {}, RuntimeError, "inconsistent tensor size"),
    ],
)
def test_bad_usage(arguments, keywords, error, words):
    with pytest.raises(error, match=words):
        gradsan.check(*arguments, **keywords)
