"""The sides of `gradsan compare`: a command that is run for its trace, or a trace that was stored."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from gradsan.common.errors import InputError
from gradsan.compare.lanes import lanes_in
from gradsan.compare.procedure import Nudge
from gradsan.compare.storage import read_trace
from gradsan.compare.trace import Trace
from gradsan.findings.report import Report
from gradsan.launch.private_runs import PrivateRuns, with_real_paths
from gradsan.launch.supervisor import supervise
from gradsan.render.summary import status_words, why_unchecked
from gradsan.rules.raised import unexplained
from gradsan.settings import Settings
from gradsan.torchfacts.nodes import INSIDE_COMPILED

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_QUOTED = re.compile(r"""'[^']*'|\\.""", re.DOTALL)
_IN_DOUBLE_QUOTES = re.compile(r'"[^"$`]*"')


def trace_of(report: Report, folder: Path, steps: int, complaint: str = "") -> Trace:
    """Of a run whose processes have written into `folder`."""
    trace = Trace(command=report.command, lanes=lanes_in(folder, steps))
    trace.has_compiled = INSIDE_COMPILED in report.coverage.unseen
    crash = next((process.crash for process in report.processes if process.crash), None)
    broken = [what for what in report.coverage.unseen if "internal error" in what]
    if report.exit_status and trace.steps < steps:
        said = f"{crash.error}: {crash.message.strip()}".splitlines()[0][:200] if crash else complaint
        trace.failure = f"{status_words(report.exit_status)}{f' ({said})' * bool(said)}"
    elif not report.processes:
        trace.failure = f"was not watched: {'; '.join(report.problems) or why_unchecked(report)}"
    elif broken:
        trace.failure = f"was not traced whole: {broken[0]}"
    return trace


class Stored:
    is_stored, limits = True, ()

    def __init__(self, source: str) -> None:
        self.source, self._trace = source, read_trace(Path(source))
        self.steps = self._trace.steps

    def shorten(self, steps: int) -> None:
        for lane in self._trace.lanes:
            del lane.steps[steps:]
        self._trace.failure *= self._trace.steps < steps

    def trace(self, nudge: Nudge | None = None, *, is_eager: bool = False) -> Trace:
        return self._trace


class Command:
    is_stored = False

    def __init__(
        self,
        source: str,
        command: Sequence[str],
        settings: Settings,
        launch: Callable[..., Report] = supervise,
        folder: str = os.curdir,
    ) -> None:
        self.source, self._command, self._runs = source, list(command), PrivateRuns(command, launch, folder)
        self.limits = self._runs.limits
        # No rule is wanted, and this one has no sensors.
        self._settings = replace(settings, select=(unexplained.NAME,), ignore=(), steps=None, check_functions=False)

    def trace(self, nudge: Nudge | None = None, *, is_eager: bool = False) -> Trace:
        settings = replace(self._settings, eager=self._settings.eager or is_eager)
        # A side runs again only to explain a difference.
        self._settings = replace(self._settings, trace_in_full=True)
        with self._runs.run(settings, {"nudge": nudge and asdict(nudge)}) as run:
            trace = trace_of(run.report, run.folder, settings.trace_steps, run.complaint)
            return replace(with_real_paths(trace, run.view), command=self._command)


def command_of(source: str) -> list[str] | None:
    """None if it names a stored trace."""
    if os.path.isfile(source) and source.endswith(".py"):
        return [sys.executable, source]
    if os.path.isfile(source):
        return [os.path.abspath(source)] if _is_program(source) else None
    try:
        words = shlex.split(source)
    except ValueError as error:
        raise InputError(f"cannot read the command {source}: {str(error).lower()}") from None
    if not words:
        raise InputError("a side is empty; give a command in quotes, or a trace")
    bare = _IN_DOUBLE_QUOTES.sub("", _QUOTED.sub("", source))
    if _ASSIGNMENT.match(words[0]) or re.search(r"[;&|<>$`*~(\n]", bare):
        return ["sh", "-c", source]
    if words[0].endswith(".py") and os.path.isfile(words[0]):
        return [sys.executable, *words]
    if shutil.which(words[0]) is None:
        raise InputError(f"no such {'command' if words[1:] else 'trace, script or command'}: {words[0]}")
    return words


def _is_program(path: str) -> bool:
    """On some file systems, every file may be executed."""
    if not os.access(path, os.X_OK | os.R_OK):
        return False
    with open(path, "rb") as file:
        return file.read(4).startswith((b"#!", b"\x7fELF"))
