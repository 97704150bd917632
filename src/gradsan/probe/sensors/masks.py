"""Follows the elements of a weight whose gradient the program sets to zero, to see whether they stay where they are."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gradsan.history.events import Update, Write
from gradsan.history.log import History
from gradsan.history.update_evidence import MaskedMoved
from gradsan.history.values import GRADIENT_OF, Leaf, Stack, Value
from gradsan.probe import private
from gradsan.probe.graph.walk import Pass, children_of
from gradsan.probe.guard import Guard
from gradsan.probe.listener import Outlet
from gradsan.probe.read.movements import Mask, is_measurable
from gradsan.probe.read.readings import Readings
from gradsan.probe.sensor import Sensor
from gradsan.probe.state.tensors import Tensors, gradient_of, values_of
from gradsan.probe.state.threads import Threads
from gradsan.torchfacts.operators import name_set

_MASKING = name_set("__setitem__ mul_ __imul__ masked_fill_ index_fill_ index_put_ scatter_ zero_ fill_ copy_ set.data")
# These make a masked copy, which the program may assign to `.grad`.
_MASKING_COPIES = name_set("mul masked_fill index_fill where")
_MOST_FOLLOWED = 8
# A leaf is followed for this many steps, or for that many if nothing is masked. Then it rests.
_STEPS, _FRUITLESS, _REST = 12, 3, 200


@dataclass(eq=False)
class _Followed:
    mask: Mask
    masked_at: Stack
    steps: int = 0
    # Its sampled weights: when the masking was first seen, before the last step, and after it.
    first: Any = None
    before: Any = None
    after: Any = None
    update: Update | None = None
    is_over: bool = False


@dataclass(eq=False)
class Masks(Sensor):
    hooks_nodes = True
    watches = _MASKING_COPIES
    guard: Guard
    history: History
    outlet: Outlet
    readings: Readings
    tensors: Tensors
    threads: Threads
    _followed: dict[Leaf, _Followed] = field(default_factory=dict)
    _rests_until: dict[Leaf, int] = field(default_factory=dict)
    # The gradients that are about to be edited. Clearing looks the same, so only an update that follows counts them.
    _edited: dict[Leaf, _Followed] = field(default_factory=dict)

    def _is_wanted(self, leaf: Leaf | None) -> bool:
        if leaf is None or not leaf.optimizers or self._rests_until.get(leaf, 0) > self.history.step:
            return False
        return leaf in self._followed or leaf in self._edited or len(self._followed | self._edited) < _MOST_FOLLOWED

    def _given(self, leaf: Leaf, gradient: Any, stack: Stack) -> None:
        if is_measurable(gradient) and gradient.shape == getattr(leaf.tensor(), "shape", None):
            with private.unobserved():
                followed = self._followed.get(leaf) or self._edited.get(leaf) or _Followed(Mask(gradient), stack)
                followed.mask.given(gradient)
            self._edited[leaf] = followed

    def _editing(self, leaf: Leaf | None, stack: Stack) -> None:
        is_fresh = (
            leaf is not None and leaf.contributions and (leaf.applied is None or leaf.applied.clock < leaf.grad_clock)
        )
        if leaf and is_fresh and self._is_wanted(leaf) and not self.threads.is_stepping and private.may_read_values():
            self._given(leaf, gradient_of(leaf), stack)

    def writing(self, tensor: Any, write: Write) -> None:
        if write.op in _MASKING:
            self._editing(GRADIENT_OF.on(write.aliases[0]), write.stack)

    def called(self, name: str, value: Value, args: Any, kwargs: Any) -> None:
        if not value.tracked and len(set(value.inputs)) > 1:
            self._editing(next(filter(None, map(GRADIENT_OF.on, value.inputs)), None), value.stack)

    def close_pass_starting(self, run: Pass) -> None:
        if not run.backward.accumulates:
            return
        for leaf, followed in list(self._followed.items()):
            if followed.after is not None:
                self._conclude(leaf, followed)
        # What was cleared was not masked.
        self._edited = {leaf: each for leaf, each in self._edited.items() if leaf.contributions}
        hooked = [node for node in run.walk.accumulators if private.has_tensor_hooks(node.variable)]
        wanted = {node: leaf for node in hooked if self._is_wanted(leaf := self.tensors.leaf_of(node.variable))}
        for node in run.walk.nodes if wanted else ():
            if leaves := {at: wanted[child] for at, child in enumerate(children_of(node)) if child in wanted}:
                run.walk.after(node, partial(self._after_node, leaves))

    def _after_node(self, leaves: dict[int, Leaf], outgoing: Any, incoming: Any) -> None:
        """Here the gradients are as they were before the leaves' own hooks."""
        for at, leaf in leaves.items():
            if self._is_wanted(leaf):
                self.guard.run(self._given, leaf, outgoing[at], ())

    def applying(self, optimizer: Any, update: Update) -> None:
        for leaf, followed in (self._followed | self._edited).items():
            if update.optimizer not in leaf.optimizers:
                continue
            self._edited.pop(leaf, None)
            gradient, weights = gradient_of(leaf), values_of(leaf)
            if not (is_measurable(gradient) and is_measurable(weights) and private.may_read_values()):
                self._followed.pop(leaf, None)
                continue
            self._followed[leaf], followed.steps = followed, followed.steps + 1
            with private.unobserved():
                signs = followed.mask.applied(gradient)
                followed.before, followed.update = followed.mask.sample(weights), update
            self.readings.ask(signs, self._judge_mask, leaf, followed, update)

    def _judge_mask(self, leaf: Leaf, followed: _Followed, update: Update, signs: list[bool]) -> None:
        has_masked, varies = signs
        if not has_masked and followed.update is update:
            followed.update = followed.after = None
        if varies or followed.steps > (_STEPS if has_masked else _FRUITLESS):
            followed.is_over, self._rests_until[leaf] = True, update.step + _REST
            self._followed.pop(leaf, None)

    def stepped(self, update: Update) -> None:
        for leaf, followed in self._followed.items():
            if followed.update is update and (weights := values_of(leaf)) is not None:
                with private.unobserved():
                    followed.after = followed.mask.sample(weights)

    def _conclude(self, leaf: Leaf, followed: _Followed) -> None:
        """The next forward has run, so the program has had its chance to put the elements back."""
        after, followed.after, weights = followed.after, None, values_of(leaf)
        if weights is None or followed.update is None:
            return
        followed.first = followed.before if followed.first is None else followed.first
        with private.unobserved():
            now = followed.mask.sample(weights)
            distances = followed.mask.distances((followed.before, after), (after, now), (followed.first, now))
        self.readings.ask(distances, self._judge_move, leaf, followed, followed.update)

    def _judge_move(self, leaf: Leaf, followed: _Followed, update: Update, distances: list[float]) -> None:
        moved, undone, distance = distances
        if moved and not (undone or followed.is_over):
            self.outlet.emit(MaskedMoved(leaf, followed.masked_at, update, distance))

    def window_ended(self) -> None:
        self._followed, self._edited = {}, {}
        self._rests_until = {leaf: step for leaf, step in self._rests_until.items() if step > self.history.step}
