"""Follows every call of the forward pass after a non-finite loss, to find the one that first makes NaN or Inf."""

from dataclasses import dataclass, field
from typing import Any

from gradsan.common.units import dtype_words
from gradsan.history.log import History
from gradsan.history.tracing import depth_first
from gradsan.history.update_evidence import NonFiniteLoss, Source
from gradsan.history.values import Value, node_maker
from gradsan.probe.graph.walk import Pass
from gradsan.probe.listener import Outlet
from gradsan.probe.read.host import fetch
from gradsan.probe.read.scores import INF, NAN, badness
from gradsan.probe.sensor import Sensor
from gradsan.probe.state.tensors import Tensors, tensors_in
from gradsan.probe.state.tier import Tier
from gradsan.torchfacts.operators import UNSEEN, Role, name_set

# An Inf from these is a mask.
_MASKING = name_set("masked_fill masked_fill_ where full full_like fill_ tensor triu triu_ tril __setitem__")
_MOST_CALLS = 20_000
# Of the non-finite losses in a row, the forward passes after these are followed.
_FOLLOWED = (1, 2)


@dataclass(eq=False)
class NonFiniteLosses(Sensor):
    history: History
    outlet: Outlet
    tensors: Tensors
    tier: Tier
    _in_a_row: int = 0
    # As `badness` gives it, for the calls that were followed and for what they were given.
    _badness: dict[Value, Any] = field(default_factory=dict)
    _followed: set[Value] = field(default_factory=set)
    _source: Source | None = None

    def _follow(self, value: Value, args: Any, kwargs: Any) -> None:
        if len(self._badness) > _MOST_CALLS:
            self.tier.follow = None
        self._followed.add(value)
        for each in (value, *filter(None, map(self.tensors.known, tensors_in((*args, *kwargs.values()))))):
            if each not in self._badness:
                self._badness[each] = badness(each())

    def close_pass_starting(self, run: Pass) -> None:
        if run.backward.outer is not None or not run.backward.accumulates or run.loss.is_finite is None:
            return
        if self.history.ruined or run.loss.is_finite:
            self.window_ended()
            return
        self._in_a_row += 1
        self._source = self._trace(run.backward.roots) or self._source
        self._badness, self._followed = {}, set()
        self.tier.follow = self._follow if self._in_a_row in _FOLLOWED else None
        self.outlet.emit(NonFiniteLoss(run.backward, self._source))

    def window_ended(self) -> None:
        if self._in_a_row:
            self._in_a_row, self._badness, self._followed, self.tier.follow = 0, {}, set(), None

    def _trace(self, roots: tuple[Value, ...]) -> Source | None:
        known = {value: scalar for value, scalar in self._badness.items() if scalar is not None}
        levels = dict(zip(known, fetch(list(known.values())), strict=True)) if known else {}

        def origins(starts: tuple[Value, ...], level: int) -> list[Value]:
            """The calls that the starts got this level from, and that were not handed it. Oldest first."""

            def handed(value: Value) -> list[Value]:
                return [source for source in value.inputs if levels.get(source, 0) >= level]

            behind = depth_first([each for each in starts if levels.get(each, 0) >= level], handed)
            return sorted((value for value in behind if not handed(value)), key=lambda value: value.clock)

        nan = next(iter(origins(roots, NAN)), None)
        infinite = origins(nan.inputs if nan else roots, INF)
        overflow = next((each for each in infinite if not self._is_meant(each)), None)
        call = overflow or nan or next(iter(infinite), None)
        if call is None:
            return None
        is_data = call not in self._followed or call.op is UNSEEN or call.op.aliases or not call.inputs
        dtype = dtype_words(call.setup.dtype)
        return Source(
            node_maker(call) if is_data else call,
            "NaN" if call is nan else "Inf",
            dtype,
            is_data,
            nan if overflow else None,
        )

    def _is_meant(self, value: Value) -> bool:
        return value not in self._followed or value.op.name in _MASKING or value.op.role is Role.CREATE
