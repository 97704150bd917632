"""In each training stack, planted faults are traced to their lines, and a correct run is left alone.

Each program takes a mode: `loud`, `silent` or `correct`. It trains for 60 steps, so it reaches the light tier, and
its loud fault begins in step 55.
"""

import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from forked import ranks_path, run_command

from gradsan.findings.storage import read_report

PROGRAMS = Path(__file__).parent / "programs"
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
# Without MPI, only this option starts several processes. The program itself asks for the CPU.
ACCELERATE = (
    "-m accelerate.commands.launch --multi_gpu --num_processes 2 --num_machines 1"
    " --main_process_ip 127.0.0.1 --main_process_port {port}"
)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@dataclass
class Stack:
    name: str
    launcher: str = ""
    ranks: tuple[int, ...] = ()
    loud: str = "saved-tensor-modified"
    silent: str = "hidden-write"

    @property
    def path(self):
        return PROGRAMS / f"{self.name}.py"

    def command(self, mode):
        return [sys.executable, *self.launcher.format(port=free_port()).split(), str(self.path), mode]

    def planted(self, mode):
        """The finding that this mode must give, in the form of `summary`."""
        lines = self.path.read_text().splitlines()
        [line] = [number for number, text in enumerate(lines, 1) if text.endswith(f"# guilty: {mode}")]
        return getattr(self, mode), self.path.name, line, self.ranks


def summary(findings):
    return [(f.rule, Path(f.cause.file).name, f.cause.line, tuple(f.ranks)) for f in findings if f.severity != "note"]


def slow(stack):
    return pytest.param(stack, marks=pytest.mark.slow, id=stack.name)


STACKS = [
    slow(Stack("ddp", TORCHRUN, (0, 1))),
    slow(Stack("fsdp2", TORCHRUN, (0, 1))),
    slow(Stack("with_accelerate", ACCELERATE, (0, 1), loud="graph-freed", silent="graph-leak")),
    slow(Stack("with_lightning", ranks=(0, 1), silent="gradient-cut")),
    slow(Stack("with_trainer")),
    slow(Stack("compiled")),
    pytest.param(Stack("mixed_precision"), id="mixed_precision"),
    pytest.param(Stack("two_threads"), id="two_threads"),
]


@pytest.mark.parametrize("stack", STACKS)
def test_a_late_loud_fault_is_traced_to_its_line(stack):
    outcome = run_command(stack.command("loud"))
    assert summary(outcome.findings) == [stack.planted("loud")], outcome.stderr
    assert (outcome.status, outcome.alarms[0].severity, outcome.result) == (1, "error", [])


@pytest.mark.parametrize("stack", STACKS)
def test_a_silent_fault_is_traced_to_its_line(stack):
    outcome = run_command(stack.command("silent"))
    assert summary(outcome.findings) == [stack.planted("silent")], outcome.stderr
    assert outcome.result, outcome.stderr


@pytest.mark.parametrize("stack", STACKS)
def test_a_correct_run_is_left_alone(stack):
    alone = run_command(stack.command("correct"), watched=False)
    assert alone.status == 0 and alone.result, alone.stderr
    watched = run_command(stack.command("correct"))
    assert (watched.status, summary(watched.findings), watched.result) == (0, [], alone.result), watched.stderr
    coverage = watched.coverage
    if stack.name == "two_threads":  # only the close tier can follow several threads
        assert coverage.checked_closely == coverage.backward_passes == 120
    else:
        assert coverage.steps == 60
        assert 48 * max(len(stack.ranks), 1) <= coverage.checked_closely < coverage.backward_passes


@pytest.mark.slow
@pytest.mark.parametrize("watched", [False, True])
def test_ranks_get_the_pause_that_keeps_gloo_from_hanging(watched):
    code = "import torch.distributed as dist; print('RESULT', dist.destroy_process_group.__globals__['__name__'])"
    assert run_command([sys.executable, "-c", code], watched=watched).result == ["sitecustomize"]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["loud", "silent"])
def test_a_killed_rank_loses_no_finding(mode):
    stack = Stack("killed_rank", TORCHRUN, (1,))
    outcome = run_command(stack.command(mode))
    assert "SIGKILL" in outcome.stderr
    assert summary(outcome.findings) == [stack.planted(mode)], outcome.stderr
    assert outcome.status == 1


@pytest.mark.slow
def test_the_reports_of_two_machines_merge(tmp_path, monkeypatch):
    """Each rank of one job runs under a gradsan of its own, as it would on a machine of its own."""
    stack, gradsan = Stack("ddp", ranks=(0, 1)), [sys.executable, "-m", "gradsan"]
    monkeypatch.chdir(tmp_path)
    for name, value in {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("PYTHONPATH", ranks_path())
    runs = []
    try:
        for rank, name in enumerate(["a.json", "b.json"]):
            monkeypatch.setenv("RANK", str(rank))
            runs.append(subprocess.Popen([*gradsan, "run", "--json", name, "--", *stack.command("loud")]))
        assert [run.wait(400) for run in runs] == [1, 1]
    finally:
        for run in runs:
            run.terminate()
            run.wait()
    assert [f.ranks for name in ("a.json", "b.json") for f in read_report(tmp_path / name).findings] == [[0], [1]]

    command = [*gradsan, "report", "a.json", "b.json", "--json", "merged.json", "--color", "never"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    merged = read_report(tmp_path / "merged.json")
    assert summary(merged.findings) == [stack.planted("loud")]
    assert (merged.findings[0].step, merged.coverage.backward_passes) == (55, 2 * 56)
    assert [process.rank for process in merged.processes] == [0, 1]
    assert shown.count("error[saved-tensor-modified]") == 1 and "ranks 0, 1" in shown
