"""Tells the supervisor which exception ended a process, and whether gradients had a part in it."""

import re
import threading
import traceback

from gradsan.findings.health_log import Sample
from gradsan.findings.model import Finding
from gradsan.findings.report import Crash
from gradsan.findings.traces import Trace
from gradsan.launch.sink import SpoolSink
from gradsan.probe.python.tracebacks import chain_of
from gradsan.probe.state.stacks import Stacks
from gradsan.session.watcher import Watcher
from gradsan.settings import Settings
from gradsan.source.syntax import innermost

# An error that only passes on the end of another process, which speaks for itself if it can.
_SECOND_HAND = re.compile(
    r"(ChildFailed|CalledProcess|Dist\w*)Error|Process(Raised|Exited)Exception|gloo/|NCCL|by peer"
)
# The program's own check for a NaN, a `.grad` that is None, or memory that old graphs fill.
_MAY_BE_GRADIENTS = re.compile(r"(?i)(\b|_|is)(nans?|inf|infinity|finite|grad|grads|gradients?)(\b|_)|backward|memory")
_LONGEST_MESSAGE = 4_000


class ProcessWatcher(Watcher):
    is_supervised = True

    def __init__(self, settings: Settings, sink: SpoolSink) -> None:
        super().__init__(settings, sink, sink.wait_until_shown)
        self._spool = sink
        self._has_autograd_raised = False

    def start(self, *, whole_process: bool = False) -> None:
        super().start(whole_process=whole_process)
        if self._settings.trace_folder and self._monitor is not None:
            # Imported late, since few runs need it.
            from gradsan.launch.trace_writer import TraceWriter

            TraceWriter(self._settings.trace_folder, self._monitor.probe)

    def shared(self, trace: Trace) -> None:
        self._spool.share(trace)

    def measured(self, sample: Sample) -> None:
        self._spool.measured(sample)

    def explained(self, error: BaseException, findings: list[Finding]) -> None:
        super().explained(error, findings)
        # Also if the findings are silenced.
        self._has_autograd_raised = True

    def uncaught(self, error: BaseException) -> None:
        super().uncaught(error)
        ends_process = isinstance(error, Exception) and threading.current_thread() is threading.main_thread()
        if ends_process and self._monitor is not None:
            self._monitor.probe.guard.run(self._tell, error, self._monitor.probe.part(Stacks))

    def _tell(self, error: BaseException, stacks: Stacks) -> None:
        if _SECOND_HAND.search(traceback.format_exception_only(error)[0]):
            return
        texts = [text for link in chain_of(error) for text in traceback.format_exception_only(link)]
        texts += [
            frame.line or "" for link in chain_of(error) for frame in traceback.extract_tb(link.__traceback__)[-1:]
        ]
        is_doubtful = self._has_autograd_raised or any(map(_MAY_BE_GRADIENTS.search, texts))
        # Unlike `str(error)`, this survives a `__str__` that raises.
        message = str(traceback.TracebackException(type(error), error, None))
        if len(message) > _LONGEST_MESSAGE:
            message = message[:_LONGEST_MESSAGE] + "..."
        stack = stacks.of_error(error)
        place = innermost(stack).place if stack else None
        self._spool.crashed(Crash(type(error).__name__, not is_doubtful, message, place))
