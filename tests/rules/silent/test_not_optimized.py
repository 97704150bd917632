"""Parameters that are trained in the end are no finding."""

import pytest
from bench import Bench, at
from forked import run_file, write_program

from gradsan.rules.silent.not_optimized import NotOptimized


@pytest.mark.parametrize(
    ("ending", "rules"), [("torch.optim.SGD(head.parameters(), lr=0.01).step()", []), ("", ["not-optimized"])]
)
def test_an_update_after_the_last_pass_withdraws_the_warning(tmp_path, ending, rules):
    program = f"""
        body, head = nn.Linear(4, 4), nn.Linear(4, 1)
        optimizer = torch.optim.SGD(body.parameters(), lr=0.01)
        for step in range(12):
            optimizer.zero_grad()
            head(body(torch.randn(6, 4))).square().mean().backward()
            optimizer.step()
        {ending}
    """
    assert [finding.rule for finding in run_file(write_program(tmp_path, program)).alarms] == rules


def left_out(steps, *, moves=False, is_given=False):
    bench, backward, update = Bench(NotOptimized), at(4), at(5)
    body, head = bench.parameter("body", at(1)), bench.parameter("head", at(2))
    optimizer, head.is_given = bench.optimizer([body], at(3)), is_given
    for _ in range(steps):
        bench.backward([body, head], backward)
        bench.step(optimizer, update)
        bench.values[head] += moves
    return bench


@pytest.mark.parametrize(("steps", "during", "at_exit"), [(2, 0, 0), (3, 0, 1), (8, 0, 1), (9, 1, 1)])
def test_a_short_run_needs_less_evidence(steps, during, at_exit):
    bench = left_out(steps)
    assert bench.found == [("warning", 2)] * during
    bench.finish()
    assert bench.found == [("warning", 2)] * at_exit


def test_values_that_change_unseen_are_trained():
    assert left_out(12, moves=True).found == []


def test_a_loaded_parameter_gets_only_a_note():
    assert left_out(12, is_given=True).found == [("note", 2)]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_compiled_update_by_hand_is_seen_in_any_dtype(tmp_path, dtype):
    """Updates this small leave a norm in the weights' own dtype as it was."""
    program = f"""
        body, head = nn.Linear(64, 64).to(torch.{dtype}), nn.Linear(64, 1).to(torch.{dtype})
        optimizer = torch.optim.SGD(head.parameters(), lr=0.01)

        @torch.compile(backend="eager")
        def update(parameters):
            with torch.no_grad():
                for p in parameters:
                    p -= 1e-3 * p.grad
                    p.grad.zero_()

        before = body.weight.clone()
        for step in range(12):
            optimizer.zero_grad()
            head(body(torch.randn(6, 64).to(torch.{dtype}))).square().mean().backward()
            optimizer.step()
            update(list(body.parameters()))
        assert not torch.equal(body.weight, before)
    """
    outcome = run_file(write_program(tmp_path, program))
    rounded_away = ["lost-update"] if dtype == "bfloat16" else []
    assert (outcome.status, [finding.rule for finding in outcome.findings]) == (0, rounded_away), outcome.stderr


def test_layers_built_on_one_line_are_all_named(tmp_path):
    program = """
        model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 1))
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.ndim > 1], lr=0.02)
        for step in range(12):
            model.zero_grad()
            model(torch.randn(16, 8)).square().mean().backward()
            optimizer.step()
    """
    [finding] = run_file(write_program(tmp_path, program)).alarms
    assert finding.notes == ["their layers: `model.0`, `model.1`, `model.2`"]
