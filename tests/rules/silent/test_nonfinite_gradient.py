"""A NaN is traced to the operation that made it."""

import pytest
from forked import marked_lines, run_file, write_program

PROGRAM = """
    table = nn.Embedding(100_000, 800, sparse=True, _weight=torch.zeros(100_000, 800))
    scale = nn.Parameter(torch.ones(800))
    optimizer = torch.optim.SGD([table.weight, scale], lr=0.01)
    for step in range(8):
        h = (table(torch.tensor([step])) + scale).square() * (step != 5)
        loss = h.sqrt().sum()  # guilty
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


def test_a_large_model_still_has_its_singular_operation_proven(tmp_path):
    path = write_program(tmp_path, PROGRAM)
    [finding] = run_file(path).alarms
    assert (finding.rule, finding.step, finding.cause.inferred) == ("nonfinite-gradient", 5, False)
    assert [finding.cause.line] == marked_lines(path)


LOOP = """
    model = nn.Linear(3, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range({step} + 3):
        is_odd = step == {step}
        x, gain = torch.randn(1 if is_odd else 8, 3), torch.randn(1 if is_odd else 8, 1)
        h = F.softplus(model(x)).add(1).log()
        {first}  # guilty
        {second}
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""
BIRTHS = {
    "std outside the graph": ("spread = gain.std()", "loss = (h * (gain / (spread + 1e-8))).mean()"),
    "var under no_grad": (
        "with torch.no_grad(): scale = h.var(0).add(1).rsqrt()",
        "loss = (h * scale).square().mean()",
    ),
    "added to the graph": ("shift = gain / gain.sum().mul(not is_odd) * 0", "loss = (h + shift).square().mean()"),
    "zero times log of zero": ("weight = (gain.abs() * (not is_odd)).log()", "loss = (h * (weight * 0)).mean()"),
    "std in the graph": ("spread = h.std(0)", "loss = (h / (spread + 1)).square().mean()"),
    "var in the graph": ("spread = h.var(-2)", "loss = (h / (spread + 1).sqrt()).square().mean()"),
    "masked row": ("p = h.masked_fill(torch.tensor(is_odd), -torch.inf).softmax(1)", "loss = (p * h).square().mean()"),
    "overflow": ("e = (h * (1e4 if is_odd else 1)).exp()", "loss = (e / e.sum()).square().mean()"),
}


@pytest.mark.parametrize("step", [2, 30, 120], ids=["fully hooked", "close", "light"])
@pytest.mark.parametrize("name", BIRTHS)
def test_the_line_that_made_the_nan_is_named_and_a_guess_says_so(tmp_path, name, step):
    first, second = BIRTHS[name]
    path = write_program(tmp_path, LOOP.format(step=step, first=first, second=second))
    [finding] = run_file(path).alarms
    assert ([finding.cause.line], finding.step) == (marked_lines(path), step), finding
    is_guess = step == 120 and "outside the graph" in finding.events[0].label
    assert ("probably" in finding.message, "probably" in finding.events[0].label) == (is_guess, is_guess)


@pytest.mark.parametrize("step", [2, 120])
def test_an_operation_that_is_handed_a_nan_is_not_said_to_start_it(tmp_path, step):
    first, second = "loss = (h * torch.tensor([float('nan' if is_odd else 1)])).mean()", "pass"
    path = write_program(tmp_path, LOOP.format(step=step, first=first, second=second))
    [finding] = run_file(path).alarms
    assert [finding.cause.line] == marked_lines(path)
    assert "an input holds NaN" in finding.message
    assert not any("starts here" in event.label for event in finding.events)
