"""The summary says that a program failed, and clears its gradients only where that is known."""

import json
import os
import runpy
import sys
from dataclasses import asdict

import pytest
from forked import _context, write_program

from gradsan.findings.report import Report
from gradsan.launch.attach import attach
from gradsan.launch.spool import Spool
from gradsan.render.terminal import summary_lines
from gradsan.render.text import plain
from gradsan.settings import Settings

TRAINS = "w = torch.ones(2, requires_grad=True)\nw.sum().backward()\n"
SILENCED = "h = w.exp()\nh += 1  # gradsan: ignore\n"


def watched(path, spool, settings):
    attach({"GRADSAN_SPOOL": spool, "GRADSAN_SETTINGS": json.dumps(asdict(settings))})
    try:
        runpy.run_path(path)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        os._exit(1)


def report_of(folder, text, **settings):
    (folder / "spool").mkdir()
    arguments = str(write_program(folder, TRAINS + text)), str(folder / "spool"), Settings(**settings)
    child = _context.Process(target=watched, args=arguments)
    child.start()
    child.join()
    spool = Spool(folder / "spool")
    spool.poll()
    return Report(exit_status=child.exitcode, findings=spool.findings(failed=True), processes=spool.processes())


def ending(folder, text, **settings):
    return plain(summary_lines(report_of(folder, text, **settings))).partition("; the program ")[2]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("{}['lr']", "failed with KeyError, which is not a gradient fault"),
        ("w @ torch.ones(3)", "failed with RuntimeError, which is not a gradient fault"),
        ("raise SystemExit(3)", "failed with exit status 3"),
        ("import os\nos.kill(os.getpid(), 9)", "was ended by SIGKILL"),
        ("w.sum().detach().backward()", ""),
        (SILENCED + "h.sum().backward()", "failed with RuntimeError"),
        (SILENCED + "try: h.sum().backward()\nexcept RuntimeError: pass\n{}['loss']", "failed with KeyError"),
        ("assert torch.isnan(w).any()", "failed with AssertionError"),
        ("raise ValueError('loss is NaN')", "failed with ValueError"),
        ("torch.ones(2).grad.norm()", "failed with AttributeError"),
        ("import subprocess\nsubprocess.check_call('false')", "failed with exit status 1"),
    ],
)
def test_ending(text, said, tmp_path):
    assert ending(tmp_path, text) == said


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("torch.nn.Linear(3, 1)(torch.ones(1, 2))", "mat1 and mat2 shapes cannot be multiplied (1x2 and 3x1)"),
        ("raise ValueError('x' * 10**6)", "x" * 4_000 + "..."),
        ("raise type('Odd', (Exception,), {'__str__': None})()", "<exception str() failed>"),
    ],
    ids=["inside torch", "long", "unprintable"],
)
def test_a_crash_keeps_its_message_and_the_users_line(line, message, tmp_path):
    crash = report_of(tmp_path, line).processes[0].crash
    assert (crash.message, crash.place.source) == (message, (line,))


def test_an_ignored_rule_does_not_clear_its_error(tmp_path):
    assert ending(tmp_path, "w.mul_(2)", ignore=("leaf-modified",)) == "failed with RuntimeError"


def test_a_failure_that_the_step_limit_causes_is_not_judged(tmp_path):
    text = "try: w.sum().backward()\nfinally: open('last.pt')"
    assert ending(tmp_path, text, steps=2) == "failed with exit status 1"


def test_the_stored_report_says_it_too(project):
    project.write("train.py", "import torch\n" + TRAINS + "{}['lr']")
    done = project.run("train.py")
    summary = done.stderr.splitlines()[-1]
    assert summary.startswith("gradsan: no findings") and summary.endswith("KeyError, which is not a gradient fault")
    assert (done.returncode, project.gradsan("report", "report.json").stdout.strip()) == (1, summary)
