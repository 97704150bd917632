"""Runs the program with edited sources laid over the real ones."""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gradsan.findings.model import Finding
from gradsan.findings.report import Report
from gradsan.launch.redirects import stand_in_path
from gradsan.launch.supervisor import supervise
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
    def __init__(self, command: Sequence[str], settings: Settings, launch: Callable[..., Report] = supervise) -> None:
        self._command, self._settings, self._launch = command, settings, launch
        self._slowest = 0.0
        self._done: dict[object, Rerun] = {}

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
        with tempfile.TemporaryDirectory(prefix="gradsan-fix-", ignore_cleanup_errors=True) as name:
            folder = Path(name).resolve()
            stand_ins = folder / "stand-ins"
            stand_ins.mkdir()
            for path, source in workspace.edited.items():
                Path(stand_in_path(str(stand_ins), path)).write_bytes(source.data)
            trial = {"folder": str(folder), "reference": reference, "stops_early": stops_early}
            environment = {
                "GRADSAN_STAND_INS": str(stand_ins),
                "GRADSAN_TRIAL": json.dumps(trial),
                "PYTHONHASHSEED": "0",
                "PYTHONDONTWRITEBYTECODE": "1",
                # A plot's window would wait for someone to close it.
                "MPLBACKEND": "Agg",
            }
            began = time.monotonic()
            with (folder / "out").open("wb") as out, (folder / "err").open("wb") as err:
                report = self._launch(
                    self._command,
                    replace(self._settings, steps=steps, every_step=True),
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                    timeout=limit,
                    complete=lambda finding: with_changes(finding, workspace.read),
                    interruptible=True,
                )
            self._slowest = max(self._slowest, time.monotonic() - began)
            with (folder / "out").open("rb") as printed:
                trace = Trace.read(folder, printed.read(_OUTPUT_KEPT).decode(errors="replace"))
            complaints = (folder / "err").read_bytes()[-4000:].decode(errors="replace").strip().splitlines()
            return Rerun(workspace, report, trace, complaints[-1][:200] if complaints else "")
