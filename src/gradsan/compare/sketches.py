"""A few numbers that stand for a tensor, and how far apart two tensors are by them.

A tensor is read as a matrix X. Its `grid` is GᵀXG, where G has one fixed random row for each position. That is linear
in X, so the grids of shards add up to the whole's, and the difference of two grids measures that of the tensors.
"""

import math
from array import array
from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

# The columns of G.
SIDE = 7
# The norm, the sum of magnitudes (0 if not taken), the sum, the column sums times G, and the grid.
_TOTAL, _SUMS, _GRID = 2, 3, 3 + SIDE
LENGTH = _GRID + SIDE * SIDE
_FEWEST_COLUMNS = 16
_SINGLE_RANGE = 1e-25, 1e35
CHECKSUMS = 1 << 32
# The gap between 1 and the next number. `tfloat32` is what a GPU may round float32 products to.
EPSILONS = {"float64": 2.0**-52, "float32": 2.0**-23, "tfloat32": 2.0**-10, "float16": 2.0**-10, "bfloat16": 2.0**-7}


def first_column_dim(shape: Sequence[int]) -> int:
    """The dimensions before this one make the matrix's rows. The first always does, since batches are split there."""
    return next((dim for dim in range(len(shape) - 1, 1, -1) if math.prod(shape[dim:]) >= _FEWEST_COLUMNS), 1)


def pack(numbers: Sequence[float], *, is_precise: bool) -> str:
    fits = not is_precise and (numbers[0] == 0 or _SINGLE_RANGE[0] < numbers[0] < _SINGLE_RANGE[1])
    return b64encode(array("f" if fits else "d", numbers)).decode()


@dataclass(frozen=True)
class Sketch:
    dtype: str
    # Of the whole tensor, also if this is a shard.
    shape: tuple[int, ...]
    packed: str
    # Of the bits. None for a difference, a transpose or a pool.
    checksum: int | None = None
    # Such elements count as 0 in the numbers.
    nonfinite: Literal["", "NaN", "Inf"] = ""
    # Of a shard: its first row and column.
    corner: tuple[int, int] | None = None

    @cached_property
    def numbers(self) -> Sequence[float]:
        data = b64decode(self.packed, validate=True)
        if len(data) not in (4 * LENGTH, 8 * LENGTH):
            raise ValueError(f"a sketch has {len(data)} bytes")
        return array("f" if len(data) == 4 * LENGTH else "d", data)

    @property
    def norm(self) -> float:
        return self.numbers[0]

    @property
    def total(self) -> float:
        return self.numbers[_TOTAL]

    @property
    def grid(self) -> Sequence[float]:
        return self.numbers[_GRID:]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def columns(self) -> int:
        return math.prod(self.shape[first_column_dim(self.shape) :])

    @property
    def epsilon(self) -> float:
        """0 for integers."""
        return EPSILONS.get(self.dtype, 0.25 if self.dtype.startswith("float") else 0.0)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    def _with(self, numbers: Sequence[float]) -> "Sketch":
        return replace(self, packed=pack(numbers, is_precise=True), checksum=None)

    def scaled(self, factor: float) -> "Sketch":
        """It keeps the checksum, so two runs that scale their losses alike still have equal bits."""
        if factor == 1:
            return self
        numbers = [each * (abs(factor) if at < _TOTAL else factor) for at, each in enumerate(self.numbers)]
        return replace(self._with(numbers), checksum=self.checksum)

    def minus(self, other: "Sketch") -> "Sketch":
        """Its norm is an estimate, and the sum of its magnitudes is not known."""
        rest = [a - b for a, b in zip(self.numbers[_TOTAL:], other.numbers[_TOTAL:], strict=True)]
        return self._with([distance(self, other), 0.0, *rest])

    def transposed(self) -> "Sketch":
        """Of a matrix. Its column sums are not known."""
        grid = [self.grid[column * SIDE + row] for row in range(SIDE) for column in range(SIDE)]
        return replace(self._with([*self.numbers[:_SUMS], *[0.0] * SIDE, *grid]), shape=self.shape[::-1])


def _added(parts: Sequence[Sketch]) -> Sketch:
    """Of tensors that have no position in common."""
    norms, *others = zip(*(part.numbers for part in parts), strict=True)
    kinds = {part.nonfinite for part in parts}
    whole = parts[0]._with([math.hypot(*norms), *map(math.fsum, others)])
    return replace(whole, nonfinite="NaN" if "NaN" in kinds else "Inf" if "Inf" in kinds else "", corner=None)


def assembled(shards: Iterable[Sketch]) -> Sketch:
    """The whole tensor's. A shard that several ranks hold counts once."""
    # An empty shard may begin where another does.
    parts = list({shard.corner: shard for shard in sorted(shards, key=lambda shard: shard.norm > 0)}.values())
    return replace(_added(parts), checksum=sum(part.checksum or 0 for part in parts) % CHECKSUMS)


def pooled(batches: Sequence[Sketch]) -> Sketch:
    """Of the rows of several tensors, in no order. Only `pooled_distance` can compare it."""
    size, columns = sum(batch.size for batch in batches), {batch.columns for batch in batches}
    width = columns.pop() if len(columns) == 1 else 1
    return replace(_added(batches), shape=(size // max(width, 1), width))


def norm_of(sketch: Sketch | None) -> float:
    return sketch.norm if sketch else 0.0


def distance(ours: Sketch | None, theirs: Sketch | None) -> float:
    """An estimate of the norm of the tensors' difference, exact if one element differs. None counts as zeros."""
    if ours is None or theirs is None:
        return norm_of(ours or theirs)
    return math.dist(ours.grid, theirs.grid) / SIDE


def pooled_distance(ours: Sketch, theirs: Sketch) -> float:
    """Relative, and only by the numbers that do not depend on the order of the rows."""
    a, b = ours.numbers, theirs.numbers
    gaps = [abs(a[at] - b[at]) / (max(a[at], b[at]) or 1.0) for at in range(2 if a[1] and b[1] else 1)]
    end = _GRID if ours.columns == theirs.columns > 1 else _SUMS
    largest = max(ours.norm, theirs.norm, *map(abs, (*a[_TOTAL:end], *b[_TOTAL:end])))
    return max(*gaps, math.dist(a[_TOTAL:end], b[_TOTAL:end]) / math.sqrt(end - _TOTAL) / (largest or 1.0))


def are_comparable(ours: Sketch | None, theirs: Sketch | None) -> bool:
    """Whether `distance` says all: both have one size, and the same kind of non-finite elements."""
    if ours is None or theirs is None:
        return not any(each and each.nonfinite for each in (ours, theirs))
    return ours.nonfinite == theirs.nonfinite and (ours.size, ours.columns) == (theirs.size, theirs.columns)


def have_equal_bits(ours: Sketch | None, theirs: Sketch | None) -> bool:
    if ours is None or theirs is None:
        return ours is theirs
    is_alike = ours.checksum is not None and (ours.checksum, ours.dtype) == (theirs.checksum, theirs.dtype)
    # The checksum alone misses an even number of changed signs.
    return is_alike and are_comparable(ours, theirs) and distance(ours, theirs) <= 1e-4 * ours.norm
