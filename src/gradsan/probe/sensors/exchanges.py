"""Follows the program's own collectives, and what it does to weights and gradients around them.

The methods of the process group are patched, since they see every collective, however it was imported and even inside
a backward pass.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from gradsan.history.events import Clip, Update, Write
from gradsan.history.log import History
from gradsan.history.ranks import Acted, Declared, Exchanged, Mixed
from gradsan.history.tracing import breadth_first
from gradsan.history.values import FROM_GRADIENT, GRADIENT_OF, Backward, Leaf, Stack, Value
from gradsan.probe import private, private_distributed
from gradsan.probe.guard import Guard
from gradsan.probe.listener import Outlet
from gradsan.probe.private_distributed import Groups
from gradsan.probe.python.patches import Patches
from gradsan.probe.sensor import Sensor
from gradsan.probe.state.stacks import Stacks
from gradsan.probe.state.tensors import Tensors, gradient_of, is_readable, size_of, tensors_in
from gradsan.probe.state.threads import Threads
from gradsan.probe.state.tier import Tier
from gradsan.torchfacts.operators import KEEPING_ELEMENTS, UNSEEN, Role

_MOST_FOLLOWED, _NEAREST = 20_000, 12
_BETWEEN_STAGES = frozenset({"send", "recv", "alltoall", "alltoall_base", "all_to_all_single"})
_SUMMING = frozenset({"allreduce", "allreduce_coalesced", "reduce"})
_Spans = dict[int, list[tuple[int, Leaf]]]


@dataclass(eq=False)
class Exchanges(Sensor):
    subject = "collectives"
    groups: Groups
    guard: Guard
    history: History
    outlet: Outlet
    patches: Patches
    stacks: Stacks
    tensors: Tensors
    threads: Threads
    tier: Tier
    # By storage, where each weight and each gradient begins. They are listed when first needed after a pass.
    _weights: _Spans | None = None
    _gradients: _Spans | None = None
    _has_trained: bool = False
    # The reductions of gradients that nothing has waited for, by the id of their handle.
    _unawaited: dict[int, Acted] = field(default_factory=dict)
    # The size of the largest tensor other than a gradient that was exchanged since the last pass.
    _exchanged: int = 0
    # The storages of the copies in which gradients were reduced since then.
    _copies: set[int] = field(default_factory=set)

    def install(self) -> None:
        module = private_distributed.groups_module()
        for name in vars(module.ProcessGroup).keys() & private_distributed.EXCHANGES:
            self.patches.intercept(module.ProcessGroup, name, self._interceptor(name))
        for name in ("wait", "get_future", "is_completed"):
            self.patches.intercept(module.Work, name, self._await)

    def _interceptor(self, name: str) -> Any:
        def exchange(original: Any, args: Any, kwargs: Any) -> Any:
            work = original(*args, **kwargs)
            self.guard.run(self._started, name, args, work)
            return work

        return exchange

    def _await(self, original: Any, args: Any, kwargs: Any) -> Any:
        if self._unawaited and (reduction := self._unawaited.pop(id(args[0]), None)):
            self.guard.run(self.outlet.emit, Acted("wait", reduction.leaves, reduction.stack))
        return original(*args, **kwargs)

    def _started(self, name: str, args: Any, work: Any) -> None:
        count, stack = self.stacks.count, self.stacks.here()
        if self.stacks.count == count and not self.tier.is_close:
            return
        is_close = self.tier.is_close or (private.current_node() is None and self.outlet.look_closer())
        self._unawaited.pop(id(work), None)
        for tensor in filter(is_readable, tensors_in(args[1:2])):
            if tensor.is_floating_point() and private.current_node() is None and self._has_trained and not is_close:
                # What is done with it cannot be followed.
                self.outlet.emit(Mixed([x for x in self.history.held_leaves() if _numel(x) <= tensor.numel() > 1]))
            elif not self._reduces_gradients(name, tensor, args, work, stack):
                self._moves(name, tensor, stack)

    def _reduces_gradients(self, name: str, tensor: Any, args: Any, work: Any, stack: Stack) -> bool:
        if not (name in _SUMMING and tensor.is_floating_point()):
            return False
        leaves, kind = self._owners(tensor), "reduce-to-one" if name == "reduce" else "reduce"
        if not leaves and name != "reduce":
            leaves, kind = self._sources(tensor), "reduce-copy"
            self._copies.update([private.storage_of(tensor)] if leaves else ())
        if leaves:
            is_async = work is not None and len(args) > 2 and getattr(args[2], "asyncOp", False)
            reduction = Acted(kind, leaves, stack, "async" if is_async else "")
            if is_async and len(self._unawaited) < _MOST_FOLLOWED:
                self._unawaited[id(work)] = reduction
            self.outlet.emit(Declared("reduced", leaves, self.groups.ranks_of(args[0])), reduction, Exchanged(False))
        return bool(leaves)

    def _owners(self, tensor: Any) -> list[Leaf]:
        """The leaves whose `.grad` lies in this tensor."""
        if (node := private.current_node()) is not None:
            # In a parameter's hook. Other gradients may be changing now.
            variable = node.variable if isinstance(node, private.ACCUMULATOR) else None
            leaf = self.tensors.known_leaf(variable) if variable is not None else None
            return [leaf] if leaf and variable is not None and variable.shape == tensor.shape else []
        if self._gradients is None or private.storage_of(tensor) not in self._gradients:
            own = (leaf for leaf in self._parameters() if not self.threads.is_foreign(leaf))
            self._gradients = _spans([(leaf, gradient_of(leaf)) for leaf in own])
        found = _within(self._gradients, tensor)
        # Memory is reused, so the list may be out of date.
        return [leaf for leaf in found if _within(_spans([(leaf, gradient_of(leaf))]), tensor)]

    def _sources(self, tensor: Any) -> list[Leaf]:
        """The leaves whose gradients this tensor holds copies of."""

        def sources(value: Value) -> Sequence[Value]:
            name = value.op.name.removeprefix(private.FOREACH)
            is_kept = name in KEEPING_ELEMENTS or value.op.role is Role.PROPERTY
            return value.inputs if is_kept and not value.tracked and not GRADIENT_OF.on(value) else ()

        value = self.tensors.known(tensor)
        behind = breadth_first([value] if value else [], sources, _MOST_FOLLOWED)
        leaves = list(dict.fromkeys(filter(None, map(GRADIENT_OF.on, behind))))
        return leaves if sum(map(_numel, leaves)) <= tensor.numel() else []

    def _moves(self, name: str, tensor: Any, stack: Stack) -> None:
        value = self.tensors.known(tensor)
        self._weights = self._weights if self._has_trained else None
        if leaves := _within(self._weight_spans(), tensor):
            is_mixing = self._has_trained and name != "broadcast"
            self.outlet.emit(Acted("broadcast", leaves, stack), Mixed(leaves if is_mixing else ()))
        elif value is not None and FROM_GRADIENT.on(value):
            self.outlet.emit(Exchanged(are_activations=False))
        elif private.current_node() is not None or _is_in_function() or tensor.requires_grad or name in _BETWEEN_STAGES:
            self.outlet.emit(Exchanged(are_activations=tensor.numel() > 1))
            self._exchanged = max(self._exchanged, tensor.numel() * (name in _BETWEEN_STAGES))
        elif name != "broadcast":
            self._exchanged = max(self._exchanged, tensor.numel())

    def _weight_spans(self) -> _Spans:
        if self._weights is None:
            self._weights = _spans([(leaf, leaf.tensor()) for leaf in self._parameters()])
        return self._weights

    def _written_leaf(self, write: Write) -> Leaf | None:
        """The alias may be older than the close steps, as that of a `state_dict` is. Then only its memory tells."""
        if write.leaf is not None or write.aliases[-1].op is not UNSEEN or not self._has_trained:
            return write.leaf
        owners = self._weight_spans().get(write.storage, ())
        return owners[0][1] if len(owners) == 1 else None

    def _parameters(self) -> list[Leaf]:
        return [leaf for leaf in list(self.history.leaves.values()) if leaf.is_parameter or leaf.optimizers]

    def pass_ended(self, backward: Backward, roots: Any) -> None:
        self._has_trained, self._exchanged, self._weights, self._gradients = True, 0, None, None
        self._copies.clear()

    def written(self, write: Write, sources: tuple[Value, ...]) -> None:
        if write.op.startswith("dist.") or not write.aliases:
            return
        if (leaf := self._written_leaf(write)) is not None and (leaf.is_parameter or leaf.optimizers):
            # A logged loss is as large as a scalar weight.
            if self._has_trained and max(_numel(leaf), 2) <= self._exchanged:
                self.outlet.emit(Mixed(self._parameters()))
                self._exchanged = 0
            if not self.threads.is_stepping and write.stack != leaf.made_at:
                self._changed("write", leaf, write.stack, sources)
        elif owner := GRADIENT_OF.on(write.aliases[0]):
            self._changed(
                "clear" if write.op.removeprefix(private.FOREACH) == "zero_" else "edit", owner, write.stack, sources
            )

    def grad_assigned(self, tensor: Any, grad: Any) -> None:
        if (leaf := self.tensors.known_leaf(tensor)) is None:
            return
        if grad is None:
            self.grads_cleared([leaf])
        else:
            self._changed("edit", leaf, self.stacks.here(), (self.tensors.value_of(grad, ()),))

    def grads_cleared(self, leaves: Sequence[Leaf]) -> None:
        self.outlet.emit(Acted("clear", leaves, self.stacks.here()))

    def _changed(self, kind: str, leaf: Leaf, stack: Stack, sources: tuple[Value, ...]) -> None:
        behind = breadth_first(sources if self._copies else (), lambda value: value.inputs[:4], _NEAREST)
        tensors = (tensor for value in behind if (tensor := value()) is not None)
        is_reduced = any(value.op.name.startswith("dist.") for value in behind)
        is_reduced = is_reduced or any(private.storage_of(tensor) in self._copies for tensor in tensors)
        self.outlet.emit(Acted(kind, [leaf], stack, "reduced" if is_reduced else ""))

    def clipping(self, clip: Clip) -> None:
        self.outlet.emit(Acted("edit", clip.leaves, clip.stack, f"the threshold is {clip.threshold:.6g}"))

    def applying(self, optimizer: Any, update: Update) -> None:
        self._unawaited.clear()
        self.outlet.emit(Acted("step", update.optimizer.leaves, update.stack))


def _numel(leaf: Leaf) -> int:
    tensor = leaf.tensor()
    return 0 if tensor is None or torch.nn.parameter.is_lazy(tensor) else int(private.local_part(tensor).numel())


def _spans(tensors: list[tuple[Leaf, Any]]) -> _Spans:
    spans: _Spans = {}
    for leaf, tensor in tensors:
        local = private.local_part(tensor)
        if local is not None and not torch.nn.parameter.is_lazy(local) and is_readable(local):
            spans.setdefault(private.storage_of(local), []).append((local.data_ptr(), leaf))
    return spans


def _within(spans: _Spans, tensor: Any) -> list[Leaf]:
    """Those that lie wholly in the tensor."""
    start, end, width = tensor.data_ptr(), tensor.data_ptr() + size_of(tensor), tensor.element_size()
    found = spans.get(private.storage_of(tensor), ())
    return [leaf for at, leaf in found if start <= at <= end - width * _numel(leaf)]


def _is_in_function() -> bool:
    """Whether the forward of a custom Function runs."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename != torch.autograd.function.__file__:
        frame = frame.f_back
    return frame is not None
