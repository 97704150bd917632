"""Runs the program in a private view of the files, with edited sources in place of the real ones."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gradsan.findings.model import Finding
from gradsan.findings.report import Report
from gradsan.launch.private_runs import PrivateRuns
from gradsan.launch.supervisor import supervise
from gradsan.repair.suggest import with_changes
from gradsan.repair.traces import Trace
from gradsan.repair.workspace import Workspace
from gradsan.settings import Settings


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
        self._runs = PrivateRuns(command, launch, folder)
        self.limits = self._runs.limits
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
        began = time.monotonic()
        with self._runs.run(
            replace(self._settings, steps=steps),
            {"reference": reference, "stops_early": stops_early},
            edited={path: source.data for path, source in workspace.edited.items()},
            timeout=limit,
            complete=lambda finding: with_changes(finding, workspace.read),
        ) as run:
            self._slowest = max(self._slowest, time.monotonic() - began)
            return Rerun(workspace, run.report, Trace.read(run.folder, run.output), run.complaint)
