"""The health from a real run to the terminal, the report and TensorBoard."""

import json
import math
import os
import pty
import struct
import subprocess
import sys
import termios
from fcntl import ioctl

import pytest
from made_up_health import layers, made_up, transformer

from gradsan.findings.report import Report
from gradsan.findings.storage import read_report, write_report
from gradsan.render.html import page

TRAIN = """
    import sys, torch
    torch.manual_seed(0)
    net = torch.nn.Sequential(*[m for _ in range(12) for m in (torch.nn.Linear(4, 4), torch.nn.Sigmoid())])
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for step in range(70):
        optimizer.zero_grad()
        (loss := net(torch.randn(8, 4)).square().mean()).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()
        print(loss.item())
    print([name for name in sys.modules if name.endswith("sensors.health")])
"""


def store(project, health, name="report.json"):
    write_report(Report(findings=[], health=health), project.folder / name)


def test_a_run_prints_stores_and_exports_the_same_series(project):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    project.write("train.py", TRAIN)
    done = project.run("--health", "--tensorboard", "logs/my run", "train.py")
    *losses, _ = done.stdout.splitlines()
    *table, summary = done.stderr.splitlines()
    assert (done.returncode, summary) == (0, "gradsan: no findings; 48 of 70 backward passes checked closely")
    assert "the gradient vanishes" in table[1] and len(table) <= 22
    assert project.gradsan("report", "--health", "report.json").stdout == done.stderr

    health = project.report["health"]
    assert health["losses"]["SGD"] == pytest.approx([float(losses[step]) for step in health["steps"]], rel=1e-5)
    events = EventAccumulator(str(project.folder / "logs" / "my run")).Reload()
    series = {"gradsan/loss": health["losses"]["SGD"], "gradsan/unclipped_norm": health["unclipped_norm"]}
    series |= {f"gradsan.{name}/net.22.bias": health["parameters"][-1][name] for name in ("gradient_norm", "update")}
    for tag, numbers in series.items():
        assert {event.step: event.value for event in events.Scalars(tag)} == pytest.approx(
            dict(zip(health["steps"], numbers, strict=True))
        )


def test_a_run_that_shows_no_health_samples_none(project):
    project.write("train.py", TRAIN)
    assert project.gradsan("run", "train.py").stdout.splitlines()[-1] == "[]"


def test_a_report_without_health_says_so(project, stored_report):
    done = project.gradsan("report", "--health", "--html", "page.html", str(stored_report))
    assert done.returncode == 0 and "gradsan: health: no update was recorded\n" in done.stdout


def test_a_stored_health_stays_readable(project, stored_report):
    """Never regenerate the file."""
    report = read_report(stored_report.with_name("format-1-health.json"))
    assert [each.state for each in report.health.parameters] == ["trained", "frozen", "trained", "trained"]
    assert (sum(report.health.clips), len(report.health.losses["SGD"])) == (10, 9)
    assert "2 of 3 layers train" in page(report)


def test_nan_and_inf_are_stored_as_valid_json(project):
    store(project, made_up({"w": {"gradient_norm": lambda step: [1, math.inf, math.nan][step]}}, 3))
    data = json.loads((project.folder / "report.json").read_text(), parse_constant=pytest.fail)
    assert data["health"]["gradient_norm"] == [1, "Infinity", "NaN"]
    assert str(read_report(project.folder / "report.json").health.gradient_norm) == "[1.0, inf, nan]"


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [("steps", [0, 1], "one entry for each step"), ("steps", [], "not in order"), ("losses", {"a": ["x"]}, "`float")],
)
def test_a_damaged_health_is_refused(project, key, value, words):
    store(project, made_up(layers("net.{}", 2)))
    data = project.report
    data["health"][key] = value
    project.write("report.json", json.dumps(data))
    done = project.gradsan("report", "--health", "report.json")
    assert done.returncode == 2 and "report.json is a damaged report" in done.stderr and words in done.stderr


def test_tensorboard_is_checked_before_the_program_starts(project):
    project.write("train.py", "print('started')")
    done = project.gradsan("run", "--tensorboard", "train.py", "train.py")
    assert (done.returncode, done.stdout) == (2, "") and "cannot write to the folder" in done.stderr
    hidden = "import sys; sys.modules['tensorboard'] = None; from gradsan.cli import main; main()"
    done = project.python("-c", hidden, "run", "--tensorboard", "logs", "train.py")
    assert (done.returncode, done.stdout) == (2, "") and "pip install tensorboard" in done.stderr


def test_the_table_fits_a_real_terminal(project):
    health = made_up(transformer(40))
    health.clips = health.clipped = [500] * len(health.steps)
    store(project, health)
    ours, theirs = pty.openpty()
    ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 18, 80, 0, 0))
    command = [sys.executable, "-m", "gradsan", "report", "--health", "report.json"]
    subprocess.run(command, cwd=project.folder, env=project.env, stdout=theirs, check=True)
    os.close(theirs)
    *table, _ = os.read(ours, 1 << 16).decode().splitlines()
    os.close(ours)
    assert 12 < len(table) <= 16 and max(map(len, table)) <= 80 and "blocks.{0…39}" in "".join(table)
