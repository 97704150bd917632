"""Runs the program in a private view of the files, with edited sources in place of the real ones."""

import json
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import msgspec

from gradsan.common.errors import InputError
from gradsan.findings.model import Finding
from gradsan.findings.report import Report
from gradsan.launch.supervisor import supervise
from gradsan.launch.views.choice import choose
from gradsan.launch.views.view import View, results_in, scratch_folder
from gradsan.repair.suggest import with_changes
from gradsan.repair.traces import Trace
from gradsan.repair.workspace import Workspace
from gradsan.settings import Settings

_OUTPUT_KEPT = 1 << 20


@dataclass
class Rerun:
    workspace: Workspace
    report: Report
    trace: Trace
    # The last line of its stderr.
    complaint: str

    @property
    def alarms(self) -> list[Finding]:
        return [finding for finding in self.report.findings if finding.severity != "note"]

    @property
    def failed(self) -> bool:
        return self.report.exit_status != 0 or self.report.timed_out

    @property
    def progress(self) -> int:
        return len(self.trace.only("pass"))


class Reruns:
    def __init__(
        self,
        command: Sequence[str],
        settings: Settings,
        launch: Callable[..., Report] = supervise,
        folder: str = os.curdir,
    ) -> None:
        self._command, self._settings, self._launch, self._folder = command, settings, launch, folder
        self._choice = choose(command, os.path.realpath(folder))
        # What the reruns' view of the files cannot do on this system.
        self.limits = self._choice.limits
        self._slowest = 0.0
        self._done: dict[object, Rerun] = {}

    def eagerly(self) -> "Reruns":
        """The same program, with its compiled code run eagerly."""
        return Reruns(self._command, replace(self._settings, eager=True), self._launch, self._folder)

    def run(self, workspace: Workspace, steps: int, *, reference: bool = False, again: bool = False) -> Rerun:
        """A check's rerun. With `again`, a second one, to see whether the program repeats itself."""
        key = tuple((path, source.data) for path, source in workspace.edited.items()), steps, reference, again
        if key not in self._done:
            # An edit could make a loop endless. But a repaired program also gets further than a failing one.
            self._done[key] = self._run(workspace, steps, reference, False, 600 + 50 * self._slowest)
        return self._done[key]

    def survey(self, workspace: Workspace, steps: int) -> Rerun:
        """A run that looks for faults, and ends soon after a proven one."""
        return self._run(workspace, steps, False, True, None)

    def _run(self, workspace: Workspace, steps: int, reference: bool, stops_early: bool, limit: float | None) -> Rerun:
        with scratch_folder() as scratch:
            try:
                view = self._choice.way.view(scratch, {path: source.data for path, source in workspace.edited.items()})
            except OSError as error:
                raise InputError(f"cannot make a scratch copy of the program's files: {error}") from None
            folder = Path(results_in(scratch))
            trial = {"folder": str(folder), "reference": reference, "stops_early": stops_early}
            environment = {
                **view.env,
                "GRADSAN_TRIAL": json.dumps(trial),
                "PYTHONHASHSEED": "0",
                "PYTHONDONTWRITEBYTECODE": "1",
                # A plot's window would wait for someone to close it.
                "MPLBACKEND": "Agg",
            }
            began = time.monotonic()
            with (folder / "out").open("wb") as out, (folder / "err").open("wb") as err:
                report = self._launch(
                    view.command,
                    replace(self._settings, steps=steps, every_step=True),
                    env=environment,
                    cwd=view.cwd,
                    enter=view.enter,
                    spool_in=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                    timeout=limit,
                    complete=lambda finding: with_changes(_with_real_paths(finding, view), workspace.read),
                    interruptible=True,
                )
            self._slowest = max(self._slowest, time.monotonic() - began)
            with (folder / "out").open("rb") as printed:
                output = printed.read(_OUTPUT_KEPT).decode(errors="replace")
            # The scratch folder's name would make the numbers in two runs' output differ.
            trace = Trace.read(folder, output.replace(view.prefix, "").replace(scratch, ""))
            complaints = (folder / "err").read_bytes()[-4000:].decode(errors="replace").strip().splitlines()
            return Rerun(workspace, report, trace, complaints[-1].replace(view.prefix, "")[:200] if complaints else "")


def _with_real_paths(finding: Finding, view: View) -> Finding:
    if not view.prefix:
        return finding
    text = json.dumps(asdict(finding)).replace(json.dumps(view.prefix)[1:-1], "")
    return msgspec.convert(json.loads(text), Finding)
