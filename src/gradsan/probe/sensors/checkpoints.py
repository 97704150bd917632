"""Follows activation checkpoints, and compares what their two runs compute."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from gradsan.history.evidence import FailedCheckpoint, Recomputed
from gradsan.history.failures import Failure, Function
from gradsan.history.log import History
from gradsan.history.values import Backward, Stack, Value
from gradsan.probe import private
from gradsan.probe.graph.walk import Pass
from gradsan.probe.guard import Guard
from gradsan.probe.listener import Outlet
from gradsan.probe.python.patches import Patches
from gradsan.probe.python.tracebacks import traceback_of
from gradsan.probe.read.readings import Readings
from gradsan.probe.read.samples import can_sample, relative_distances, some_values
from gradsan.probe.sensor import Sensor
from gradsan.probe.state.quota import Quota
from gradsan.probe.state.stacks import Stacks
from gradsan.probe.state.tensors import describe, tensors_in
from gradsan.probe.state.threads import Threads
from gradsan.probe.state.tier import Tier
from gradsan.torchfacts.nodes import CHECKPOINT

_KEY = "gradsan.outputs"
_SAMPLED = 512
_MOST_SAVES = 256
# Kernels need not repeat their bits, and may be others when grad is on.
_TOLERANCE = 0.03

# A tensor's description and some of its values. None for one that is not an activation.
_Kept = tuple[str, Any] | None


def _keep(tensor: Any) -> _Kept:
    with private.unobserved():
        if tensor is None or not (can_sample(tensor) and tensor.is_floating_point() and private.may_read_values()):
            return None
        values = some_values(tensor)
        return describe(tensor), values[:: max(len(values) // _SAMPLED, 1) | 1].clone()


@dataclass(eq=False)
class Checkpoints(Sensor):
    subject = "checkpoints"
    guard: Guard
    history: History
    outlet: Outlet
    patches: Patches
    readings: Readings
    stacks: Stacks
    threads: Threads
    tier: Tier
    _made: weakref.WeakKeyDictionary[Any, Stack] = field(default_factory=weakref.WeakKeyDictionary)
    _saves: weakref.WeakKeyDictionary[Any, list[_Kept]] = field(default_factory=weakref.WeakKeyDictionary)
    _quota: Quota = field(default_factory=Quota)

    def install(self) -> None:
        self.patches.when_imported("torch.utils.checkpoint", self.subject, self._patch)

    def _patch(self, module: Any) -> None:
        record = private.checkpoint_record(module)
        self.patches.intercept(record, private.RECOMPUTATION_CHECK, self._recomputed)
        self.patches.intercept(record, "__init__", self._begin)

    def _begin(self, original: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        self.guard.run(self._remember, args[0])

    def _remember(self, record: Any) -> None:
        """The non-reentrant form leaves no node of its own in the graph."""
        stack = self._made[record] = self.stacks.here()
        if self.tier.is_close and self._quota.grants(stack, self.history.step) and private.may_read_values():
            saves = self._saves[record] = []
            private.observe_checkpoint_saves(record, lambda tensor: self.guard.run(self._saved, saves, tensor))

    def _saved(self, saves: list[_Kept], tensor: Any) -> None:
        if len(saves) < _MOST_SAVES:
            # Buffers, such as running statistics, may differ harmlessly.
            saves.append(_keep(tensor) if tensor.requires_grad else None)

    def _recomputed(self, original: Any, args: Any, kwargs: Any) -> None:
        first = list(self._saves.pop(args[0], ()))
        original(*args, **kwargs)
        if first:
            self.guard.run(self._compare_saves, args[0], args[1], first)

    def _compare_saves(self, record: Any, task: int, first: list[_Kept]) -> None:
        self._compare(self._made[record], zip(first, private.recomputed_tensors(record, task), strict=False))

    def function_applied(self, function: Function, ctx: Any, maker: Value, result: Any) -> None:
        if function.name == CHECKPOINT and self._quota.grants(maker.stack, maker.step) and private.may_read_values():
            ctx.metadata[_KEY] = maker.stack, [_keep(tensor) for tensor in tensors_in((result,), 1)]

    def close_pass_starting(self, run: Pass) -> None:
        """The roots of the pass inside a reentrant checkpoint are its outputs, computed again."""
        if (node := private.current_node()) is not None:
            stack, kept = node.metadata.pop(_KEY, ((), []))
            if len(first := list(filter(None, kept))) == len(run.roots):
                self._compare(stack, zip(first, run.roots, strict=True))

    def _compare(self, stack: Stack, runs: Iterable[tuple[_Kept, Any]]) -> None:
        pairs = [(old, new) for old, tensor in runs if old and (new := _keep(tensor)) and old[0] == new[0]]
        with private.unobserved():
            distances = relative_distances((old[1], new[1]) for old, new in pairs)
        if pairs:
            descriptions, when = [old[0] for old, _ in pairs], (self.threads.running_pass, self.history.step)
            self.readings.ask(distances, self._answer, stack, descriptions, *when)

    def _answer(
        self, stack: Stack, descriptions: list[str], backward: Backward | None, step: int, distances: list[float]
    ) -> None:
        for description, distance in zip(descriptions, distances, strict=True):
            if distance > _TOLERANCE:
                self.outlet.emit(Recomputed(stack, backward, description, distance, step))
                return

    def failing(self, error: BaseException, failure: Failure) -> None:
        for entry in traceback_of(error) if failure.backward else ():
            if entry.tb_frame.f_globals.get("__name__") == "torch.utils.checkpoint":
                for thing in entry.tb_frame.f_locals.values():
                    if any(record() is thing is not None for record in self._made.keyrefs()):
                        failure.evidence.append(FailedCheckpoint(self._made[thing]))
