"""Keeps the history's picture of the program's tensors."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import torch

from gradsan.common.units import dtype_words
from gradsan.history.log import PAGE_SIZE, History
from gradsan.history.values import Handle, Leaf, Setup, Stack, Value
from gradsan.probe import private, sequences
from gradsan.torchfacts.operators import UNSEEN, Op

Tensor = torch.Tensor
Parameter = torch.nn.Parameter
# Reading an attribute of any other type may run the program's code.
PLAIN = frozenset({Tensor, Parameter})
DETACHERS = frozenset({"detach", "data"})
_LONGEST_LIST_OF_NUMBERS = 64
shared_setup = cache(Setup)


def tensors_in(things: Iterable[Any], depth: int = 3) -> Iterator[Any]:
    for thing in things:
        if issubclass(type(thing), Tensor):
            yield thing
        elif depth and issubclass(type(thing), list | tuple):
            is_data = len(thing) > _LONGEST_LIST_OF_NUMBERS and not issubclass(type(thing[0]), Tensor)
            yield from () if is_data else tensors_in(thing, depth - 1)


def setup_of(tensor: Any, training: bool | None = None) -> Setup:
    kind = tensor.device.type if private.is_any_autocast_on() else None
    is_cast = kind and torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return shared_setup(
        tensor.device, tensor.dtype, torch.get_autocast_dtype(kind) if kind and is_cast else None, training
    )


def is_readable(tensor: Any) -> bool:
    """Whether a tensor has ordinary memory, so that reading it runs none of the program's code and no collective."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.layout is not torch.strided:
        return False
    if tensor.is_nested or tensor.is_meta or tensor.is_quantized or not private.storage_of(tensor):
        return False
    # Sharded models free the memory of tensors that live on.
    return bool(tensor.data_ptr() > tensor.storage_offset() * tensor.element_size())


def values_of(leaf: Leaf) -> Any:
    """This rank's part of a leaf's `.data`, or None if unreadable. It keeps the memory if a thread replaces it."""
    tensor = private.local_part(leaf.tensor())
    return tensor.data if tensor is not None and is_readable(tensor) else None


def gradient_of(leaf: Leaf) -> Any:
    """This rank's part of it."""
    return private.local_part(getattr(leaf.tensor(), "grad", None))


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    """Its `param_groups`, which a wrapper around an optimizer may lack."""
    return getattr(optimizer, "param_groups", [])


def size_of(tensor: Any) -> int:
    """In bytes."""
    return int(tensor.numel() * tensor.element_size())


def describe(tensor: Any) -> str:
    """As in `float32[32, 256]`."""
    kind = dtype_words(tensor.dtype)
    try:
        return f"{kind}[{', '.join(str(size) for size in tensor.shape if isinstance(size, int))}]"
    except RuntimeError:
        return kind  # Lazy and nested tensors have no shape.


class Tensors:
    """Its methods expect torch function overrides to be switched off."""

    def __init__(self, history: History, on_marked: Callable[[Value], None]) -> None:
        self.history = history
        # Called for each new value that has a marked input.
        self._on_marked = on_marked
        # By its id, each tensor that stands in for a sharded parameter in forward and backward, and that parameter.
        self._stand_ins: dict[int, tuple[Handle, Leaf]] = {}

    def known(self, tensor: Any) -> Value | None:
        value = self.history.values.get(id(tensor))
        return value if value is not None and value() is tensor else None

    def value_of(self, tensor: Any, stack: Stack) -> Value:
        return self.known(tensor) or self.adopt(tensor, stack)

    def values_in(self, things: Iterable[Any], stack: Stack) -> tuple[Value, ...]:
        return tuple([self.known(tensor) or self.adopt(tensor, stack) for tensor in tensors_in(things)])

    def adopt(self, tensor: Any, stack: Stack) -> Value:
        """Start following a tensor whose making was not seen."""
        with private.without_overrides():
            value = self.note(tensor, UNSEEN, stack, ())
            # Asking a view whether it is a leaf can rebuild its node.
            is_leaf = value.tracked and private.base_of(tensor) is None and tensor.is_leaf
            if is_leaf or isinstance(tensor, Parameter):
                value.leaf = self.leaf_of(tensor)
        return value

    def unlisted(self, tensor: Any, op: Op, stack: Stack, inputs: tuple[Value, ...], tracked: bool = False) -> Value:
        """Log a call whose result is not the tensor's current value."""
        history = self.history
        value = Value(tensor)
        value.op, value.stack, value.inputs, value.tracked = op, stack, inputs, tracked
        value.clock, value.step = history.tick(), history.step
        value.first = value.last = 0
        value.setup = setup_of(tensor)
        value.grad_off = value.leaf = value.marks = None
        for source in inputs:
            if source.marks is not None:
                if op.aliases:
                    value.share_memory_with(inputs[0])
                self._on_marked(value)
                break
        history.page.append(value)
        if len(history.page) > PAGE_SIZE:
            history.turn_page()
        return value

    def note(self, tensor: Any, op: Op, stack: Stack, inputs: tuple[Value, ...], first: int | None = None) -> Value:
        """Log the call that gave a tensor its current value. `first` is the sequence number before the call."""
        value = self.history.values[id(tensor)] = self.unlisted(tensor, op, stack, inputs, tensor.requires_grad)
        if first is not None:
            value.first, value.last = first, sequences.next_sequence()
        return value

    def known_leaf(self, tensor: Any) -> Leaf | None:
        leaf = self.history.leaves.get(id(tensor))
        if leaf is not None and leaf.tensor() is tensor:
            return leaf
        stand_in = self._stand_ins.get(id(tensor))
        return stand_in[1] if stand_in is not None and stand_in[0]() is tensor else None

    def stand_in(self, tensor: Any, leaf: Leaf) -> None:
        """From now on the tensor counts as this leaf, whose `.grad` is where its gradients end up."""
        if self.known_leaf(tensor) is not leaf:
            self.history.leaves.pop(id(tensor), None)
            self._stand_ins[id(tensor)] = Handle(tensor), leaf
            self.note(tensor, UNSEEN, (), ()).leaf = leaf

    def leaf_of(self, tensor: Any, made_at: Stack = ()) -> Leaf:
        leaf = self.history.leaves.get(id(tensor))
        if leaf is None or leaf.tensor() is not tensor:
            if self._stand_ins and (sharded := self.known_leaf(tensor)):
                return sharded
            leaf = Leaf(Handle(tensor), isinstance(tensor, Parameter), describe(tensor), made_at, self.history.step)
            leaf.made_clock = self.history.tick()
            self.history.leaves[id(tensor)] = leaf
        elif made_at and not leaf.is_parameter:
            # A subclass such as DTensor requires grad first, and is marked as a parameter afterwards.
            leaf.is_parameter = isinstance(tensor, Parameter)
        return leaf

    def catch_up(self) -> None:
        """Light steps may have frozen leaves, or thawed them."""
        for leaf in list(self.history.leaves.values()):
            if (tensor := leaf.tensor()) is not None and (value := self.known(tensor)) and value.leaf is leaf:
                value.tracked = tensor.requires_grad

    def aliases_of(self, value: Value, storage: int) -> tuple[Value, ...]:
        """A value, then each value that it was derived from without a copy."""
        chain = [value]
        while value.op.aliases and value.inputs:
            tensor, source = value(), value.inputs[0]()
            if source is not None:
                is_copy = private.storage_of(source) != storage
            else:
                is_copy = tensor is not None and private.base_of(tensor) is None and value.op.name not in DETACHERS
            if is_copy:
                break
            value = value.inputs[0]
            chain.append(value)
        return tuple(chain)
