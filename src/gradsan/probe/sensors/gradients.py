"""Follows each `.grad`: which passes fed it, and what read, cleared or applied it."""

import math
import sys
import weakref
from collections.abc import Iterable
from itertools import islice
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from gradsan.history.events import Applied, Write
from gradsan.history.stacks import Stack, StackEntry
from gradsan.history.tracing import ancestors
from gradsan.history.values import Leaf, Optimizer, Value
from gradsan.probe import private
from gradsan.probe.state.tensors import is_readable, values_of
from gradsan.torchfacts.operators import UNSEEN

if TYPE_CHECKING:
    from gradsan.probe.core import Probe
    from gradsan.probe.hooks.engine import Pass

_CONTRIBUTIONS_KEPT = 8
_CLEARING = frozenset({"zero_", "fill_", "_foreach_zero_", "zeros_", "copy_", "_foreach_copy_"})
_FROM_DATA = frozenset({"tensor", "as_tensor", "asarray", "from_numpy", "frombuffer"})
_SOURCES_SEARCHED = 64
# A list this short in the source is a starting value, not data.
_SHORT_LITERAL = 4


class Gradients:
    def __init__(self, probe: "Probe") -> None:
        self._probe = probe
        self._history, self._tensors = probe.history, probe.tensors
        self._previous_pass = 0

    def catch_up(self) -> None:
        """After light steps, go by what the leaves and optimizers show now."""
        history = self._history
        for leaf in list(history.leaves.values()):
            tensor = leaf.tensor()
            leaf.contributions = []
            if tensor is not None and (value := self._tensors.known(tensor)) is not None and value.leaf is leaf:
                value.tracked = tensor.requires_grad
            if tensor is not None and not leaf.fed_clock and self._seems_fed(leaf, tensor):
                leaf.fed_clock = history.tick()

    def _seems_fed(self, leaf: Leaf, tensor: Any) -> bool:
        if self._probe.threads.is_foreign(leaf):
            return any(each.has_stepped for each in leaf.optimizers)
        states = (getattr(each.live(), "state", {}) for each in leaf.optimizers)
        return (tensor.is_leaf and tensor.grad is not None) or any(state.get(tensor) for state in states)

    def inspect(self, run: "Pass") -> None:
        """Catch up with clearing that was not seen, as in compiled code."""
        is_confirmed = False
        for leaf in run.backward.reached:
            if leaf.contributions:
                tensor = leaf.tensor()
                if tensor is None or tensor.grad is None:
                    leaf.contributions = []
                elif leaf.contributions[-1].applied_by and not is_confirmed:
                    is_confirmed = bool(self.gradient_size(leaf))
                    leaf.contributions = leaf.contributions if is_confirmed else []
        run.endings.append(self._fed)

    def _fed(self, run: "Pass") -> None:
        backward = run.backward
        for value in backward.inputs:
            if value.leaf is not None and not backward.accumulates:
                value.leaf.fed_clock = value.leaf.read_clock = backward.clock
        whole = backward
        while whole.outer is not None:
            whole = whole.outer
        if self._history.hooked_clock > self._previous_pass or run.walk.has_module_hooks():
            whole.is_used = True
        self._previous_pass = whole.clock
        for leaf in backward.reached:
            tensor = leaf.tensor()
            if tensor is None:
                continue
            leaf.fed_clock = backward.clock
            if tensor.grad is None or private.has_gradient_hooks(tensor):
                whole.is_used = True
            if tensor.grad is not None and whole not in leaf.contributions[-1:]:
                leaf.contributions.append(whole)
                if len(leaf.contributions) > _CONTRIBUTIONS_KEPT:
                    del leaf.contributions[_CONTRIBUTIONS_KEPT // 2]
        if whole is not backward:
            whole.reached = list(dict.fromkeys([*whole.reached, *backward.reached]))

    def fetched(self, tensor: Any, grad: Any) -> None:
        """The program evaluated `tensor.grad`."""
        marks = self._tensors.value_of(grad, ()).mark()
        marks.is_gradient, marks.gradient_of = True, self._tensors.known_leaf(tensor)

    def read(self, leaf: Leaf) -> None:
        for backward in leaf.contributions:
            backward.is_used = True
        if leaf.read_clock < leaf.fed_clock and not self._is_clipping():
            leaf.read_clock = self._history.tick()

    def _is_clipping(self) -> bool:
        frame: FrameType | None = sys._getframe()
        while frame is not None and not self._probe.stacks.entry(frame).is_user:
            if frame.f_code.co_filename == torch.nn.utils.clip_grad.__file__:
                return True
            frame = frame.f_back
        return False

    def assigned(self, tensor: Any, grad: Any, frame: FrameType | None) -> None:
        """The program ran `tensor.grad = grad`."""
        leaf = self._tensors.known_leaf(tensor)
        source = self._tensors.known(grad) if grad is not None else None
        if source is not None and source.marks is not None and source.marks.gradient_of is not None:
            self.read(source.marks.gradient_of)
            if source.marks.gradient_of is leaf:
                return
        if leaf is not None:
            if grad is not None:
                leaf.fed_clock = self._history.tick()
            self.cleared([leaf], frame)

    def cleared(self, leaves: list[Leaf], frame: FrameType | None) -> None:
        for leaf in leaves:
            for backward in leaf.contributions:
                if not (backward.is_used or backward.cleared_at):
                    backward.cleared_at = self._probe.stacks.above(frame)
            leaf.contributions = []

    def _clear(self, leaf: Leaf, stack: Stack) -> None:
        for backward in leaf.contributions:
            backward.cleared_at = backward.cleared_at or stack
        leaf.contributions = []

    def written(self, write: Write, sources: tuple[Value, ...]) -> None:
        """Call this before the written tensor gets its new value."""
        target = write.aliases[0]
        owner = target.marks.gradient_of if target.marks else None
        if owner is not None:
            is_spent = bool(owner.contributions and owner.contributions[-1].applied_by)
            # Whoever edits a gradient that has been applied means to carry the rest over.
            if write.op in _CLEARING or is_spent or write.op in {"__setitem__", "set.data"}:
                self._clear(owner, write.stack if write.op in _CLEARING and not sources else ())
            else:
                self.read(owner)
            if sources and write.op in _CLEARING:
                owner.fed_clock = write.clock
        leaf = next((alias.leaf for alias in write.aliases if alias.leaf is not None), None)
        if leaf is None:
            return
        if leaf.fed_clock or leaf.born_step < write.step:
            leaf.written_clock = write.clock
        elif sources and not (write.caller and write.caller.code.co_filename == torch.nn.init.__file__):
            self.derived(leaf, sources)
        if any(source.marks and source.marks.is_gradient for source in sources):
            if not self._probe.optimizers.is_stepping:
                self.apply([leaf], write.caller, write.stack)
        elif write.op == "__setitem__" or leaf.contributions:
            leaf.is_given = True

    def derived(self, leaf: Leaf, sources: Iterable[Value]) -> None:
        """A leaf takes its values from these."""
        for value in islice(ancestors(sources), _SOURCES_SEARCHED):
            if value.leaf is not None and value.leaf is not leaf:
                leaf.is_given, leaf.sources = True, (*leaf.sources[-3:], weakref.ref(value.leaf))
            elif value.leaf is None and (value.op is UNSEEN or value.op.name in _FROM_DATA):
                tensor = leaf.tensor()
                is_large = tensor is None or tensor.numel() > _SHORT_LITERAL
                leaf.is_given |= value.op is UNSEEN or is_large

    def apply(self, leaves: list[Leaf], by: Optimizer | StackEntry | None, stack: Stack) -> None:
        history = self._history
        applied = Applied(leaves, by, stack, private.next_sequence(), history.tick(), history.step)
        self._probe.listener.observed(applied)
        for leaf in leaves:
            leaf.applied = applied
            for backward in leaf.contributions:
                backward.is_used = True
                backward.applied_by[by] = applied.clock
        self._probe.latest_applied = applied

    def gradient_size(self, leaf: Leaf) -> float | None:
        """The largest magnitude in `.grad`. None if there is none, and NaN if it cannot be read."""
        if self._probe.threads.is_foreign(leaf):
            return math.nan if leaf.contributions else None
        tensor = leaf.tensor()
        with private.unobserved():
            grad = None if tensor is None or not tensor.is_leaf else tensor.grad
            if grad is None:
                return None
            return float(grad.abs().max()) if is_readable(grad) and grad.numel() else math.nan

    def fingerprint(self, leaf: Leaf) -> float | None:
        """A number that changes when the leaf's values do. None if they cannot be read."""
        with private.unobserved():
            values = values_of(leaf)
            return None if values is None else float(torch.linalg.vector_norm(values - 0.375))

    def is_trainable(self, leaf: Leaf) -> bool:
        tensor = leaf.tensor()
        with private.without_overrides():
            return tensor is not None and bool(tensor.requires_grad)
