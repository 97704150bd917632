"""Follows a GradScaler's factor from the loss into the gradients, and out of them again."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch

from gradsan.history.events import Clip, Update, Write
from gradsan.history.failures import Failure
from gradsan.history.log import History, Recent
from gradsan.history.tracing import ancestors, breadth_first, passes_in, unaliased
from gradsan.history.update_evidence import (
    ScaledApplied,
    ScaledClipped,
    ScaledPenalty,
    ScalerCall,
    ScalerFailed,
    ScaleUpdated,
    Scaling,
    WronglyScaled,
)
from gradsan.history.values import FROM_GRADIENT, GRADIENT_OF, Backward, Leaf, Mark, Optimizer, Stack, Value
from gradsan.probe import private
from gradsan.probe.graph.walk import Pass
from gradsan.probe.listener import Outlet
from gradsan.probe.read.readings import Readings
from gradsan.probe.read.summaries import measure
from gradsan.probe.record.taps import Taps
from gradsan.probe.sensor import Sensor
from gradsan.probe.state.tensors import Tensors, gradient_of, groups_of
from gradsan.probe.state.threads import Threads
from gradsan.probe.state.tier import Tier
from gradsan.torchfacts.operators import AUTOGRAD_GRAD, CLAMPING_IN_PLACE, LINEAR, SCALING, UNSEEN

_SCALED = Mark[ScalerCall]()
_CALLS_KEPT, _PASSES_KEPT, _MOST_TERMS = 64, 64, 256
# Below this, a scaled gradient cannot be told from one that was averaged.
_SMALLEST_FACTOR = 16
# A light step in which the scaler skips this many times is worth a close look.
_SKIPS = 4


@dataclass(frozen=True)
class _Witnesses:
    """The sizes of a few of one optimizer's gradients, while they carried the factor."""

    scaling: Scaling
    norms: dict[Leaf, float]


# The optimizers that hold a leaf.
_Key = tuple[Optimizer, ...]


@dataclass(frozen=True)
class _Look:
    """The sizes of some gradients at one moment, on their device."""

    # Whose witnesses are among them.
    keys: list[_Key]
    leaves: list[Leaf]
    scalars: list[Any]

    @classmethod
    def at(cls, keys: list[_Key], leaves: list[Leaf]) -> "_Look":
        return cls(keys, leaves, measure(map(gradient_of, leaves), "norm"))

    def norms(self, numbers: Sequence[Any]) -> dict[Leaf, float]:
        return {leaf: norm for leaf, norm in zip(self.leaves, numbers, strict=True) if norm and norm < math.inf}


@dataclass(eq=False)
class Scalers(Sensor):
    subject = "loss scalers"
    watches = CLAMPING_IN_PLACE
    history: History
    outlet: Outlet
    readings: Readings
    taps: Taps
    tensors: Tensors
    threads: Threads
    tier: Tier
    _calls: Recent[ScalerCall] = field(default_factory=lambda: Recent(_CALLS_KEPT))
    _factor: float = 1.0
    # The program has asked for it, and so may apply or remove it by hand.
    _is_factor_known: bool = False
    # What the call under way was given.
    _optimizer: Callable[[], Any] = lambda: None
    _skips: int = 0
    # The leaves whose gradients may carry the factor. The answers about them come later, and keep `_witnesses`.
    _watched: dict[_Key, list[Leaf]] = field(default_factory=dict)
    _witnesses: dict[_Key, _Witnesses] = field(default_factory=dict)
    # The recent passes with a term that was not scaled exactly once.
    _odd: dict[Backward, tuple[int, Value]] = field(default_factory=dict)
    # The last scaled `autograd.grad`.
    _inner: Scaling | None = None
    # A clip under way, and the sizes before it.
    _clip: tuple[Clip, _Look] | None = None
    _clamped: tuple[Leaf, _Look] | None = None

    def install(self) -> None:
        methods = ("scale", "unscale_", "step", "update", "get_scale")
        self.taps.add([(torch.amp.GradScaler, name) for name in methods], self._observe, explains_errors=True)

    def _observe(self, method: str, stack: Stack, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        scaler, given = args[0], args[1] if len(args) > 1 else kwargs.get("optimizer", kwargs.get("outputs"))
        if not scaler.is_enabled():
            return None
        if method == "get_scale" or (method == "scale" and not getattr(given, "requires_grad", True)):
            self._is_factor_known = True
            return None
        record = self.history.optimizers.get(id(given))
        record = record if record is not None and record.live() is given else None
        call = ScalerCall(method, stack, record, self.history.tick(), self.history.step)
        self._calls.append(call)
        if method in {"step", "unscale_"}:
            self._optimizer = record.live if record else lambda: None
            self._check_divisor(call, given)
        if method == "scale" and self.tier.is_close:
            return lambda result: self._scaled(call, scaler, result)
        return (lambda _: self._updated(call, scaler)) if method == "update" else None

    def _note_factor(self, update: ScalerCall | None, factors: list[Any]) -> None:
        before, self._factor = self._factor, math.nan if factors[0] is None else factors[0]
        if update is not None and factors[0] is not None:
            self.outlet.emit(ScaleUpdated(update, self._factor, self._factor < before or self._factor == 0))

    def _scaled(self, call: ScalerCall, scaler: Any, result: Any) -> None:
        self.readings.ask(measure([private.scale_of(scaler)], "largest"), self._note_factor, None)
        for tensor in result if isinstance(result, list | tuple) else [result]:
            if (value := self.tensors.known(tensor)) is not None:
                _SCALED.put(value, call)

    def _updated(self, call: ScalerCall, scaler: Any) -> None:
        if self.tier.is_close:
            self.readings.ask(measure([private.scale_of(scaler)], "largest"), self._note_factor, call)
            return
        step = next((each for each in reversed(self._calls) if each.method == "step"), call)
        has_skipped = step.optimizer is not None and step.optimizer.stepped_clock < step.clock
        self._skips = self._skips + 1 if has_skipped else 0
        if self._skips == _SKIPS:
            self.outlet.look_closer()

    def close_pass_starting(self, run: Pass) -> None:
        backward = run.backward
        if not self._calls or backward.outer is not None:
            return
        terms = self._terms(backward.roots) if self.tier.has_seen_whole_step else {}
        calls = (_SCALED.on(value) for value in _linearly_behind(backward.roots))
        call = next(filter(None, calls), None) if terms.keys() == {1} else None
        scaling = Scaling(call, self._factor, backward) if call and self._factor >= _SMALLEST_FACTOR else None
        if not backward.accumulates:
            self._inner = scaling
            return
        if self._inner is not None and not self._is_factor_known and _takes_raw_gradients(backward, self._inner):
            self.outlet.emit(ScaledPenalty(self._inner, backward))
        self._inner = None
        for power in terms.keys() - {1}:
            self._odd = dict([*self._odd.items(), (backward, (power, terms[power]))][-_PASSES_KEPT:])
        run.endings.append(lambda: self._take_witnesses(backward, scaling))

    def _terms(self, roots: Sequence[Value]) -> dict[int, Value]:
        """A term of the loss for each number of times that some were scaled. Empty if that is uncertain."""
        pending, met = [(root, 0, root) for root in roots], set()
        terms: dict[int, Value] = {}
        for value, power, top in pending:
            sources = [source for source in value.inputs if source.tracked]
            if len(pending) > _MOST_TERMS or (value.op is UNSEEN and not power):
                return {}
            if _SCALED.on(value):
                met.add(value)
                pending += [(source, power + 1, top if power else value) for source in sources]
            elif value.op.name in LINEAR and any(map(_SCALED.on, _linearly_behind(sources))):
                pending += [(source, power, top if power else source) for source in sources]
            else:
                terms.setdefault(power, top)
        if 0 in terms:
            # It may have got the factor in another way: by hand, further in, or through a gradient.
            by_hand = self._is_factor_known and any(each.op.name in SCALING for each in _linearly_behind([terms[0]]))
            behind = (each for each in ancestors([terms[0]]) if each not in met)
            if by_hand or any(_SCALED.on(x) or FROM_GRADIENT.on(x) or x.op is AUTOGRAD_GRAD for x in behind):
                return {}
            if any(tensor is None or tensor.numel() != 1 for tensor in (root() for root in roots)):
                return {}
        return terms

    def _take_witnesses(self, backward: Backward, scaling: Scaling | None) -> None:
        groups: dict[_Key, list[Leaf]] = {}
        for leaf in backward.reached:
            if leaf.optimizers or leaf.is_parameter:
                groups.setdefault(tuple(leaf.optimizers), []).append(leaf)
        self._watched = {key: each for key, each in self._watched.items() if key not in groups}
        for key, leaves in groups.items() if scaling else ():
            look = _Look.at([key], list(dict.fromkeys([leaves[0], leaves[-1]])))
            self._watched[key] = look.leaves
            self.readings.ask(look.scalars, self._note_witnesses, look, scaling)

    def _note_witnesses(self, look: _Look, scaling: Scaling, numbers: list[Any]) -> None:
        self._witnesses[look.keys[0]] = _Witnesses(scaling, look.norms(numbers))

    def _look(self, leaves: Sequence[Leaf], *others: Leaf) -> _Look | None:
        """At the witnesses for these leaves, and at the others. None if there is no witness."""
        keys = [key for key in dict.fromkeys(tuple(leaf.optimizers) for leaf in leaves) if key in self._watched]
        witnesses = [leaf for key in keys for leaf in self._watched[key]]
        return _Look.at(keys, list(dict.fromkeys([*witnesses, *others]))) if keys else None

    def _still_scaled(self, keys: list[_Key], now: dict[Leaf, float]) -> Scaling | None:
        """Whether the gradients are about as large as they were with the factor, whatever was called."""
        for key in keys:
            if (witnesses := self._witnesses.get(key)) is None or not witnesses.norms:
                continue
            least = max(1 / 16, 4 / witnesses.scaling.factor)
            if all(least <= now.get(leaf, 0) / norm <= 1.01 for leaf, norm in witnesses.norms.items()):
                return witnesses.scaling
            del self._witnesses[key]
        return None

    def _check_divisor(self, call: ScalerCall, optimizer: Any) -> None:
        for backward in passes_in(self._leaves_of(optimizer)).keys() & self._odd.keys() if self._odd else ():
            if self._factor >= _SMALLEST_FACTOR:
                self.outlet.emit(WronglyScaled(*self._odd.pop(backward), backward, call, self._factor))

    def _leaves_of(self, optimizer: Any) -> list[Leaf]:
        parameters = (parameter for group in groups_of(optimizer) for parameter in group["params"])
        return list(filter(None, map(self.tensors.known_leaf, parameters)))

    def applying(self, optimizer: Any, update: Update) -> None:
        record = update.optimizer
        # Others may unscale inside their step.
        if self._watched and record.is_builtin and getattr(optimizer, "grad_scale", None) is None:
            self._check_applied(record.leaves, record, update.stack)

    def written(self, write: Write, sources: tuple[Value, ...]) -> None:
        if self._watched and not self._is_factor_known and write.leaf and any(map(FROM_GRADIENT.on, sources)):
            steps = [update for update, _ in self.threads.current.steps.values()]
            if not (steps and private.unscales_itself(steps[-1].optimizer.live())):
                self._check_applied(
                    [write.leaf], *((steps[-1].optimizer, steps[-1].stack) if steps else (None, write.stack))
                )

    def _check_applied(self, leaves: Sequence[Leaf], optimizer: Optimizer | None, stack: Stack) -> None:
        if (look := self._look(leaves)) is None:
            return
        self._watched = {key: each for key, each in self._watched.items() if key not in look.keys}
        since_update = takewhile(lambda call: call.method != "update", reversed(self._calls))
        unscaling = (each for each in since_update if each.method == "unscale_" and each.optimizer is optimizer)
        self.readings.ask(look.scalars, self._judge_applied, look, optimizer, stack, next(unscaling, None))

    def _judge_applied(
        self, look: _Look, optimizer: Optimizer | None, stack: Stack, unscaling: ScalerCall | None, numbers: list[Any]
    ) -> None:
        if scaling := self._still_scaled(look.keys, look.norms(numbers)):
            self.outlet.emit(ScaledApplied(scaling, optimizer, stack, unscaling))

    def clipping(self, clip: Clip) -> None:
        look = self._look(clip.leaves, *clip.leaves[:1], *clip.leaves[-1:]) if self._watched else None
        self._clip = (clip, look) if look else None

    def grads_clipped(self, leaves: Sequence[Leaf]) -> None:
        if self._clip is not None:
            (clip, before), self._clip = self._clip, None
            self._compare(clip, before)

    def writing(self, tensor: Any, write: Write) -> None:
        leaf = GRADIENT_OF.on(write.aliases[0]) if self._watched and write.op in CLAMPING_IN_PLACE else None
        look = self._look([leaf], leaf) if leaf else None
        self._clamped = (leaf, look) if leaf and look else None

    def called(self, name: str, value: Value, args: Any, kwargs: Any) -> None:
        if self._clamped is not None:
            (leaf, before), self._clamped = self._clamped, None
            bounds = [abs(each) for each in (*args, *kwargs.values()) if isinstance(each, int | float)]
            clip = Clip(name, value.stack, (leaf,), max(bounds, default=math.nan), value.clock, value.step)
            self._compare(clip, before)

    def _compare(self, clip: Clip, before: _Look) -> None:
        scalars = [*before.scalars, *_Look.at(before.keys, before.leaves).scalars]
        self.readings.ask(scalars, self._judge_clip, clip, before, self._is_factor_known)

    def _judge_clip(self, clip: Clip, look: _Look, is_factor_known: bool, numbers: list[Any]) -> None:
        """Say how much the clip has shrunk scaled gradients. What is left of them still carries the factor."""
        before, after = look.norms(numbers[: len(look.leaves)]), look.norms(numbers[len(look.leaves) :])
        if (scaling := self._still_scaled(look.keys, before)) is None:
            return
        ends = {clip.leaves[0], clip.leaves[-1]} & before.keys() & after.keys()
        for key in self._witnesses.keys() & look.keys:
            left = self._witnesses[key].norms.keys() & after.keys()
            self._witnesses[key] = _Witnesses(scaling, {leaf: after[leaf] for leaf in left})
        shrinkage = max((before[leaf] / after[leaf] for leaf in ends), default=1.0)
        self.outlet.emit(ScaledClipped(scaling, clip, shrinkage, is_factor_known))

    def window_ended(self) -> None:
        self._watched, self._odd, self._inner = {}, {}, None
        if self._calls:
            # In its turn, after the answers that need the factor.
            self.readings.ask([None], self._note_factor, None)

    def failing(self, error: BaseException, failure: Failure) -> None:
        if self._calls:
            leaves = self._leaves_of(self._optimizer())
            halves = [leaf for leaf in leaves if getattr(gradient_of(leaf), "dtype", None) is torch.float16]
            failure.evidence.append(ScalerFailed(list(self._calls), leaves, halves))


def _linearly_behind(values: Sequence[Value]) -> list[Value]:
    def sources(value: Value) -> list[Value]:
        return [source for source in value.inputs if source.tracked] if value.op.name in LINEAR else []

    return breadth_first(values, sources, _MOST_TERMS)


def _takes_raw_gradients(backward: Backward, inner: Scaling) -> bool:
    """Whether the loss is computed from the inner pass's results, and none of them is first multiplied or divided."""
    uses = [
        call
        for call in ancestors(backward.roots, across_cuts=False)
        for source in map(unaliased, () if call.op.aliases else call.inputs)
        if source.op is AUTOGRAD_GRAD and source.tracked and source.clock > inner.backward.clock
    ]
    return bool(uses) and not any(call.op.name in SCALING for call in uses)
