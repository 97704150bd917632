"""Finds the call outside the graph that made the NaN which an operation in the graph was handed."""

import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from gradsan.history.evidence import Birth
from gradsan.history.log import History
from gradsan.history.tracing import ancestors, breadth_first
from gradsan.history.values import Value
from gradsan.probe import private
from gradsan.probe.read.host import fetch
from gradsan.probe.read.summaries import total_of
from gradsan.torchfacts.operators import COMPARISONS, MAKING_NONFINITE, SCALING, name_set

_MOST_TOTALS, _MOST_CALLS = 512, 2000
# These may take a NaN and give none.
_CLEANING = COMPARISONS | name_set("nan_to_num nan_to_num_ nansum nanmean where masked_fill masked_fill_ __setitem__")


@dataclass(eq=False)
class Births:
    history: History
    # Such tensors are gone by the time of backward. Their sums stay on the device, unread, until there is a fault.
    _totals: deque[tuple[Value, Any]] = field(default_factory=lambda: deque(maxlen=_MOST_TOTALS))

    def keep_total(self, value: Value) -> None:
        if (total := total_of(value())) is not None:
            self._totals.append((value, total))

    def behind(self, inputs: tuple[Value, ...], *, is_counterpart: bool) -> Birth | None:
        """Where the NaN in the inputs of a call came from. A counterpart is the same call in an earlier step."""
        everything = breadth_first(inputs, lambda value: () if value.leaf else value.inputs, _MOST_CALLS)
        totals = self._read(set(everything), with_kept=not is_counterpart)
        sources = _sources(inputs, totals)
        first = min((each for each in sources if math.isnan(totals.get(each, 0))), key=_clock, default=None)
        if first is not None:
            if _is_risky(first):
                return Birth(first, "NaN")
            before = set(ancestors(first.inputs))
            sources = [each for each in sources if each in before]
        risky = list(filter(_is_risky, sources))
        # As in 0 * log(0).
        if infinite := [each for each in risky if math.isinf(totals.get(each, 0))]:
            return Birth(min(infinite, key=_clock), "Inf")
        unknown = [each for each in risky if each not in totals and not _is_scaling(each)]
        if unknown:
            return Birth(min(unknown, key=lambda each: MAKING_NONFINITE.index(each.op.name)), "NaN", is_inferred=True)
        return Birth(first, "NaN", is_data=True) if first is not None else None

    def _read(self, values: Collection[Value], *, with_kept: bool) -> dict[Value, float]:
        alive = {value: total_of(value()) for value in values if not value.tracked and self.history.is_current(value)}
        totals = {value: total for value, total in alive.items() if total is not None}
        totals |= {value: total for value, total in self._totals.copy() if with_kept and value in values}
        return dict(zip(totals, fetch(list(totals.values())), strict=True)) if private.may_read_values() else {}


def _sources(inputs: tuple[Value, ...], totals: dict[Value, float]) -> list[Value]:
    """What a NaN in these inputs may have passed through, given the totals that are known."""

    def inputs_of(value: Value) -> tuple[Value, ...]:
        is_sound = math.isfinite(totals[value]) if value in totals else value.op.name in _CLEANING
        return () if is_sound or value.leaf else value.inputs

    return breadth_first(inputs, inputs_of, _MOST_CALLS)


def _clock(value: Value) -> int:
    return value.clock


def _is_risky(value: Value) -> bool:
    return not value.tracked and value.op.name in MAKING_NONFINITE


def _is_scaling(value: Value) -> bool:
    """A mean, or a division by a plain number, is too common to be suspected without evidence."""
    return value.op.name == "mean" or (value.op.name in SCALING and len(value.inputs) == 1)
