"""What a rerun recorded, and how two of them compare."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

# A tensor's norm and a projection of it. None if it could not be read.
Signature = list[float] | None
_TOLERANCE = 2e-4
# Gradients that cancel to nothing, like that of a bias before BatchNorm, are rounding noise beside the largest.
_NOISE = 1e-5
_NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?|nan|inf")


@dataclass
class Record:
    # "pass", "update" or "error".
    kind: str
    step: int
    losses: list[Signature]
    gradients: dict[str, Signature]


@dataclass
class Trace:
    """The records of the lowest rank, whose gradients the others' flow into."""

    records: list[Record] = field(default_factory=list)
    output: str = ""

    @classmethod
    def read(cls, folder: Path, output: str) -> "Trace":
        files = sorted(folder.glob("*.jsonl"), key=lambda path: int(path.stem))
        # A killed process may leave half a line.
        lines = files[0].read_text("ascii").split("\n")[:-1] if files else []
        return cls([Record(**json.loads(line)) for line in lines], output)

    def only(self, *kinds: str) -> list[Record]:
        return [record for record in self.records if record.kind in kinds]

    def before(self, kind: str) -> "Trace":
        """Up to and with the first update, or the last error: programs may survive earlier ones."""
        found = [at for at, record in enumerate(self.records) if record.kind == kind]
        return Trace(self.records[: found[0 if kind == "update" else -1] + 1]) if found else self

    def fed(self, since_step: int = 0) -> set[str]:
        """The parameters that get a gradient other than zero."""
        records = [record for record in self.only("update") or self.only("pass") if record.step >= since_step]
        return {name for r in records for name, size in r.gradients.items() if _is_trained(name) and size and size[0]}


def _is_trained(name: str) -> bool:
    return not name.startswith(("input", "result"))


def _agree(ours: Signature, theirs: Signature, floor: float = 0.0) -> bool:
    if ours is None or theirs is None:
        return ours == theirs or all(size is None or size[0] <= floor for size in (ours, theirs))
    slack = _TOLERANCE * max(ours[0], theirs[0]) + floor
    return all(
        abs(a - b) <= slack or a == b or (math.isnan(a) and math.isnan(b)) for a, b in zip(ours, theirs, strict=True)
    )


def first_other_loss(ours: Iterable[Record], theirs: Iterable[Record]) -> Record | None:
    for one, other in zip(ours, theirs, strict=False):
        pairs = zip(one.losses, other.losses, strict=False)
        if not all(a is None or b is None or _agree(a, b, 1e-7) for a, b in pairs):
            return one
    return None


def first_other_gradient(ours: Iterable[Record], theirs: Iterable[Record]) -> Record | None:
    for one, other in zip(ours, theirs, strict=False):
        names = {name for name in (*one.gradients, *other.gradients) if _is_trained(name)}
        names |= one.gradients.keys() & other.gradients.keys()
        floor = _NOISE * max((size[0] for size in one.gradients.values() if size), default=0.0)
        if not all(_agree(one.gradients.get(name), other.gradients.get(name), floor) for name in names):
            return one
    return None


def trains_alike(ours: Trace, theirs: Trace) -> bool:
    """Gradients that are cleared before any update do not count."""
    kind = "update" if ours.only("update") and theirs.only("update") else "pass"
    return first_other_gradient(ours.only(kind), theirs.only(kind)) is None


def other_lines(ours: Trace, theirs: Trace) -> set[int]:
    """The indices of the lines of output whose numbers differ."""
    differing = set()
    for at, lines in enumerate(zip(ours.output.splitlines(), theirs.output.splitlines(), strict=False)):
        # A printed tensor names its node, as in `MulBackward0`.
        one, other = ([float(n) for n in _NUMBER.findall(re.sub(r"grad_fn=<\w+>", "", line))] for line in lines)
        pairs = zip(one, other, strict=False)
        if not all(
            math.isclose(a, b, rel_tol=2e-3, abs_tol=2e-4) or (math.isnan(a) and math.isnan(b)) for a, b in pairs
        ):
            differing.add(at)
    return differing
