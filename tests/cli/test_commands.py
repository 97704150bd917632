"""The commands as a user types them, with good input and bad."""

import json

import pytest

from gradsan._version import __version__


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["run"], "nothing to run"),
        (["run", "--"], "nothing to run"),
        (["run", "absent.py"], "no such script: absent.py"),
        (["run", "sh", "-c", "true"], "write `-- sh ...`"),
        (["run", "--", "./absent"], "cannot run ./absent"),
        (["run", "--", "./train.py"], "cannot run ./train.py"),
        (["run", "--select", "saved-tensor-modifed", "train.py"], "did you mean 'saved-tensor-modified'?"),
        (["run", "--ignore=x,y", "train.py"], "unknown rule 'x'"),
        (["run", "--steps", "0", "train.py"], "--steps"),
        (["run", "--steps"], "--steps"),
        (["run", "--colour", "train.py"], "--colour"),
        (["run", "--json", "absent/report.json", "train.py"], "cannot write"),
        (["run", "--json", ".", "train.py"], "it is a folder"),
        (["run", "--json", "train.py", "train.py"], "would overwrite"),
        (["report", "absent.json"], "cannot read absent.json"),
        (["report", "train.py"], "not valid JSON"),
        (["explain", "nonsense"], "unknown rule"),
        (["walk"], "walk"),
    ],
)
def test_bad_input_gets_one_line_before_the_program_starts(project, args, words):
    project.write("train.py", "print('started')")
    done = project.gradsan(*args)
    assert (done.returncode, done.stdout) == (2, "")
    [line] = done.stderr.splitlines()
    assert line.startswith("gradsan: error: ")
    assert words in line


def test_version(project):
    assert project.gradsan("--version").stdout == f"gradsan {__version__}\n"


def test_flags_replace_settings_and_reach_the_program(project):
    project.write("pyproject.toml", '[tool.gradsan]\nsteps = 3\ninclude = ["a"]\nignore = ["ddp-mismatch"]')
    project.write("train.py", "import os; print(os.environ['GRADSAN_SETTINGS'])")
    sent = json.loads(project.run("--include", "b,c", "--include", "d", "--pdb", "train.py").stdout)
    assert (sent["steps"], sent["include"], sent["ignore"], sent["pdb"]) == (3, ["b", "c", "d"], ["ddp-mismatch"], True)


@pytest.mark.parametrize("args", [["report", "REPORT"], ["explain"], ["explain", "saved-tensor-modified"]])
@pytest.mark.parametrize("color", ["always", "never"])
def test_reading_needs_no_torch(project, stored_report, args, color):
    args = [str(stored_report) if word == "REPORT" else word for word in args]
    without_torch = "import sys; sys.modules['torch'] = None; from gradsan.cli import main; main()"
    done = project.python("-c", without_torch, *args, "--color", color)
    assert (done.returncode, done.stderr) == (0, "")
    assert "saved-tensor-modified" in done.stdout
    assert ("\x1b[" in done.stdout) == (color == "always")


def test_report_merges_filters_and_gates(project, stored_report):
    done = project.gradsan("report", stored_report, stored_report, "--json", "report.json", "--fail-on", "error")
    assert (done.returncode, len(project.report["findings"]), len(project.report["processes"])) == (1, 1, 2)
    done = project.gradsan("report", stored_report, "--ignore", "saved-tensor-modified", "--fail-on", "error")
    assert (done.returncode, "no findings" in done.stdout) == (0, True)


def test_demo_shows_the_fault(project):
    done = project.gradsan("demo")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "error[saved-tensor-modified]" in done.stdout
    assert "h = h + x" in done.stdout
