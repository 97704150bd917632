"""A tensor of one side beside its counterpart, and one step's worth of those."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from gradsan.compare.moments import Moment
from gradsan.compare.sketches import EPSILONS, Sketch, are_comparable, distance, norm_of
from gradsan.compare.trace import Call

# In the order of cause.
What = Literal["weights", "batch", "output", "loss", "gradient", "update"]


@dataclass(eq=False)
class Pair:
    what: What
    names: tuple[str, str]
    # None stands for a gradient that is missing, or for no update.
    sketches: tuple[Sketch | None, Sketch | None]
    moments: tuple[Moment, Moment]
    # The norm of the difference, over the larger of the two norms.
    gap: float
    has_equal_bits: bool
    # Whether a difference here is one of the training. Any other only explains a later one.
    decides: bool = False
    # Of a batch or an output: the calls, and which of their tensors this is. Of a loss: which pass.
    calls: tuple[Call, Call] | None = None
    key: str = ""
    # It is what a module was given, and no part of the batch.
    is_input: bool = False
    # It stands for several calls or ranks, whose rows are in no order.
    is_pooled: bool = False
    # Of an update: the norm of the weights, times the rounding of their dtype.
    resolution: float = 0.0
    # Of a gradient: it is as it was before clipping by norm.
    is_unclipped: bool = False
    tolerance: float = 0.0

    @property
    def differs(self) -> bool:
        return self.gap > self.tolerance or self.gap == math.inf

    @property
    def scale(self) -> float:
        return max(map(norm_of, self.sketches))

    @property
    def epsilon(self) -> float:
        return max((sketch.epsilon for sketch in self.sketches if sketch), default=0.0)


def gap_between(ours: Sketch | None, theirs: Sketch | None) -> float:
    if not are_comparable(ours, theirs):
        return math.inf
    scale = max(norm_of(ours), norm_of(theirs)) or 1.0
    # The estimate may fall short of what the norms prove. Their own rounding is far below this.
    proven = abs(norm_of(ours) - norm_of(theirs)) / scale
    return min(max(distance(ours, theirs) / scale, proven * (proven > 1e-3)), 2.0)


def middle(gaps: Iterable[float]) -> float:
    ordered = sorted(gaps)
    return ordered[len(ordered) // 2] if ordered else 0.0


@dataclass(eq=False)
class Stage:
    """A step of each side."""

    numbers: tuple[int, int]
    sides: tuple[list[Moment], list[Moment]]
    # In the order of cause.
    pairs: list[Pair] = field(default_factory=list)
    # How far apart the weights are as it begins: all together, and each by its name on the first side.
    drift: float = 0.0
    drifts: dict[str, float] = field(default_factory=dict)
    # For each call, by id, the call that it is inside of.
    outer: dict[int, Call] = field(default_factory=dict)

    @property
    def number(self) -> int:
        """A resumed run goes by the steps of the one that it continues."""
        return max(self.numbers)

    @cached_property
    def epsilon(self) -> float:
        """Of the coarsest dtype that either side computes in."""
        named = [EPSILONS.get(name, 0.0) for side in self.sides for each in side for name in each.step.dtypes]
        seen = [pair.epsilon for pair in self.pairs if pair.what != "batch" and not pair.is_input]
        return max([*named, *seen], default=0.0) or EPSILONS["float32"]

    def passes(self, side: int) -> int:
        return max(len(moment.step.losses) for moment in self.sides[side])

    @property
    def is_split_alike(self) -> bool:
        """Whether both sides spread the step over as many ranks and passes."""
        return (len(self.sides[0]), self.passes(0)) == (len(self.sides[1]), self.passes(1))

    def only(self, what: What) -> list[Pair]:
        return [pair for pair in self.pairs if pair.what == what and not pair.is_input]
