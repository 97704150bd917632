"""Puts the nodes that the engine's threads make on the same line of numbers as the program's own.

PyTorch counts nodes in each thread, and runs backward for a device in a thread of its own. That thread makes nodes
under `create_graph=True`, in reentrant checkpoints and in hooks. gradsan numbers them as if the caller had made them,
and leaves a gap for them in the caller's numbers. The real numbers stay as they are: they order the accumulation.
"""

from bisect import bisect_right
from dataclasses import dataclass, field

_MOST_GAPS = 4096


@dataclass(slots=True)
class Lane:
    """The real numbers that one of the engine's threads is known to have used in a pass."""

    start: int
    end: int
    shift: int


@dataclass(slots=True)
class Gap:
    """The numbers that the engine's threads take during one pass."""

    start: int
    end: int
    # By thread.
    lanes: dict[int, Lane] = field(default_factory=dict)

    def take(self, count: int) -> range:
        self.end += count
        return range(self.end - count, self.end)


class Numbering:
    def __init__(self) -> None:
        # By the calling thread, the real number at which its outermost pass began.
        self.callers: dict[int, int] = {}
        # Whether any number differs from the real one.
        self.is_shifted = False
        self._gaps: dict[int, Gap] = {}
        # From each of these real numbers on, the shift at the next index applies.
        self._table: tuple[list[int], list[int]] = [], [0]
        # By engine thread, its real number when it was last seen.
        self._last_seen: dict[int, int] = {}

    def of_program(self, real: int) -> int:
        """The number of a node that one of the program's own threads made."""
        starts, shifts = self._table
        return real + shifts[bisect_right(starts, real)]

    def of_engine(self, thread: int, real: int, *, is_first: bool = False) -> int:
        """The next number in one of the engine's threads. `is_first` says that it has made no node in this pass."""
        gap = self.gap_of(next(iter(self.callers.copy()), 0))
        if (lane := gap.lanes.get(thread)) is None:
            start = real if is_first else min(real, self._last_seen.get(thread, real))
            lane = gap.lanes[thread] = Lane(start, real, gap.end - start)
        lane.end = self._last_seen[thread] = real
        gap.end = max(gap.end, real + lane.shift)
        return real + lane.shift

    def gap_of(self, caller: int) -> Gap:
        if (gap := self._gaps.get(caller)) is None:
            start = self.of_program(self.callers.get(caller, 0))
            gap = self._gaps[caller] = Gap(start, start)
        return gap

    def lane_of(self, thread: int) -> Lane | None:
        return next((gap.lanes[thread] for gap in self._gaps.copy().values() if thread in gap.lanes), None)

    def end_pass(self, caller: int, real: int | None) -> None:
        """With the caller's `real` number, its next nodes come after the gap. Without, the gap is forgotten."""
        del self.callers[caller]
        gap, (starts, shifts) = self._gaps.pop(caller, None), self._table
        if gap is None or real is None or gap.end <= self.of_program(real) or real < max(starts[-1:], default=0):
            return
        starts, shifts = [*starts, real], [*shifts, gap.end - real]
        if len(starts) > _MOST_GAPS:
            # The nodes that live long are mostly from the start of the run.
            del starts[_MOST_GAPS // 4 : _MOST_GAPS // 2], shifts[_MOST_GAPS // 4 + 1 : _MOST_GAPS // 2 + 1]
        self._table, self.is_shifted = (starts, shifts), True
