"""Training on a GPU. Most tests also run on the CPU, which keeps them working on machines that have none."""

import sys
from pathlib import Path

import pytest
import torch
from forked import marked_lines, run_command, write_program

PROGRAM = Path(__file__).parent / "programs" / "on_device.py"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = pytest.mark.slow
with_and_without_checkpoint = pytest.mark.parametrize("options", [[], ["checkpoint"]], ids=["plain", "checkpoint"])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


def train(*args, **options):
    return run_command([sys.executable, str(PROGRAM), *args], **options)


def guilty(mode):
    lines = PROGRAM.read_text().splitlines()
    [line] = [number for number, text in enumerate(lines, 1) if text.endswith(f"# guilty: {mode}")]
    return PROGRAM.name, line


def summary(outcome):
    return [(f.rule, Path(f.cause.file).name, f.cause.line) for f in outcome.alarms]


@with_and_without_checkpoint
def test_light_steps_never_wait_for_the_device_and_no_bit_changes(device, options):
    alone = train(device, "correct", "no-sync", *options, watched=False)
    assert alone.status == 0 and alone.result, alone.stderr
    watched = train(device, "correct", "no-sync", *options)
    assert (watched.status, watched.alarms, watched.stdout) == (0, [], alone.stdout), watched.stderr
    assert (watched.coverage.backward_passes, watched.coverage.checked_closely) == (60, 48)
    said = ["waiting was forbidden", "backward on the engine's thread"]
    assert watched.stdout.splitlines()[:-1] == (said if device == "cuda" else ["backward on the main thread"])


def test_a_gradient_penalty_is_left_alone_and_lets_the_steps_go_light(device):
    alone, watched = (train(device, "correct", "penalty", watched=is_watched) for is_watched in (False, True))
    assert (watched.status, watched.alarms, watched.stdout) == (0, [], alone.stdout), watched.stderr
    assert (watched.coverage.backward_passes, watched.coverage.checked_closely) == (120, 96)


def test_a_whole_step_can_be_captured_in_a_cuda_graph(device):
    command = [sys.executable, str(PROGRAM.with_name("captured.py")), device]
    alone, watched = run_command(command, watched=False), run_command(command, flags=["--check-functions"])
    assert (watched.status, watched.alarms, watched.stdout) == (0, [], alone.stdout), watched.stderr
    assert alone.result
    assert ("the backward passes that a CUDA graph replays" in watched.coverage.unseen) == (device == "cuda")


@needs_gpu
def test_training_on_side_streams_is_left_alone():
    command = [sys.executable, str(PROGRAM.with_name("side_streams.py"))]
    alone, watched = run_command(command, watched=False), run_command(command)
    assert (watched.status, watched.findings, watched.stdout) == (0, [], alone.stdout), watched.stderr


@needs_gpu
def test_the_switch_behind_a_backward_that_cudnn_refuses_is_named(tmp_path):
    program = """
        net = nn.LSTM(4, 4).cuda()
        net.eval()  # guilty
        net(torch.randn(3, 4, device="cuda"))[1][0].sum().backward()
    """
    path = write_program(tmp_path, program)
    outcome = run_command([sys.executable, str(path)])
    assert summary(outcome) == [("wrong-mode", path.name, *marked_lines(path))], outcome.stderr
    assert not outcome.alarms[0].cause.inferred


@with_and_without_checkpoint
@pytest.mark.parametrize(
    ("mode", "rule", "step"), [("loud", "saved-tensor-modified", 55), ("silent", "hidden-write", 52)]
)
def test_a_late_fault_is_traced_to_its_line(device, options, mode, rule, step):
    outcome = train(device, mode, *options)
    assert summary(outcome) == [(rule, *guilty(mode))], outcome.stderr
    assert (outcome.alarms[0].step, bool(outcome.result)) == (step, mode == "silent")


def test_a_late_nan_is_reported_and_the_offered_steps_give_its_line(device):
    """Light steps read no gradient on a GPU, so there the first run sees only the ruined weights."""
    outcome = train(device, "nan")
    assert [finding.rule for finding in outcome.alarms] == ["nonfinite-gradient"], outcome.stderr
    confirmed = train(device, "nan", flags=["--watch-steps", outcome.alarms[0].watch_steps])
    assert summary(confirmed) == [("nonfinite-gradient", *guilty("nan"))], confirmed.stderr
    assert (confirmed.alarms[0].step, confirmed.alarms[0].cause.inferred) == (55, False)
