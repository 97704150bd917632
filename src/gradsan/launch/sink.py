"""The watched process's end of the spool: one file of JSON lines for each process."""

import json
import os
import sys
import time
from contextlib import suppress
from dataclasses import asdict, replace

from gradsan.findings.health_log import Label, Sample
from gradsan.findings.model import Coverage, Finding
from gradsan.findings.report import Crash
from gradsan.findings.traces import Trace

_LONGEST_WAIT = 10.0


class SpoolSink:
    """Writes each record through at once, since SIGKILL and `os._exit` give no second chance."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._pid = 0
        self._path = ""
        # With the id of the process that has written them.
        self._labels: set[tuple[int, Label]] = set()

    def publish(self, key: str, finding: Finding, *, if_fatal: bool = False) -> None:
        self._append(key=key, finding=finding, if_fatal=if_fatal)

    def withdraw(self, key: str) -> None:
        self._append(key=key)

    def cover(self, coverage: Coverage) -> None:
        self._append(coverage=asdict(coverage))

    def crashed(self, crash: Crash) -> None:
        self._append(crash=asdict(crash))

    def share(self, trace: Trace) -> None:
        self._append(trace=trace)

    def measured(self, sample: Sample) -> None:
        pid = os.getpid()
        new = [label for label in sample.labels if (pid, label) not in self._labels]
        self._labels.update((pid, label) for label in new)
        self._append(sample=replace(sample, labels=new))

    def wait_until_shown(self) -> None:
        """The supervisor removes this file once it has printed what came before it."""
        path = os.path.join(self._folder, f"{os.getpid()}.waiting")
        deadline = time.monotonic() + _LONGEST_WAIT
        with suppress(OSError):
            open(path, "wb").close()
        while os.path.exists(path) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _append(self, **record: object) -> None:
        pid = os.getpid()
        if pid != self._pid:  # the first record, or the first after a fork
            self._path = os.path.join(self._folder, f"{time.time_ns()}-{pid}.jsonl")
            self._pid = pid
        line = json.dumps({"pid": pid, "rank": current_rank(), **record}, default=vars).encode() + b"\n"
        # Opened each time, because programs close descriptors that they do not know.
        # A process that outlives the supervisor finds no folder, and has nobody to tell.
        with suppress(OSError), open(self._path, "ab") as file:
            file.write(line)


def current_rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    for name in ("RANK", "LOCAL_RANK"):
        if os.environ.get(name, "").isdecimal():
            return int(os.environ[name])
    return None
