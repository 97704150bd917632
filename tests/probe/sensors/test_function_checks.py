"""`--check-functions`: names planted mistakes, spares deliberate gradients, and leaves no trace."""

from pathlib import Path

import pytest
from forked import marked_lines, run_file, write_program

CASES = Path(__file__).parents[2] / "cases"


def program(forward, backward, setup="", arguments="x, y"):
    return f"""
x, y = torch.randn(6, 5), torch.randn(6, 5)
{setup}
class Op(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return {forward}

    @staticmethod
    def backward(ctx, g):
        x, y = ctx.saved_tensors
        if g is not None:
            return {backward}  # guilty
        return None, None

x.requires_grad_(), y.requires_grad_()
for step in range(2):
    out = Op.apply({arguments})
    (out * torch.randn_like(out)).real.sum().backward()
print(x.grad, y.grad, torch.rand(1))
"""


COMPLEX = "x, y = torch.randn(2, 6, 5, dtype=torch.cfloat)"
ONLY_X = {"arguments": "x, y.detach()"}
WRONG = {
    "`y` that has the wrong sign": program("x - y", "g, g"),
    "`x` that is 0.5 times": program("x * x + y", "g * x, g"),
    "`x` and `y` in swapped order": program("x * y", "g * x, g * y"),
    "ignores the incoming gradient": program("(x * y).sum()", "y, x"),
    "`y` that is not summed": program("x + y", "g, g.mean(0)", "y = torch.zeros(5)"),
    "not summed over a broadcast": program("x * y", "g * y, (g * x)[0]", "y = torch.randn(5)"),
    "None for `y`": program("x * y", "g * y, None", "y = torch.ones(6, 5)"),
    "zeros for `y`": program("x * y", "g * y, torch.zeros_like(y)"),
    "`x` that is off by": program("x * y", "g * y, g * x.conj()", COMPLEX),
    "`x` that has the wrong sign": program("1 / x", "g / x**2, None", **ONLY_X),
    "`x` that is 2 times": program("x @ W", "2 * g @ W.T, None", "W = torch.randn(5, 5)", **ONLY_X),
    "`x` that is 3 times": program("x.sin()", "3 * g * x.cos(), None", "x = torch.randn(100_000)", **ONLY_X),
}
SOLVER = """
def solve(x):
    z = torch.zeros_like(x)
    while ((z / 2 + x).tanh() - z).abs().max() > 1e-3:
        z = (z / 2 + x).tanh()
    return z
"""
RIGHT = {
    "product": program("x * y", "g * y, g * x"),
    "complex": program("x * y", "g * y.conj(), g * x.conj()", COMPLEX),
    "half": program("x * y", "g * y, g * x", "x, y = x.bfloat16(), y.bfloat16()"),
    "float32 inside": program("x.float().exp() + y.float()", "g * x.exp(), g"),
    "abs at zero": program("x.abs() + y", "g * x.sign(), g", "x = x.relu()"),
    "passed twice": program("x * y", "2 * g * x, None", arguments="x, x"),
    "unused": program("x.exp()", "g * x.exp(), None"),
    "solver": program("solve(x)", "g / (1 / (1 - solve(x) ** 2) - 0.5), None", SOLVER),
    "symmetric": program("torch.linalg.eigvalsh(x).log().sum()", "g * x.inverse(), None", "x = x.T @ x"),
    "probabilities": program("(x * x.log()).sum()", "g * x.log(), None", "x = x.softmax(1)"),
}
DELIBERATE = {
    "reversal": program("x.view_as(x)", "-0.3 * g, None"),
    "clipping": program("x.clone()", "g.clamp(-0.1, 0.1), None"),
    "rounding": program("x.round()", "g, None"),
    "dynamic scale": program("x.sign() * x.abs().mean()", "g * (x.abs() < 1), None"),
    "learned step": program("(x / y).round() * y", "g, (g * ((x / y).round() - x / y)).sum()", "y = torch.tensor(.3)"),
    "clamp": program("x.clamp(-0.5, 0.5)", "g, None"),
    "hard sigmoid": program("F.hardsigmoid(6 * x)", "g * torch.where(x.abs() < 0.5, 1, 0.3), None"),
    "ties": program("torch.maximum(x, y) * 2", "2 * g * (x >= y), 2 * g * (x < y)", "y = x.clone()"),
    "random": program("x * torch.rand_like(x)", "g / 2, None"),
    "clipped exp": program("x.exp()", "(g * x.exp()).clamp(-0.1, 0.1), None"),
    "overwrites": program("x * 2", "g.mul_(2), None"),
}
UNSAFE = {
    "list": program("calls.append(1) or x * y", "g, g", "calls = []") + "print(len(calls))",
    "buffer": program("x * total.add_(1).item()", "g, g", "total = torch.zeros(())") + "print(total)",
    "generator": program("x * torch.rand(5, generator=own)", "g, g", "own = torch.Generator().manual_seed(1)"),
    "collective": program("x * y if not dist.is_initialized() else x", "g, g", "import torch.distributed as dist"),
}


def check(folder, text):
    path = write_program(folder, text)
    outcome = run_file(path, check_functions=True)
    assert outcome.status == 0, outcome.stderr
    return path, outcome, [finding for finding in outcome.findings if finding.rule == "wrong-backward"]


@pytest.mark.parametrize("words", WRONG)
def test_names_the_mistake(tmp_path, words):
    path, _, (finding,) = check(tmp_path, WRONG[words])
    assert words in finding.message
    assert (finding.severity, [finding.cause.line]) == ("warning", marked_lines(path))
    assert finding.remedies


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_backward_is_checked_and_passes(tmp_path, name):
    _, outcome, findings = check(tmp_path, RIGHT[name])
    assert findings == []
    assert not any("`Op`" in phrase for phrase in outcome.coverage.unseen)


@pytest.mark.parametrize("name", DELIBERATE)
def test_a_deliberate_gradient_is_one_note(tmp_path, name):
    assert [finding.severity for finding in check(tmp_path, DELIBERATE[name])[2]] == ["note"]


@pytest.mark.parametrize("name", UNSAFE)
def test_a_function_with_side_effects_is_not_called_again(tmp_path, name):
    path, outcome, findings = check(tmp_path, UNSAFE[name])
    assert findings == []
    assert any("`Op`" in phrase for phrase in outcome.coverage.unseen)
    assert outcome.stdout == run_file(path, watched=False).stdout


def test_leaves_no_trace(tmp_path):
    setup = "import random, warnings, numpy as np\nrandom.seed(0), np.random.seed(0)"
    forward = "print('in') or warnings.warn('once') or x * random.random() * np.random.rand() * torch.rand(5)"
    path, outcome, findings = check(tmp_path, program(forward, "g, g", setup))
    plain = run_file(path, watched=False)
    assert len(findings) == 1
    assert (outcome.stdout, outcome.stderr) == (plain.stdout, plain.stderr)


def test_is_off_without_the_flag(tmp_path):
    assert run_file(write_program(tmp_path, program("x - y", "g, g"))).alarms == []


@pytest.mark.parametrize(
    ("case", "line"), [("backward-hardcodes-exponent", 23), ("backward-ignores-incoming-gradient", 18)]
)
def test_training_programs(case, line):
    folder = CASES / "silent" / case
    assert [finding.cause.line for finding in run_file(folder / "bug.py", check_functions=True).alarms] == [line]
    assert run_file(folder / "fixed.py", check_functions=True).findings == []
