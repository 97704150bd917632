"""A scratch project in which to run real processes."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from textwrap import dedent

import pytest

# Lets a program talk to the supervisor as a watcher would, without the seconds that importing torch takes.
PUBLISHER = """\
import os, signal, sys
from gradsan.findings.model import Coverage, Finding, Place
from gradsan.launch.sink import SpoolSink
sink = SpoolSink(os.environ["GRADSAN_SPOOL"])
sink.cover(Coverage(steps=2, backward_passes=3, checked_closely=1))
def publish(severity="error", line=7, **options):
    finding = Finding("saved-tensor-modified", severity, "planted", Place("train.py", line))
    sink.publish(str(line), finding, **options)
"""


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.env = {**os.environ, "NO_COLOR": "1", "OMP_NUM_THREADS": "1", "GRADSAN_STRICT": "1"}
        if sys.platform == "linux":
            self.env["GLOO_SOCKET_IFNAME"] = "lo"
        self.started = []

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text), "utf-8")
        return path

    def publisher(self, text):
        self.write("train.py", PUBLISHER + dedent(text))

    def execute(self, *command, stdin="", timeout=300):
        return subprocess.run(
            command, cwd=self.folder, env=self.env, input=stdin, capture_output=True, text=True, timeout=timeout
        )

    def python(self, *args, **options):
        return self.execute(sys.executable, *args, **options)

    def gradsan(self, *args, **options):
        return self.python("-m", "gradsan", *args, **options)

    def run(self, *args, **options):
        return self.gradsan("run", "--json", "report.json", *args, **options)

    def start(self, *args):
        """Like `run`, but in the background and in a process group of its own."""
        command = [sys.executable, "-m", "gradsan", "run", "--json", "report.json", *args]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            command,
            cwd=self.folder,
            env=self.env,
            text=True,
            start_new_session=True,
            # A shell ignores SIGINT in what it starts in the background, as it may have started these tests.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **pipes,
        )
        self.started.append(process)
        return process

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    for process in project.started:
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.fixture
def stored_report():
    """A report as format 1 was first written. It must stay readable, so never regenerate it."""
    return Path(__file__).parents[1] / "findings" / "data" / "format-1.json"
