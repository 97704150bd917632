"""How the probe reports what it sees. Sensors get only the `Outlet`."""

from collections.abc import Callable
from typing import Protocol

from gradsan.findings.health_log import Sample
from gradsan.history.events import Update
from gradsan.history.failures import Failure
from gradsan.history.values import Backward
from gradsan.probe import private


class Listener(Protocol):
    def concerns(self, error: BaseException, *, in_backward: bool = False) -> bool:
        """Whether an error is autograd's."""

    def failed(self, error: BaseException, failure: Failure) -> None: ...

    def backward_ended(self, backward: Backward) -> None: ...

    def updated(self, update: Update, *, is_step: bool) -> None: ...

    def emit(self, *records: object) -> None: ...

    def measured(self, sample: Sample) -> None: ...

    def look_closer(self, *, is_new_graph: bool = False, is_new_signature: bool = False) -> bool:
        """A light step has new code, a graph of a new size or a new signature. Returns whether it is close now."""

    def unseen(self, what: str) -> None: ...

    def broke(self, part: str, fault: Exception, module: str = "") -> None:
        """A part of gradsan, defined in this module, failed and is switched off."""


class Outlet:
    def __init__(self, listener: Listener) -> None:
        self.emit, self.unseen, self.look_closer = listener.emit, listener.unseen, listener.look_closer
        self.measured = listener.measured


class Requests(list[Callable[[], None]]):
    """What to do in the program's own flow at the next safe moment: stop it, or start the debugger."""

    def __init__(self) -> None:
        private.keep_from_compiler(Requests.act, callees_too=True)

    def act(self) -> None:
        while self:
            self.pop(0)()
