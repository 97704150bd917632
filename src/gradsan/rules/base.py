"""What every rule is made of."""

import textwrap
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from gradsan.findings.model import Finding
from gradsan.history.events import Backward
from gradsan.history.failures import Failure
from gradsan.history.log import History
from gradsan.history.values import Leaf, Value
from gradsan.torchfacts.errors import ErrorKind


class Names(Protocol):
    """The probe's answers about live objects."""

    def of_module(self, module: weakref.ref[Any] | None) -> str | None: ...

    def of_leaf(self, leaf: Leaf) -> str | None: ...

    def of_leaves(self, leaves: Iterable[Leaf]) -> dict[Leaf, str]: ...

    def leaf_in(self, storage: int, leaves: list[Leaf]) -> Leaf | None: ...

    def is_held(self, value: Value) -> bool: ...

    def holders(self, tensor: Value | int, *, after_failure: bool) -> dict[str, bool]: ...


class Live(Protocol):
    """The probe's answers about the values of leaves."""

    def gradient_size(self, leaf: Leaf) -> float | None: ...

    def fingerprint(self, leaf: Leaf) -> float | None: ...

    def is_trainable(self, leaf: Leaf) -> bool: ...


@dataclass
class Context:
    history: History
    names: Names
    live: Live
    report: Callable[[Finding], None]
    # Takes back a finding that later steps disproved.
    withdraw: Callable[[Finding], None]


class Tracker:
    """Follows a run for a fault that PyTorch does not report."""

    # The types of event that `observed` is given.
    events: tuple[type, ...] = ()

    def __init__(self, context: Context) -> None:
        self.context = context

    @property
    def is_suspicious(self) -> bool:
        """Whether it needs to see the next step to decide about something."""
        return False

    def backward_ended(self, backward: Backward) -> None:
        """Only for passes that were checked closely."""

    def observed(self, event: object) -> None:
        """Gets the events and evidence of `gradsan.history`."""

    def resumed(self) -> None:
        """Some steps were not watched closely, so what happened in them is unknown."""

    def finish(self) -> None:
        """The run is over: the last chance to report."""

    def remark(self) -> None:
        """The run is over and found no fault, so notes cannot be the knock-on effects of one."""


@dataclass(frozen=True)
class Rule:
    name: str
    summary: str
    # Markdown. The examples are whole programs once torch and nn are imported, and the tests run them.
    why: str
    faulty: str
    repaired: str
    leaves_alone: str
    cannot_see: str
    # Points to a component of `gradsan.recipes` that avoids this fault.
    recipe: str = ""
    # The errors that `explain` is asked about.
    errors: tuple[ErrorKind, ...] = ()
    explain: Callable[[Failure, Context], list[Finding]] | None = None
    tracker: type[Tracker] | None = None

    @property
    def text(self) -> str:
        sections = {
            "What happens": _tidy(self.why),
            "Faulty": f"```python\n{_tidy(self.faulty)}\n```",
            "Repaired": f"```python\n{_tidy(self.repaired)}\n```",
            "Left alone": _tidy(self.leaves_alone),
            "Not seen": _tidy(self.cannot_see),
            "One that works": _tidy(self.recipe),
        }
        return "\n\n".join(f"## {heading}\n\n{body}" for heading, body in sections.items() if body) + "\n"


def _tidy(text: str) -> str:
    return textwrap.dedent(text).strip()
