"""Measures how much of its updates a moving average of the weights loses in half precision."""

from dataclasses import dataclass, field
from typing import Any

from gradsan.common.units import dtype_words
from gradsan.history.events import Write
from gradsan.history.log import History
from gradsan.history.tracing import breadth_first
from gradsan.history.update_evidence import AverageUpdated
from gradsan.history.values import Leaf, Stack, Value
from gradsan.probe import private
from gradsan.probe.listener import Outlet
from gradsan.probe.read.movements import is_measurable, lost_part, wide_gaps
from gradsan.probe.read.readings import Readings
from gradsan.probe.read.samples import some_values
from gradsan.probe.sensor import Sensor
from gradsan.probe.state.tensors import values_of
from gradsan.probe.state.threads import Threads
from gradsan.torchfacts.operators import ADDING, CONVERSIONS, SCALING, STEPPING, SUBTRACTING, Role

_BLENDING = STEPPING | SCALING | {"lerp_", "copy_"}
_ARITHMETIC = ADDING | SUBTRACTING | SCALING | CONVERSIONS | {"lerp"}
_AT_ONCE, _MOST_CALLS = 6, 16


def _terms(value: Value) -> tuple[Value, ...]:
    is_arithmetic = value.op.role is not Role.WRITE and (value.op.aliases or value.op.name in _ARITHMETIC)
    return value.inputs if is_arithmetic and not value.leaf else ()


def _blended_leaf(write: Write, sources: tuple[Value, ...]) -> Leaf | None:
    """The trained leaf, if the write takes nothing else but its own target: no master, carried remainder or noise."""
    ends = [value for value in breadth_first(sources, _terms, _MOST_CALLS) if not _terms(value)]
    others = {value.leaf for value in ends if value() is None or private.storage_of(value()) != write.storage}
    leaf = others.pop() if len(others) == 1 else None
    return leaf if leaf and leaf.applied else None


@dataclass(eq=False)
class Averages(Sensor):
    history: History
    outlet: Outlet
    readings: Readings
    threads: Threads
    # By storage: samples from before the first write of this step.
    _before: dict[int, Any] = field(default_factory=dict)
    # For each line: the size of the updates that were lost, and of all.
    _totals: dict[Stack, tuple[float, float]] = field(default_factory=dict)

    def writing(self, tensor: Any, write: Write) -> None:
        if tensor.element_size() != 2 or len(self._before) == _AT_ONCE or write.storage in self._before:
            return
        is_trained = write.leaf.grad_clock if write.leaf else write.aliases[0].tracked
        if is_trained or self.threads.is_stepping or write.op.removeprefix(private.FOREACH) not in _BLENDING:
            return
        if self.history.has_trained and is_measurable(tensor) and private.may_read_values():
            with private.unobserved():
                self._before[write.storage] = some_values(tensor)

    def written(self, write: Write, sources: tuple[Value, ...]) -> None:
        if not sources or (old := self._before.get(write.storage)) is None:
            return
        leaf = _blended_leaf(write, sources)
        if leaf is None or (average := write.aliases[0]()) is None or (weights := values_of(leaf)) is None:
            return
        if not is_measurable(weights) or weights.shape != average.shape or not private.may_read_values():
            return
        self._before[write.storage] = None
        with private.unobserved():
            sizes = lost_part(old, some_values(average), wide_gaps(old, some_values(weights)))
        self.readings.ask(sizes, self._add_up, write.stack, leaf, dtype_words(old.dtype))

    def _add_up(self, stack: Stack, leaf: Leaf, dtype: str, sizes: list[float]) -> None:
        lost, whole = sizes
        if 0 < whole < float("inf"):
            earlier = self._totals.get(stack, (0.0, 0.0))
            lost, whole = self._totals[stack] = earlier[0] + lost, earlier[1] + whole
            self.outlet.emit(AverageUpdated(stack, leaf, dtype, lost / whole))

    def step_ended(self) -> None:
        self._before = {}
