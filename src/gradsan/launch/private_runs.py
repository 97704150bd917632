"""Runs a program, seeded and unattended, in a private view of the files. `fix` and `compare` both do."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import msgspec

from gradsan.common.errors import InputError
from gradsan.findings.model import Finding
from gradsan.findings.report import Report
from gradsan.launch.supervisor import supervise
from gradsan.launch.views.choice import choose
from gradsan.launch.views.view import View, results_in, scratch_folder
from gradsan.settings import Settings

T = TypeVar("T")
_OUTPUT_KEPT = 1 << 20


@dataclass
class PrivateRun:
    report: Report
    # Holds what the processes recorded.
    folder: Path
    view: View
    output: str
    # The last line of its stderr.
    complaint: str


def with_real_paths(record: T, view: View) -> T:
    if not view.prefix:
        return record
    text = json.dumps(msgspec.to_builtins(record)).replace(json.dumps(view.prefix)[1:-1], "")
    return msgspec.convert(json.loads(text), type(record))


class PrivateRuns:
    def __init__(
        self, command: Sequence[str], launch: Callable[..., Report] = supervise, folder: str = os.curdir
    ) -> None:
        self._launch, self._choice = launch, choose(command, os.path.realpath(folder))
        # What the view of the files cannot do on this system.
        self.limits = self._choice.limits

    @contextmanager
    def run(
        self,
        settings: Settings,
        trial: Mapping[str, object],
        *,
        edited: Mapping[str, bytes] | None = None,
        timeout: float | None = None,
        complete: Callable[[Finding], Finding] = lambda finding: finding,
    ) -> Iterator[PrivateRun]:
        """`trial` goes to the watcher in `launch/rerun/`. The run's folder lasts as long as the block."""
        with scratch_folder() as scratch:
            try:
                view = self._choice.way.view(scratch, edited or {})
            except OSError as error:
                raise InputError(f"cannot make a scratch copy of the program's files: {error}") from None
            folder = Path(results_in(scratch))
            environment = {
                **view.env,
                "GRADSAN_TRIAL": json.dumps({**trial, "folder": str(folder)}),
                "PYTHONHASHSEED": "0",
                "PYTHONDONTWRITEBYTECODE": "1",
                # A plot's window would wait for someone to close it.
                "MPLBACKEND": "Agg",
            }
            with (folder / "out").open("wb") as out, (folder / "err").open("wb") as err:
                report = self._launch(
                    view.command,
                    replace(settings, every_step=True, trace_folder=str(folder) * bool(settings.trace_steps)),
                    env=environment,
                    cwd=view.cwd,
                    enter=view.enter,
                    spool_in=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                    timeout=timeout,
                    complete=lambda finding: complete(with_real_paths(finding, view)),
                    interruptible=True,
                )
            with (folder / "out").open("rb") as printed:
                output = printed.read(_OUTPUT_KEPT).decode(errors="replace")
            complaints = (folder / "err").read_bytes()[-4000:].decode(errors="replace").strip().splitlines()
            complaint = complaints[-1].replace(view.prefix, "")[:200] if complaints else ""
            # The scratch folder's name would make the numbers in two runs' output differ.
            yield PrivateRun(report, folder, view, output.replace(view.prefix, "").replace(scratch, ""), complaint)
