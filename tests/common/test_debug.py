"""`GRADSAN_DEBUG=FILE`."""

import re

import pytest

from gradsan.rules.catalog import RULES

HEADER = "import os, torch\nfrom torch import nn\n"


def test_the_log_tells_what_was_decided(project):
    project.write("data/keep", "")
    program = RULES["stale-gradient"].faulty.replace("range(5)", "range(60)")
    project.write("train.py", f"{HEADER}os.chdir('data')\n{program}")
    project.env["GRADSAN_DEBUG"] = "my debug.log"
    assert project.run("--select", "stale-gradient", "train.py").returncode == 1
    log = (project.folder / "my debug.log").read_text()
    assert re.findall(r"sensor (\w+) is on", log) == ["gradients", "step_signatures", "health"]
    assert re.search(r"warning stale-gradient \S+train.py:7 is reported", log)
    assert "step 48: watching lightly" in log


def test_the_log_has_the_traceback_of_a_swallowed_fault(project):
    breaking = "from gradsan.probe.record.calls import Calls\nCalls.after = lambda *args: 1 / 0\n"
    project.write("train.py", f"{HEADER}{breaking}print(torch.ones(1).item())")
    project.env |= {"GRADSAN_DEBUG": "debug.log", "GRADSAN_STRICT": "0"}
    done = project.run("train.py")
    assert (done.returncode, done.stdout) == (0, "1.0\n")
    log = (project.folder / "debug.log").read_text()
    assert re.search(r"(?s)internal error in recording calls\nTraceback.*ZeroDivisionError", log)


@pytest.mark.parametrize("command", [["test_it.py"], ["-m", "pytest", "--gradsan", "-k", "test_it"]], ids=str)
def test_the_log_is_written_without_the_launcher(project, command):
    watching = "if __name__ == '__main__':\n    import gradsan\n    gradsan.enable()\n"
    project.write("test_it.py", f"{watching}def test_it(): pass\n")
    project.env["GRADSAN_DEBUG"] = "debug.log"
    assert project.python(*command).returncode == 0
    assert "sensor gradients is on" in (project.folder / "debug.log").read_text()


def test_a_log_that_cannot_be_written_is_refused_before_the_program_starts(project):
    project.write("train.py", "print('ran')")
    project.env["GRADSAN_DEBUG"] = "missing/debug.log"
    done = project.run("train.py")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "gradsan: error: GRADSAN_DEBUG: cannot write missing/debug.log: No such file or directory\n"
