"""Follows activation checkpoints, and compares what their two runs compute."""

import weakref
from typing import TYPE_CHECKING, Any

from gradsan.history.evidence import Recomputed
from gradsan.history.failures import Failure
from gradsan.history.stacks import Stack
from gradsan.probe import private
from gradsan.probe.python.tracebacks import traceback_of
from gradsan.probe.read.samples import can_imprint, sample
from gradsan.probe.state.quota import Quota
from gradsan.probe.state.tensors import describe, tensors_in

if TYPE_CHECKING:
    from gradsan.probe.core import Probe
    from gradsan.probe.hooks.engine import Pass

_KEY = "gradsan.outputs"
_SAMPLED = 512
_MOST_SAVES = 256
# Kernels need not repeat their bits, and may be others when grad is on.
_TOLERANCE = 0.03

# A tensor's description and some of its values. None for one that is not an activation.
Sample = tuple[str, Any] | None


def _sample_of(tensor: Any) -> Sample:
    with private.unobserved():
        if tensor is None or not can_imprint(tensor) or not tensor.is_floating_point():
            return None
        values = sample(tensor)
        return describe(tensor), values[:: max(len(values) // _SAMPLED, 1) | 1].clone()


class Checkpoints:
    def __init__(self, probe: "Probe") -> None:
        self._probe = probe
        self._made: weakref.WeakKeyDictionary[Any, Stack] = weakref.WeakKeyDictionary()
        self._saves: weakref.WeakKeyDictionary[Any, list[Sample]] = weakref.WeakKeyDictionary()
        self._quota = Quota(probe.history)

    def install(self) -> None:
        self._probe.hook_module("torch.utils.checkpoint", "checkpoints", self._patch)

    def _patch(self, module: Any) -> None:
        record = private.checkpoint_record(module)
        self._probe.patches.intercept(record, "__init__", self._begin)
        self._probe.patches.intercept(record, private.RECOMPUTATION_CHECK, self._recomputed)

    def _begin(self, original: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        self._probe.guarded(self._remember, args[0])

    def _remember(self, record: Any) -> None:
        """The non-reentrant form leaves no node of its own in the graph."""
        stack = self._made[record] = self._probe.stacks.here()
        if self._probe.is_close and self._quota.grants(stack) and private.may_read_values():
            saves = self._saves[record] = []
            private.observe_checkpoint_saves(record, lambda tensor: self._probe.guarded(self._saved, saves, tensor))

    def _saved(self, saves: list[Sample], tensor: Any) -> None:
        if len(saves) < _MOST_SAVES:
            # Buffers, such as running statistics, may differ harmlessly.
            saves.append(_sample_of(tensor) if tensor.requires_grad else None)

    def _recomputed(self, original: Any, args: Any, kwargs: Any) -> None:
        first = list(self._saves.pop(args[0], ()))
        original(*args, **kwargs)
        if first:
            self._probe.guarded(self._compare_saves, args[0], args[1], first)

    def _compare_saves(self, record: Any, task: int, first: list[Sample]) -> None:
        self._compare(self._made[record], zip(first, private.recomputed_tensors(record, task), strict=False))

    def after_reentrant_forward(self, node: Any, stack: Stack, result: Any) -> None:
        if self._quota.grants(stack) and private.may_read_values():
            node.metadata[_KEY] = stack, [_sample_of(tensor) for tensor in tensors_in((result,), 1)]

    def inspect(self, run: "Pass") -> None:
        """The roots of the pass inside a reentrant checkpoint are its outputs, computed again."""
        node = private.current_node()
        stack, first = node.metadata.pop(_KEY, ((), [])) if node is not None else ((), [])
        first = list(filter(None, first))
        if len(first) == len(run.roots):
            self._compare(stack, zip(first, run.roots, strict=True))

    def _compare(self, stack: Stack, pairs: Any) -> None:
        for first, tensor in pairs:
            second = first and _sample_of(tensor)
            if not second or first[0] != second[0]:
                continue
            with private.unobserved():
                old, new = (values.float().nan_to_num(0, 0, 0) for _, values in (first, second))
                difference = float((old - new).norm() / old.norm().clamp(min=1e-6))
            if difference > _TOLERANCE:
                probe = self._probe
                probe.listener.observed(
                    Recomputed(stack, probe.engine.running, first[0], difference, probe.history.step)
                )
                return

    def add_evidence(self, failure: Failure, error: BaseException) -> None:
        for entry in traceback_of(error):
            if entry.tb_frame.f_globals.get("__name__") == "torch.utils.checkpoint":
                for thing in entry.tb_frame.f_locals.values():
                    if any(record() is thing is not None for record in self._made.keyrefs()):
                        failure.checkpoint = self._made[thing]
