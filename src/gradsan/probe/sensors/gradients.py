"""Follows each `.grad`: which passes added to it, and what read, cleared or applied it.

It keeps the gradient fields of `Leaf` up to date, so a rule that needs it lists it before its other sensors.
"""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from gradsan.history.events import Update, Write
from gradsan.history.evidence import GradientsCleared, GradientsRead
from gradsan.history.log import EVENTS_KEPT, History
from gradsan.history.tracing import passes_in
from gradsan.history.values import (
    FROM_GRADIENT,
    GRADIENT_OF,
    Applied,
    Backward,
    Leaf,
    Optimizer,
    Stack,
    StackEntry,
    Value,
)
from gradsan.probe import private, private_distributed, sequences
from gradsan.probe.graph.walk import Pass, Walk
from gradsan.probe.listener import Outlet
from gradsan.probe.read.leaves import LiveLeaves
from gradsan.probe.record.shards import Shards
from gradsan.probe.sensor import Sensor
from gradsan.probe.state.stacks import Stacks
from gradsan.probe.state.tensors import Tensors, gradient_of
from gradsan.probe.state.threads import Threads
from gradsan.torchfacts.nodes import MODULE_HOOK
from gradsan.torchfacts.operators import Role

_CONTRIBUTIONS_KEPT = 8
_CLEARING = frozenset({"zero_", "fill_", "zeros_", "copy_"})
_MODULE_HOOK_NODE = f"{MODULE_HOOK}Backward"


@dataclass(eq=False)
class Gradients(Sensor):
    history: History
    live: LiveLeaves
    outlet: Outlet
    shards: Shards
    stacks: Stacks
    tensors: Tensors
    threads: Threads
    _was_hook_registered: bool = False
    # The latest passes that an update has applied.
    _applied: set[Backward] = field(default_factory=set)
    # What the last record of each kind said. A loop over the parameters would repeat it for each.
    _read: Sequence[Backward] = ()
    _cleared: object = None

    def install(self) -> None:
        self.shards.install()

    def catch_up(self) -> None:
        """Go by what the leaves and optimizers show now."""
        for leaf in list(self.history.leaves.values()):
            tensor = leaf.tensor()
            leaf.contributions = []
            if tensor is not None and not leaf.grad_clock and self._has_had_gradient(leaf, tensor):
                leaf.grad_clock = self.history.tick()

    def _has_had_gradient(self, leaf: Leaf, tensor: Any) -> bool:
        if self.threads.is_foreign(leaf):
            return any(each.has_stepped for each in leaf.optimizers)
        states = (getattr(each.live(), "state", {}) for each in leaf.optimizers)
        return (tensor.is_leaf and tensor.grad is not None) or any(state.get(tensor) for state in states)

    def hook_registered(self) -> None:
        # FSDP's own hooks only gather and reduce.
        self._was_hook_registered |= not self._is_inside(private_distributed.SHARDING_PACKAGE)

    def close_pass_starting(self, run: Pass) -> None:
        """Catch up with clearing that was not seen, as in compiled code."""
        is_confirmed = False
        for leaf in run.backward.reached:
            if not leaf.contributions or gradient_of(leaf) is None:
                leaf.contributions = []
            elif not is_confirmed and self._is_spent(leaf):
                is_confirmed = any(self.live.gradient_sizes([leaf]))
                leaf.contributions = leaf.contributions if is_confirmed else []
        run.endings.append(lambda: self._add_pass(run.backward, run.walk))

    def _is_spent(self, leaf: Leaf) -> bool:
        return bool(leaf.contributions) and leaf.contributions[-1] in self._applied

    def _add_pass(self, backward: Backward, walk: Walk) -> None:
        for value in backward.inputs:
            if value.leaf is not None and not backward.accumulates:
                value.leaf.grad_clock = value.leaf.read_clock = backward.clock
        whole = backward.outermost
        is_hooked = self._was_hook_registered or _MODULE_HOOK_NODE in [kind.__name__ for kind in set(walk.kinds)]
        self._was_hook_registered &= whole is not backward
        for leaf in backward.reached:
            if (tensor := leaf.tensor()) is None:
                continue
            leaf.grad_clock, has_grad = backward.clock, tensor.grad is not None
            is_hooked = is_hooked or not has_grad or private.has_gradient_hooks(tensor)
            if has_grad and whole not in leaf.contributions[-1:]:
                leaf.contributions.append(whole)
                if len(leaf.contributions) > _CONTRIBUTIONS_KEPT:
                    del leaf.contributions[_CONTRIBUTIONS_KEPT // 2]
        if is_hooked:
            self.outlet.emit(GradientsRead((whole,)))

    def grad_fetched(self, tensor: Any, grad: Any) -> None:
        value = self.tensors.value_of(grad, ())
        FROM_GRADIENT.put(value, True)
        GRADIENT_OF.put(value, self.tensors.known_leaf(tensor))

    def computed(self, value: Value) -> None:
        is_reading = value.op.role is not Role.WRITE and value.op.role is not Role.PROPERTY
        self._note_reads(value.inputs[value.op.aliases :] if is_reading else ())
        if not value.tracked and _has_gradient(value.inputs):
            FROM_GRADIENT.put(value, True)

    def _note_reads(self, values: Iterable[Value]) -> None:
        for leaf in filter(None, map(GRADIENT_OF.on, values)):
            if leaf.contributions and tuple(leaf.contributions) != self._read:
                self._read = tuple(leaf.contributions)
                self.outlet.emit(GradientsRead(self._read))
            if leaf.read_clock < leaf.grad_clock and not self._is_inside(torch.nn.utils.clip_grad.__name__):
                leaf.read_clock = self.history.tick()

    def _is_inside(self, package: str) -> bool:
        frame: FrameType | None = sys._getframe()
        while frame is not None and not self.stacks.entry(frame).is_user:
            if str(frame.f_globals.get("__name__")).startswith(package):
                return True
            frame = frame.f_back
        return False

    def grad_assigned(self, tensor: Any, grad: Any) -> None:
        leaf, source = self.tensors.known_leaf(tensor), None if grad is None else self.tensors.known(grad)
        self._note_reads([source] if source else ())
        if leaf is not None and not (source and GRADIENT_OF.on(source) is leaf):
            if grad is not None:
                leaf.grad_clock = self.history.tick()
            self.grads_cleared([leaf])

    def grads_cleared(self, leaves: Sequence[Leaf]) -> None:
        passes = tuple(passes_in(leaves).keys() - self._applied)
        if passes and (passes, leaves[0].optimizers) != self._cleared:
            self._cleared = passes, leaves[0].optimizers
            self.outlet.emit(GradientsCleared(passes, leaves[0], self.stacks.here()))
        for leaf in leaves:
            leaf.contributions = []

    def grads_clipped(self, leaves: Sequence[Leaf]) -> None:
        self.outlet.emit(GradientsRead(tuple(passes_in(leaves)), is_clipping=True))

    def written(self, write: Write, sources: tuple[Value, ...]) -> None:
        if sources:
            self._note_reads(sources)
        if write.aliases[0].marks and (owner := GRADIENT_OF.on(write.aliases[0])):
            is_clearing = write.op.removeprefix(private.FOREACH) in _CLEARING
            if is_clearing and not sources:
                self.grads_cleared([owner])
            # Whoever edits a gradient that has been applied means to carry the rest over.
            elif is_clearing or self._is_spent(owner) or write.op in {"__setitem__", "set.data"}:
                owner.contributions, owner.grad_clock = [], write.clock if is_clearing else owner.grad_clock
            else:
                self._note_reads(write.aliases[:1])
        if (leaf := write.leaf) is not None:
            if leaf.grad_clock or leaf.made_step < write.step:
                leaf.written_clock = write.clock
            if _has_gradient(sources) and not self.threads.is_stepping:
                self._apply([leaf], write.caller, write.stack)

    def applying(self, optimizer: Any, update: Update) -> None:
        self.shards.applying(update)
        leaves = [leaf for leaf in update.optimizer.leaves if getattr(leaf.tensor(), "grad", None) is not None]
        self._apply(leaves, update.optimizer, update.stack)

    def _apply(self, leaves: list[Leaf], by: Optimizer | StackEntry | None, stack: Stack) -> None:
        applied = Applied(tuple(leaves), by, stack, sequences.next_sequence(), self.history.tick(), self.history.step)
        self.outlet.emit(applied)
        for leaf in leaves:
            leaf.applied = applied
        if len(self._applied) > EVENTS_KEPT:
            self._applied &= passes_in(list(self.history.leaves.values())).keys()
        self._applied.update(passes_in(leaves))
        self.history.latest_applied = applied
        self.history.has_trained |= bool(leaves)


def _has_gradient(values: Iterable[Value]) -> bool:
    return any(value.marks and (FROM_GRADIENT.on(value) or GRADIENT_OF.on(value)) for value in values)
