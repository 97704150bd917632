"""Run a command with gradsan attached to each Python process in it."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import IO

from gradsan.common import debug
from gradsan.common.errors import InputError
from gradsan.findings.model import Finding
from gradsan.findings.report import Report
from gradsan.launch.progress import Follower, Reporter
from gradsan.launch.signals import SignalRelay
from gradsan.launch.spool import Spool
from gradsan.settings import Settings

_BOOT = Path(__file__).resolve().parent / "boot"
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 5.0

Stream = IO[bytes] | int | None


def supervise(
    command: Sequence[str],
    settings: Settings,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    enter: Callable[[], None] | None = None,
    spool_in: Path | None = None,
    stdin: Stream = None,
    stdout: Stream = None,
    stderr: Stream = None,
    timeout: float | None = None,
    on_findings: Callable[[list[Finding]], None] | None = None,
    on_report: Callable[[Report], object] | None = None,
    complete: Callable[[Finding], Finding] = lambda finding: finding,
    interruptible: bool = False,
) -> Report:
    """Run `command` to its end and report on it. Prints nothing.

    `env` adds to our environment. The streams are inherited unless given; to capture one, pass a file, not a pipe.
    `enter` is called in the new process first. `spool_in` is a folder that the program and we will both see.
    After `timeout` seconds the program is terminated. `on_findings` gets all findings established so far,
    whenever the program has written something. `on_report` gets an unfinished report now and then, in case we are
    killed. `complete` is applied to each finding of a report.
    Raises InputError if the command cannot be started. With `interruptible`, raises KeyboardInterrupt
    once the program has ended if a signal came meanwhile.
    """
    spool_folder = tempfile.TemporaryDirectory(prefix="gradsan-", dir=spool_in, ignore_cleanup_errors=True)
    with spool_folder as folder, SignalRelay() as signals:
        environment = _environment(folder, settings, env or {})
        try:
            # Descriptors that we inherited, as from `<(...)`, are meant for the program.
            child = subprocess.Popen(
                command,
                env=environment,
                cwd=cwd,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                close_fds=False,
                preexec_fn=enter,
            )
        except subprocess.SubprocessError:
            raise InputError(f"cannot give {command[0]} a private view of the files, so it was not run") from None
        except OSError as error:
            raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
        spool = Spool(Path(folder), shlex.join(command[1:] if command[0] == sys.executable else ["--", *command]))
        reporter = Reporter(command, settings, spool, complete)
        follower = Follower(reporter, on_findings, on_report)
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        timed_out = False
        # `child.wait` with a timeout polls, and would notice the end up to 50 ms late.
        ended = threading.Event()
        threading.Thread(target=lambda: (child.wait(), ended.set()), daemon=True).start()  # type: ignore[func-returns-value]
        try:
            while not ended.is_set() and not (timed_out := time.monotonic() > deadline):
                signals.relay(child)
                waiting = list(Path(folder).glob("*.waiting"))
                try:
                    follower.poll(is_ending=signals.is_terminated)
                except Exception as error:  # our bug must not end the user's run
                    debug.swallow("showing findings", error)
                    spool.add_problem(f"stopped showing findings during the run: {error!r}")
                    follower = Follower(reporter, None, None)
                for path in waiting:
                    path.unlink()
                ended.wait(_POLL_SECONDS)
        finally:
            status = _stop(child)
            signals.dismiss()
        if interruptible and signals.received:
            raise KeyboardInterrupt
        spool.poll()
        return reporter.final(status, timed_out=timed_out, unfinished=signals.is_terminated)


def _environment(spool: str, settings: Settings, extra: Mapping[str, str]) -> dict[str, str]:
    environment = {**os.environ, **extra, "GRADSAN_SPOOL": spool, "GRADSAN_SETTINGS": json.dumps(asdict(settings))}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_BOOT), environment.get("PYTHONPATH")]))
    return environment


def _stop(child: subprocess.Popen[bytes]) -> int:
    """End the program if it still runs: gently first, so that a launcher can stop its workers."""
    child.terminate()
    try:
        return child.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        child.kill()
        return child.wait()
