"""Records in-place changes."""

import weakref
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from gradsan.history.events import Write
from gradsan.history.stacks import Stack
from gradsan.history.values import Value
from gradsan.probe import private
from gradsan.probe.record.ops import written_arguments
from gradsan.probe.state.tensors import DETACHERS, tensors_in
from gradsan.torchfacts.operators import Op, Role

if TYPE_CHECKING:
    from gradsan.probe.core import Probe
    from gradsan.probe.hooks.mode import Mode

Pending = list[tuple[Any, Write]]
# Modules that write because of an option given when they were built.
_WRITING_MODULES = """
    ReLU ReLU6 LeakyReLU RReLU ELU CELU SELU SiLU Mish Hardtanh Hardswish Hardsigmoid Threshold Dropout Dropout1d
    Dropout2d Dropout3d AlphaDropout FeatureAlphaDropout Embedding EmbeddingBag
"""
# These replace every value, so what was there before has no part in the result.
_OVERWRITING = frozenset({"copy_", "fill_", "zero_", "normal_", "uniform_"})


class Writes:
    def __init__(self, probe: "Probe") -> None:
        self._probe = probe
        self._history, self._tensors, self._stacks = probe.history, probe.tensors, probe.stacks
        self._module_call = private.module_call_code()
        # Their few locals are quicker to read than those of the call around them.
        self._forwards = {id(getattr(torch.nn, name).forward.__code__) for name in _WRITING_MODULES.split()}
        self._built: weakref.WeakKeyDictionary[Any, Stack] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        for name in _WRITING_MODULES.split():
            self._probe.patches.intercept(getattr(torch.nn, name), "__init__", self._build_module)
        self._probe.patches.intercept(torch.autograd.function.FunctionCtx, "mark_dirty", self._mark_dirty)

    def _build_module(self, original: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        self._probe.guarded(self._remember_module, args[0])

    def _remember_module(self, module: Any) -> None:
        options = vars(module)
        if _is_hashable(module) and (options.get("inplace") or options.get("max_norm")):
            self._built[module] = self._stacks.here()

    def _mark_dirty(self, original: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        self._probe.guarded(self._log_marked, args[1:])

    def _log_marked(self, tensors: Any) -> None:
        stack = self._stacks.here()
        self._history.writes.extend(self.describe("mark_dirty", tensor, stack, None) for tensor in tensors_in(tensors))

    def describe(self, op: str, tensor: Any, stack: Stack, frame: FrameType | None) -> Write:
        history, storage = self._history, private.storage_of(tensor)
        entry = self._stacks.entry(frame) if frame else None
        version, sequence = private.version_of(tensor), private.next_sequence()
        write = Write(op, stack, entry, storage, version, sequence, history.tick(), history.step)
        write.aliases = self._tensors.aliases_of(self._tensors.value_of(tensor, stack), storage)
        return write

    def before(self, op: Op, function: Any, args: Any, kwargs: Any, frame: FrameType | None) -> Pending:
        if op.role is Role.PROPERTY:
            return self._before_replacement(args[0], frame) if op.name == "set.data" else []
        with private.without_overrides():
            targets = list(tensors_in(written_arguments(op, function, args, kwargs)))
            if not targets:
                return []
            stack = self._stacks.above(frame)
            pending = [(tensor, self.describe(op.name, tensor, stack, frame)) for tensor in targets]
        self.add_module(pending[0][1], frame)
        for tensor, write in pending:
            self._probe.guarded(self._probe.overwrites.before_write, tensor, write)
        return pending

    def _before_replacement(self, tensor: Any, frame: FrameType | None) -> Pending:
        with private.without_overrides():
            write = self.describe("set.data", tensor, self._stacks.above(frame), frame)
        write.bumped_version = False
        self._probe.guarded(self._probe.overwrites.before, "replacement", write, tensor, write.stack)
        return [(tensor, write)]

    def add_module(self, write: Write, frame: FrameType | None) -> None:
        """Note the module whose call the write is part of."""
        inner = None
        while frame is not None and frame.f_code is not self._module_call:
            inner, frame = frame, frame.f_back
        if frame is not None:
            # Reading a frame's locals keeps them alive while it runs. These frames hold them anyway.
            module = (inner if inner is not None and id(inner.f_code) in self._forwards else frame).f_locals["self"]
            write.module = weakref.ref(module)
            if write.caller and not write.caller.is_user and _is_hashable(module):
                write.module_built = self._built.get(module, ())

    def after(self, mode: "Mode", op: Op, args: Any, kwargs: Any, pending: Pending, first: int) -> None:
        with private.without_overrides():
            written = {id(tensor) for tensor, _ in pending}
            others = [tensor for tensor in tensors_in((*args, *kwargs.values())) if id(tensor) not in written]
            for index, (tensor, write) in enumerate(pending):
                write.bumped_version = private.version_of(tensor) != write.version
                write.sequence = private.next_sequence()
                self._history.writes.append(write)
                # `_foreach_` functions pair their lists up.
                paired = others[index :: len(pending)] if op.name.startswith("_foreach") else others
                sources = self._tensors.values_in(paired, write.stack)
                for source in sources:
                    if source.marks and source.marks.gradient_of:
                        self._probe.gradients.read(source.marks.gradient_of)
                self._probe.gradients.written(write, sources)
                self._follow(mode, op, write, sources, first)

    def _follow(self, mode: "Mode", op: Op, write: Write, sources: tuple[Value, ...], first: int) -> None:
        """Give the written tensor, and each that it is an alias of, a new value."""
        tensors, stack = self._tensors, write.stack
        for index, old in enumerate(write.aliases):
            tensor = old()
            if tensor is None:
                continue
            old = tensors.known(tensor) or old
            if not torch.is_grad_enabled() and any(source.tracked for source in sources):
                cut = tensors.unlisted(tensor, op, stack, sources)
                cut.grad_off = mode.grad_switched_off
                sources = (cut,)
            if old.leaf is not None and not any(source.inputs for source in sources):
                continue
            is_replaced = old.leaf is not None or (index == 0 and op.name in _OVERWRITING and not old.op.aliases)
            # A written view keeps its op, so that the next write to it still reaches its base.
            is_alias = index + 1 < len(write.aliases)
            kept = (write.aliases[index + 1],) if is_alias else () if is_replaced else (old,)
            value = tensors.note(tensor, _as_alias(op) if is_alias else op, stack, (*kept, *sources), first)
            value.leaf = old.leaf if not value.tracked or value.first == value.last else None
            if old.leaf is not None and value.leaf is not None:
                # Weights that were updated by hand are not gradients.
                value.marks = old.marks
            elif old.marks is not None:
                marks = value.mark()
                marks.shared_at, marks.gradient_of = old.marks.shared_at, old.marks.gradient_of
                marks.is_gradient |= marks.gradient_of is not None
            if is_alias and old.op.name in DETACHERS:
                # What is written through a detached alias reaches the base without a graph.
                value.op, value.stack = old.op, old.stack
                sources = (tensors.unlisted(tensor, op, stack, sources),)


def _as_alias(op: Op) -> Op:
    return Op(op.name, op.role, aliases=True, flat=op.flat)


def _is_hashable(module: Any) -> bool:
    """By identity, so that a lookup runs none of the program's code."""
    return bool(module.__class__.__hash__ is object.__hash__)
