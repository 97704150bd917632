"""The outcome of a comparison. These classes are also the schema of `gradsan compare --json`."""

from dataclasses import dataclass, field

from gradsan._version import __version__
from gradsan.compare.pairs import What
from gradsan.compare.patterns import Kind
from gradsan.findings.model import Event

FORMAT = 1
LABELS = "A", "B"


@dataclass
class Spot:
    """Where a difference lies on one side."""

    label: str
    name: str
    step: int
    rank: int | None
    # As in `float32[8, 4]`. Empty for a gradient that is None, or for no update.
    tensor: str
    norm: float
    # The first is the line that computes it.
    lines: list[Event]


@dataclass
class Difference:
    step: int
    what: What
    # On side A.
    name: str
    message: str
    # The norm of the difference over the larger norm, and what rounding could explain. None if they have no meaning.
    size: float | None
    tolerance: float | None
    pattern: Kind
    # B's tensor over A's.
    factor: float | None
    # If what differs is the input of `name`: the module that computes it, or "" for the code outside all modules.
    within: str | None
    sides: list[Spot]
    notes: list[str]
    # What still agreed just before, in words.
    agreed: str


@dataclass
class Run:
    label: str
    # As it was given.
    source: str
    command: list[str]
    is_stored: bool
    torch: str
    ranks: int
    steps: int
    # Its parameters that have no counterpart.
    unmatched: list[str] = field(default_factory=list)


@dataclass
class Row:
    """One layer's or parameter's differences, by step."""

    what: What
    name: str
    # None where it was not compared. A difference that has no size counts as 2, the largest that there is.
    sizes: list[float | None]
    # The positions in `sizes` of those beyond rounding.
    beyond: list[int]


@dataclass(kw_only=True)
class Comparison:
    format: int = FORMAT
    version: str = __version__
    # None if they could not be compared.
    same: bool | None
    # One sentence that says so.
    summary: str
    first: Difference | None = None
    # What differs after that, in words.
    later: str = ""
    # Where a side differs from itself.
    unrepeatable: Difference | None = None
    exact: bool = False
    notes: list[str] = field(default_factory=list)
    sides: list[Run] = field(default_factory=list)
    # The numbers of the steps that were compared.
    steps: list[int] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)

    @property
    def exit_status(self) -> int:
        return 2 if self.same is None else int(not self.same)
