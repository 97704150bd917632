"""What every rule is made of."""

import textwrap
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol, TypeVar

from gradsan.findings.model import Finding
from gradsan.findings.traces import Trace
from gradsan.history.failures import Failure
from gradsan.history.log import History
from gradsan.history.values import Leaf, Value
from gradsan.torchfacts.errors import ErrorKind

Handler = TypeVar("Handler", bound=Callable[..., None])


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

    def gradient_sizes(self, leaves: Sequence[Leaf]) -> list[float | None]: ...

    def checksums(self, leaves: Sequence[Leaf]) -> list[int | None]: ...

    def checksums_for_later(self, leaves: Sequence[Leaf]) -> Callable[[], list[int | None]]: ...

    def is_trainable(self, leaf: Leaf) -> bool: ...


@dataclass
class Context:
    history: History
    names: Names
    live: Live
    report: Callable[[Finding], None]
    # Takes back a finding that later steps disproved.
    withdraw: Callable[[Finding], None]
    # Hands the news of this rank's trace to whoever compares the ranks.
    share: Callable[[Trace], None] = lambda trace: None


def handles(*records: type) -> Callable[[Handler], Handler]:
    """Have a method of a `Detector` called with each record of these types."""

    def register(method: Handler) -> Handler:
        vars(method)["handles"] = records
        return method

    return register


class Detector:
    """Follows a run for a fault that PyTorch does not report.

    It can handle each `Backward`, `Update` and `StepEnded` of a close step, and the records of its rule's sensors.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        # Each `Suspects` of this detector lists itself here.
        self.suspect_lists: list[Any] = []

    def resumed(self) -> None:
        """Some steps were not watched closely, so what happened in them is unknown."""

    def finish(self) -> None:
        """The run is over. After this the remaining suspects are judged."""

    def remark(self) -> None:
        """The run is over and found no fault, so notes cannot be the knock-on effects of one."""


class RepairCheck(Enum):
    """What `fix` asks of an edit, beyond ending the finding and changing nothing before the fault."""

    PLAIN = auto()
    # The gradients equal those of a run in which backward reads copies of what forward saved.
    SAME_AS_REFERENCE = auto()
    # The loss whose backward raised is meant to change.
    NEW_LOSS = auto()
    # More parameters are updated, which shows from the second pass on.
    TRAINS_MORE = auto()
    # The updates are meant to change. A remedy's option `alters` allows for more: "loss", or "parameters".
    NEW_UPDATE = auto()


@dataclass(frozen=True)
class Rule:
    name: str
    summary: str
    # Markdown.
    why: str
    # A diff from a faulty program to a repaired one. Both are whole once torch and nn are imported, and tests run them.
    example: str
    leaves_alone: str
    cannot_see: str
    # Points to a component of `gradsan.recipes` that avoids this fault.
    recipe: str = ""
    # The errors that `explain` is asked about.
    errors: tuple[ErrorKind, ...] = ()
    explain: Callable[[Failure, Context], list[Finding]] | None = None
    detector: type[Detector] | None = None
    # The modules of `probe.sensors` that it needs.
    sensors: tuple[str, ...] = ()
    # The field of `Settings` that switches it on, if it is off by default.
    opt_in: str = ""
    # Whether it compares ranks. Then it runs only under a supervisor, and once the process is one of several ranks.
    between_ranks: bool = False
    # Other rules whose findings its detector may report.
    also_reports: tuple[str, ...] = ()
    # Rules whose warning on the same expression as one of its findings has the same cause, and is dropped.
    supersedes: tuple[str, ...] = ()
    repair_check: RepairCheck = RepairCheck.PLAIN

    @property
    def faulty(self) -> str:
        return _side_of(self.example, without="+")

    @property
    def repaired(self) -> str:
        return _side_of(self.example, without="-")

    @property
    def text(self) -> str:
        sections = {
            "What happens": _tidy(self.why),
            "Faulty": f"```python\n{self.faulty}\n```",
            "Repaired": f"```python\n{self.repaired}\n```",
            "Left alone": _tidy(self.leaves_alone),
            "Not seen": _tidy(self.cannot_see),
            "One that works": _tidy(self.recipe),
        }
        return "\n\n".join(f"## {heading}\n\n{body}" for heading, body in sections.items() if body) + "\n"


def _tidy(text: str) -> str:
    return textwrap.dedent(text).strip()


def _side_of(diff: str, *, without: str) -> str:
    return "\n".join(line[2:] for line in textwrap.dedent(diff).strip("\n").split("\n") if line[:1] != without)
