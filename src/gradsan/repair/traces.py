"""What a rerun recorded, and how two of them compare."""

import json
import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec

from gradsan.compare.sketches import Sketch, are_comparable, distance, norm_of

_TOLERANCE = 2e-4
# Gradients that cancel to nothing, like that of a bias before BatchNorm, are rounding noise beside the largest.
_NOISE = 1e-5
_NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?|nan|inf|True|False")
_TRUTHS = {"True": 1.0, "False": 0.0}
# A printed tensor names its node, as in `MulBackward0`. And a reference run is slower and larger than the program.
_NO_RESULT = re.compile(
    r"(?i)grad_fn=<\w+>|\d+:\d\d[\d:.,]*|[\d.]+ ?(\w+/s(ec)?|[mµun]?s|sec\w*|min\w*|[kmg]i?b)\b"
    r"|(time|elapsed|took|\beta|speed|throughput|memory)\w*\W*[\d.]+"
)


@dataclass
class Record:
    # "pass", "update" or "error".
    kind: str
    step: int
    # None for a tensor that is missing or could not be read.
    losses: list[Sketch | None]
    gradients: dict[str, Sketch | None]
    # Which call of backward, or which optimizer or hand-written update, counted in the order of their first use.
    by: int = 0
    # Of an update: for each parameter, the numbers of the passes whose gradients it applies.
    passes: dict[str, list[int]] = field(default_factory=dict)

    @cached_property
    def noise(self) -> float:
        return _NOISE * max(map(norm_of, self.gradients.values()), default=0.0)


@dataclass
class Frame:
    # From the folder in which the program started.
    file: str
    line: int
    function: str

    def is_in(self, path: str) -> bool:
        parts = tuple(part for part in Path(self.file).parts if part != os.pardir)
        return any(each.parts[-len(parts) :] == parts for each in (Path(path), Path(path).resolve()))


@dataclass
class Crash:
    """An exception that nothing caught."""

    # Its class, then the bases.
    kinds: list[str]
    message: str
    # Those in the user's code, outermost first.
    frames: list[Frame]
    # The variable or attribute that is missing, and the package of the class that lacks it.
    name: str
    package: str
    # It comes from the program's own `raise` or `assert`.
    is_deliberate: bool

    def __str__(self) -> str:
        where = "".join(f" ({frame.file}:{frame.line})" for frame in self.frames[-1:])
        return f"{self.kinds[0]}{': ' * bool(self.message)}{self.message}{where}"


@dataclass
class Trace:
    """The records of the lowest rank, whose gradients the others' flow into."""

    records: list[Record] = field(default_factory=list)
    output: str = ""
    # The first one, in any process.
    crash: Crash | None = None

    @classmethod
    def read(cls, folder: Path, output: str) -> "Trace":
        files = sorted(folder.glob("*.jsonl"), key=lambda path: int(path.stem))
        # A killed process may leave half a line.
        lines = files[0].read_text("ascii").split("\n")[:-1] if files else []
        try:
            crash = msgspec.json.decode((folder / "crash.json").read_bytes(), type=Crash)
        except (OSError, msgspec.DecodeError):
            crash = None
        return cls([msgspec.convert(json.loads(line), Record) for line in lines], output, crash)

    def only(self, *kinds: str) -> list[Record]:
        return [record for record in self.records if record.kind in kinds]

    def before(self, kind: str) -> "Trace":
        """Up to and with the first update, or the last error: programs may survive earlier ones."""
        found = [at for at, record in enumerate(self.records) if record.kind == kind]
        return Trace(self.records[: found[0 if kind == "update" else -1] + 1]) if found else self

    def fed(self, since_step: int = 0) -> set[str]:
        """The parameters that get a gradient other than zero."""
        records = [record for record in self.only("update") or self.only("pass") if record.step >= since_step]
        return {name for r in records for name, grad in r.gradients.items() if _is_trained(name) and is_fed(grad)}


def is_fed(gradient: Sketch | None) -> bool:
    return gradient is not None and bool(gradient.norm or gradient.nonfinite)


def _is_trained(name: str) -> bool:
    return not name.startswith(("input", "result"))


def agree(ours: Sketch | None, theirs: Sketch | None, floor: float = 0.0) -> bool:
    slack = _TOLERANCE * max(norm_of(ours), norm_of(theirs)) + floor
    return are_comparable(ours, theirs) and distance(ours, theirs) <= slack


def first_other_loss(ours: Iterable[Record], theirs: Iterable[Record]) -> Record | None:
    for one, other in zip(ours, theirs, strict=False):
        pairs = zip(one.losses, other.losses, strict=False)
        if not all(a is None or b is None or agree(a, b, 1e-7) for a, b in pairs):
            return one
    return None


def first_other_gradient(ours: Iterable[Record], theirs: Iterable[Record]) -> Record | None:
    for one, other in zip(ours, theirs, strict=False):
        names = {name for name in (*one.gradients, *other.gradients) if _is_trained(name)}
        names |= one.gradients.keys() & other.gradients.keys()
        if not all(agree(one.gradients.get(name), other.gradients.get(name), one.noise) for name in names):
            return one
    return None


def trains_alike(ours: Trace, theirs: Trace) -> bool:
    """Gradients that are cleared before any update do not count."""
    kind = "update" if ours.only("update") and theirs.only("update") else "pass"
    return first_other_gradient(ours.only(kind), theirs.only(kind)) is None


def other_lines(ours: Trace, theirs: Trace, *, at_all: bool = False) -> dict[int, str]:
    """The lines of output whose numbers differ: by index, each with its text apart from the numbers."""
    differing = {}
    for at, lines in enumerate(zip(ours.output.splitlines(), theirs.output.splitlines(), strict=False)):
        if lines[0] != lines[1] and (at_all or not all(map(_is_close, *map(_numbers_in, lines)))):
            differing[at] = " ".join(_NUMBER.sub("", lines[0]).split())
    return differing


def _numbers_in(line: str) -> list[float]:
    return [float(_TRUTHS.get(text, text)) for text in _NUMBER.findall(_NO_RESULT.sub("", line))]


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=2e-3, abs_tol=2e-4) or (math.isnan(a) and math.isnan(b))
