"""Records the calls that compute something."""

from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor, is_grad_enabled

from gradsan.history.log import PAGE_SIZE
from gradsan.history.stacks import Stack
from gradsan.history.values import Value
from gradsan.probe import private
from gradsan.probe.private import next_sequence
from gradsan.probe.state.tensors import PLAIN, tensors_in
from gradsan.torchfacts.operators import Op, Role

if TYPE_CHECKING:
    from gradsan.probe.core import Probe
    from gradsan.probe.hooks.mode import Mode

_COMPUTE = Role.COMPUTE
# These can give a tensor and an array the same memory.
_WRAPPING = frozenset({"as_tensor", "asarray", "frombuffer"})
_SHARING = frozenset({"numpy", "__array__"})
_NOT_TENSORS = frozenset({int, float, bool, str, slice, type(None), type(...)})


def _paired(inputs: tuple[Value, ...], index: int, count: int) -> tuple[Value, ...]:
    """What one result of a `_foreach_` function is made of: an item of each list, and any single tensor after them.

    Giving each result all inputs would make clipping quadratic in the number of parameters.
    """
    listed = len(inputs) - len(inputs) % count
    return inputs[index:listed:count] + inputs[listed:]


class Calls:
    def __init__(self, probe: "Probe") -> None:
        self._probe = probe
        self._history, self._tensors, self._stacks = probe.history, probe.tensors, probe.stacks

    def after(
        self, mode: "Mode", op: Op, args: Any, kwargs: Any, result: Any, first: int, frame: FrameType | None
    ) -> None:
        """The hot path: the common case repeats `Tensors.note` inline, which saves a third of its time."""
        history = self._history
        values = history.values
        stack = self._stacks.above(frame)
        if op.role is not _COMPUTE:
            if op.role is Role.ESCAPE:
                self._escape(op, args, stack)
                return
            args, kwargs = args[: int(op.role is not Role.CREATE)], None
        inputs = []
        is_marked = False
        for arg in (*args, *kwargs.values()) if kwargs else args:
            kind = type(arg)
            if kind in PLAIN:
                source = values.get(id(arg))
                if source is None or source() is not arg:
                    source = self._tensors.adopt(arg, stack)
                if source.marks is not None:
                    is_marked = True
                inputs.append(source)
            elif kind not in _NOT_TENSORS:
                with private.without_overrides():
                    more = self._tensors.values_in((arg,), stack)
                inputs += more
                is_marked = is_marked or any(source.marks for source in more)
        last = next_sequence()
        if type(result) is not Tensor or first == last or is_marked:
            self._after_unusual(mode, op, stack, tuple(inputs), result, first)
            return
        value = values[id(result)] = Value(result)
        value.op = op
        value.stack = stack
        value.inputs = tuple(inputs)
        # `argmax` of a transposed tensor makes a node too. The program's modes are off the stack here.
        value.tracked = result.requires_grad
        value.first = first
        value.last = last
        value.clock = history.tick()
        value.step = history.step
        value.grad_off = value.leaf = value.marks = None
        page = history.page
        page.append(value)
        if len(page) > PAGE_SIZE:
            history.turn_page()

    def _after_unusual(
        self, mode: "Mode", op: Op, stack: Stack, inputs: tuple[Value, ...], result: Any, first: int
    ) -> None:
        """Several results, a subclass, a marked input, or no new node."""
        tensors = self._tensors
        with private.without_overrides():
            results = list(tensors_in((result,)))
            # With a graph, all results share one node, which leads to every input.
            is_paired = op.name.startswith("_foreach") and first == next_sequence()
            for index, tensor in enumerate(results):
                same = tensors.known(tensor)
                if same is not None:
                    same.mark().returned_by = op, stack
                    continue
                sources = _paired(inputs, index, len(results)) if is_paired else inputs
                value = tensors.note(tensor, op, stack, sources, first)
                if not is_grad_enabled():
                    value.grad_off = mode.grad_switched_off
                    # A view made under no_grad claims to require grad, but has no graph.
                    value.tracked = value.tracked and not op.aliases
                if value.tracked and value.first == value.last and private.base_of(tensor) is None and tensor.is_leaf:
                    value.leaf = tensors.leaf_of(tensor, stack)
                if op.name in _WRAPPING and not inputs:
                    value.mark().shared_at = stack
            if first < next_sequence():
                for source in inputs:
                    if source.marks and source.marks.shared_at and source() is not None:
                        self._probe.overwrites.shared(source(), source.marks.shared_at, stack)

    def _escape(self, op: Op, args: Any, stack: Stack) -> None:
        with private.without_overrides():
            inputs = self._tensors.values_in(args[:1], stack)
            if inputs:
                self._history.escapes.append(self._tensors.unlisted(args[0], op, stack, inputs))
            if inputs and op.name in _SHARING:
                for alias in self._tensors.aliases_of(inputs[0], private.storage_of(args[0])):
                    alias.mark().shared_at = stack
                self._probe.overwrites.shared(args[0], stack, stack)
