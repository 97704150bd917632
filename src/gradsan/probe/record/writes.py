"""Records in-place changes."""

import weakref
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch

from gradsan.history.events import Write
from gradsan.history.values import Stack, Value
from gradsan.probe import private, sequences
from gradsan.probe.part import Part
from gradsan.probe.record.ops import written_arguments
from gradsan.probe.state.tensors import DETACHERS, setup_of, tensors_in
from gradsan.torchfacts.operators import WRITING_MODULES, Op, Role

Pending = list[tuple[Any, Write]]
# These replace every value, so what was there before has no part in the result.
_OVERWRITING = frozenset({"copy_", "fill_", "zero_", "normal_", "uniform_"})


@dataclass(eq=False)
class Writes(Part):
    subject = "in-place modules"

    def __post_init__(self) -> None:
        self._module_call = private.module_call_code()
        # Their few locals are quicker to read than those of the call around them.
        self._forwards = {id(getattr(torch.nn, name).forward.__code__) for name in WRITING_MODULES}
        self._built: weakref.WeakKeyDictionary[Any, Stack] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        for name in WRITING_MODULES:
            self.patches.intercept(getattr(torch.nn, name), "__init__", self._build_module)
        self.patches.intercept(private.resolve(private.FUNCTION_CONTEXT), "mark_dirty", self._mark_dirty)

    def _build_module(self, original: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        self.guard.run(self._remember_module, args[0])

    def _remember_module(self, module: Any) -> None:
        options = vars(module)
        if _is_hashable(module) and (options.get("inplace") or options.get("max_norm")):
            self._built[module] = self.stacks.here()

    def _mark_dirty(self, original: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        self.guard.run(self._log_marked, args[1:])

    def _log_marked(self, tensors: Any) -> None:
        stack = self.stacks.here()
        self.history.writes.extend(self.describe("mark_dirty", tensor, stack, None) for tensor in tensors_in(tensors))

    def describe(self, op: str, tensor: Any, stack: Stack, frame: FrameType | None) -> Write:
        history, storage = self.history, private.storage_of(tensor)
        entry = self.stacks.entry(frame) if frame else None
        version, sequence = private.version_of(tensor), sequences.next_sequence()
        write = Write(op, stack, entry, storage, version, sequence, history.tick(), history.step)
        write.aliases = self.tensors.aliases_of(self.tensors.value_of(tensor, stack), storage)
        return write

    def before(self, op: Op, function: Any, args: Any, kwargs: Any, frame: FrameType | None) -> Pending:
        if op.role is Role.PROPERTY and op.name != "set.data":
            return []
        with private.without_overrides():
            is_replaced = op.role is Role.PROPERTY
            targets = list(tensors_in(args[:1] if is_replaced else written_arguments(op, function, args, kwargs)))
            stack = self.stacks.above(frame) if targets else ()
            pending = [(tensor, self.describe(op.name, tensor, stack, frame)) for tensor in targets]
            if is_replaced:
                pending[0][1].bumped_version = False
            elif pending:
                self.add_module(pending[0][1], frame)
            for tensor, write in pending:
                self.sensors.writing(tensor, write)
        return pending

    def add_module(self, write: Write, frame: FrameType | None) -> None:
        """Note the module whose call the write is part of."""
        inner = None
        while frame is not None and frame.f_code is not self._module_call:
            inner, frame = frame, frame.f_back
        if frame is not None:
            # Reading a frame's locals keeps them alive while it runs. These frames hold them anyway.
            module = (inner if inner is not None and id(inner.f_code) in self._forwards else frame).f_locals["self"]
            self.in_module(write, module)

    def in_module(self, write: Write, module: Any) -> None:
        if module is not None:
            write.module = weakref.ref(module)
            if write.caller and not write.caller.is_user and _is_hashable(module):
                write.module_built = self._built.get(module, ())

    def after(self, op: Op, args: Any, kwargs: Any, pending: Pending, first: int) -> None:
        with private.without_overrides():
            written = {id(tensor) for tensor, _ in pending}
            others = [tensor for tensor in tensors_in((*args, *kwargs.values())) if id(tensor) not in written]
            is_paired = op.name.startswith(private.FOREACH)
            for index, (tensor, write) in enumerate(pending):
                write.bumped_version = private.version_of(tensor) != write.version
                write.sequence = sequences.next_sequence()
                self.history.writes.append(write)
                # `_foreach_` functions pair their lists up.
                paired = others[index :: len(pending)] if is_paired else others
                sources = self.tensors.values_in(paired, write.stack) if paired else ()
                self.sensors.written(write, sources)
                self.follow(op, write, sources, first)
                if "training" in kwargs:
                    self.tensors.value_of(tensor, write.stack).setup = setup_of(tensor, kwargs["training"] is True)

    def follow(self, op: Op, write: Write, sources: tuple[Value, ...], first: int) -> None:
        """Give the written tensor, and each that it is an alias of, a new value."""
        tensors, stack = self.tensors, write.stack
        for index, old in enumerate(write.aliases):
            tensor = old()
            if tensor is None:
                continue
            old = tensors.known(tensor) or old
            if not torch.is_grad_enabled() and any(source.tracked for source in sources):
                cut = tensors.unlisted(tensor, op, stack, sources)
                cut.grad_off = self.threads.current.grad_off
                sources = (cut,)
            if old.leaf is not None and not any(source.inputs for source in sources):
                continue
            is_replaced = old.leaf is not None or (index == 0 and op.name in _OVERWRITING and not old.op.aliases)
            # A written view keeps its op, so that the next write to it still reaches its base.
            is_alias = index + 1 < len(write.aliases)
            kept = (write.aliases[index + 1],) if is_alias else () if is_replaced else (old,)
            value = tensors.note(tensor, replace(op, aliases=True) if is_alias else op, stack, (*kept, *sources), first)
            value.leaf = old.leaf if not value.tracked or value.first == value.last else None
            if old.leaf is not None and value.leaf is not None:
                # Weights that were updated by hand are not gradients.
                value.marks = old.marks
            elif old.marks:
                value.share_memory_with(old)
            if is_alias and old.op.name in DETACHERS:
                # What is written through a detached alias reaches the base without a graph.
                value.op, value.stack = old.op, old.stack
                sources = (tensors.unlisted(tensor, op, stack, sources),)


def _is_hashable(module: Any) -> bool:
    """By identity, so that a lookup runs none of the program's code."""
    return bool(module.__class__.__hash__ is object.__hash__)
