"""Compares two ranks' traces: which weights have come apart and stayed so, and since when."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from gradsan.findings.ranges import unpack
from gradsan.findings.traces import ABSENT, ZEROS, Act, Sample, Trace, Weight, cell

# Fewer steps than these are not yet "staying different".
_LASTING_STEPS = 3
# Norms that are closer than this may differ by rounding alone.
_ROUNDING = 1e-6
# A gap that shrinks to this share of itself from one pass to the next has been closed on purpose.
_CLOSED = 1e-3


@dataclass(frozen=True)
class Side:
    """One weight on one rank."""

    trace: Trace
    position: int

    @property
    def weight(self) -> Weight:
        return (self.trace.weights or [])[self.position]

    def acts(self, after: Sample | None, until: Sample) -> list[Act]:
        """What was done to it between two samples, in order."""
        table, first = self.trace.acts or [], after.passes if after else -1
        samples = (sample for sample in self.trace.samples if first < sample.passes <= until.passes)
        acts = (table[at] for sample in samples for at in sample.acts if 0 <= at < len(table))
        return [act for act in acts if self.position in unpack(act.weights)]


# A sample of one rank, and those of the other that may be of the same moment.
Moment = tuple[Sample, list[Sample]]


@dataclass(frozen=True)
class Drift:
    """A weight that differs between two ranks. Each pair holds one entry for each rank."""

    sides: tuple[Side, Side]
    # The last moment at which they agreed, if any, and those since.
    agreed: tuple[Sample, Sample] | None
    apart: list[tuple[Sample, Sample]]

    @property
    def parted(self) -> tuple[Sample, Sample]:
        return self.apart[0]

    @property
    def latest(self) -> tuple[Sample, Sample]:
        return self.apart[-1]

    @property
    def step(self) -> int:
        """The earliest step that can have parted them."""
        return max(sample.step for sample in self.agreed) if self.agreed else 0

    @property
    def is_dated(self) -> bool:
        """Whether all that happened between agreeing and parting was seen."""
        starts = [sample.passes for sample in self.agreed] if self.agreed else [-1, -1]
        spans = zip(self.sides, starts, self.parted, strict=True)
        return all(
            x.is_close for side, start, end in spans for x in side.trace.samples if start < x.passes <= end.passes
        )

    def same(self, row: str) -> bool | None:
        """Whether the `computed` or the `applied` gradients were equal as they parted. None if that is unknown."""
        ours, theirs = (cell(getattr(s, row), side.position) for s, side in zip(self.parted, self.sides, strict=True))
        return None if ABSENT in (ours, theirs) or ours == theirs == ZEROS else ours == theirs

    def _gaps(self) -> list[float]:
        """How far apart the norms have been, relative to their size, at each moment for which they are kept."""
        gaps = []
        for pair in self.apart:
            texts = [sample.norms[8 * side.position :][:8] for sample, side in zip(pair, self.sides, strict=True)]
            with suppress(ValueError, struct.error):
                ours, theirs = struct.unpack(">ff", bytes.fromhex("".join(texts)))
                gaps.append(abs(ours - theirs) / (max(ours, theirs) or 1))
        return gaps

    @property
    def may_be_rounding(self) -> bool:
        return all(gap <= _ROUNDING for gap in self._gaps()[-1:])

    @property
    def has_returned(self) -> bool:
        """Whether a gap has closed again but for rounding, as when each rank perturbs its weights and steps back."""
        gaps = self._gaps()
        return any(later < _CLOSED * earlier and earlier > 10 * _ROUNDING for earlier, later in pairwise(gaps))


@lru_cache(maxsize=4096)
def _includes(group: str, peers: str) -> bool:
    return unpack(peers) <= unpack(group)


def moments(ours: Trace, theirs: Trace, peers: str) -> list[Moment]:
    """Pairs the samples up.

    A rank may skip a step, run more micro-batches or run out of data, so neither steps nor passes are a common clock.
    The peers' collectives are. Among the samples between two of those, the step or the pass has to be the same.
    """

    def clocks(sample: Sample) -> tuple[tuple[int, str, int], ...]:
        count = sum(count for group, count in sample.collectives.items() if _includes(group, peers))
        return (count, "pass", sample.passes), (count, "step", sample.step)

    by_clock: dict[tuple[int, str, int], list[Sample]] = {}
    for sample in theirs.samples:
        for clock in clocks(sample):
            by_clock.setdefault(clock, []).append(sample)
    paired = ((sample, [x for clock in clocks(sample) for x in by_clock.get(clock, ())]) for sample in ours.samples)
    return [moment for moment in paired if moment[1]]


def _agreement(sides: tuple[Side, Side], paired: list[Moment]) -> Iterator[tuple[bool, tuple[Sample, Sample]]]:
    for sample, partners in paired:
        ours = cell(sample.weights, sides[0].position)
        theirs = {cell(partner.weights, sides[1].position): partner for partner in reversed(partners)}
        if ours != ABSENT and ABSENT not in theirs:
            yield ours in theirs, (sample, theirs.get(ours, partners[0]))


def differs_now(sides: tuple[Side, Side], paired: list[Moment]) -> bool:
    return any(not is_equal for is_equal, _ in _agreement(sides, paired[-1:]))


def drift_of(sides: tuple[Side, Side], paired: list[Moment]) -> Drift | None:
    """None unless they have differed for some steps, and have never come together again."""
    agreed, apart = None, []
    for is_equal, pair in _agreement(sides, paired):
        if not is_equal:
            apart.append(pair)
        elif apart:
            return None
        else:
            agreed = pair
    steps = {max(sample.step for sample in pair) for pair in apart}
    return Drift(sides, agreed, apart) if len(steps) >= _LASTING_STEPS else None
