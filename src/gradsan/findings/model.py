"""What gradsan found. These classes are also the schema of the JSON report."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from gradsan.findings.graph import GraphData

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Place:
    """An expression or statement in a source file.

    Lines and columns count from 1, columns in characters; `end_column` is one past the end.
    Columns are None when only the line is known.
    """

    file: str
    line: int
    column: int | None = None
    end_line: int | None = None
    end_column: int | None = None
    function: str = ""
    # The lines from `line` to `end_line` without their ends; empty if the text that ran is unavailable.
    source: tuple[str, ...] = ()
    # Deduced rather than observed.
    inferred: bool = False


@dataclass(frozen=True)
class Event:
    """One moment of a finding's story."""

    place: Place
    label: str
    step: int | None = None


@dataclass(frozen=True)
class Change:
    """Replace the lines `old`, which start at `line`, by `new`. With no `old`, insert before `line`."""

    file: str
    line: int
    old: tuple[str, ...]
    new: tuple[str, ...]


@dataclass
class Remedy:
    """A way to repair a finding. Rules propose it; `gradsan.repair` works out its `changes`."""

    message: str
    # The kind of source edit; empty for advice in words alone.
    edit: str = ""
    places: tuple[Place, ...] = ()
    options: dict[str, str] = field(default_factory=dict)
    changes: tuple[Change, ...] = ()
    # Remedies with the same goal are interchangeable ways to one result. Only the first is shown.
    goal: str = ""
    # Advice that is as plausible as the edits but trains differently, so that `fix` must not choose.
    is_rival: bool = False


@dataclass
class Finding:
    """One cause, merged over steps, layers and ranks."""

    rule: str
    severity: Severity
    message: str
    cause: Place
    # In time order. The event whose place equals `cause` is the primary one.
    events: list[Event] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Best first.
    remedies: list[Remedy] = field(default_factory=list)
    module: str | None = None
    step: int | None = None
    ranks: list[int] = field(default_factory=list)
    # If its step was watched lightly: the value of `--watch-steps` that would show the whole story.
    watch_steps: str | None = None
    # The neighbourhood of the fault, where a graph was at hand.
    graph: GraphData | None = field(default=None, repr=False)
    # Set if the report was compared with a baseline.
    is_new: bool | None = None
    # By which GitHub knows the cause's line. Set in report files, if the source was at hand.
    line_hash: str = ""

    def __str__(self) -> str:
        from gradsan.render.terminal import finding_text

        return finding_text(self)


@dataclass(frozen=True)
class Silenced:
    """A finding that a `# gradsan: ignore` comment turned off, and where that comment is."""

    rule: str
    message: str
    file: str
    line: int


@dataclass
class Coverage:
    """How much of a run was seen."""

    steps: int = 0
    backward_passes: int = 0
    checked_closely: int = 0
    # What was opaque or left out, each as a phrase such as "compiled regions".
    unseen: list[str] = field(default_factory=list)
    silenced: list[Silenced] = field(default_factory=list)


class Sink(Protocol):
    """Where a watcher sends what it learns, as it learns it."""

    def publish(self, key: str, finding: Finding, *, if_fatal: bool = False) -> None:
        """Add or replace a finding. With `if_fatal`, PyTorch raised, and the program may yet survive."""

    def withdraw(self, key: str) -> None:
        """Take back a finding that later steps disproved."""

    def cover(self, coverage: Coverage) -> None:
        """Replace this process's coverage."""
