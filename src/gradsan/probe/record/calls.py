"""Records the calls that compute something."""

from typing import Any

from torch import Tensor, is_grad_enabled

from gradsan.history.log import PAGE_SIZE
from gradsan.history.values import RETURNED_BY, Stack, Value
from gradsan.probe import private
from gradsan.probe.part import Part
from gradsan.probe.private import is_any_autocast_on
from gradsan.probe.sequences import next_sequence
from gradsan.probe.state.tensors import PLAIN, setup_of, shared_setup, tensors_in
from gradsan.torchfacts.operators import Op, Role

_COMPUTE = Role.COMPUTE
# These can give a tensor and an array the same memory.
_WRAPPING = frozenset({"as_tensor", "asarray", "frombuffer"})
_SHARING = frozenset({"numpy", "__array__"})
# Each result is one argument, in a shape that the others decide.
_ONE_FOR_EACH = frozenset({"broadcast_tensors", "meshgrid", "atleast_1d", "atleast_2d", "atleast_3d"})
_NOT_TENSORS = frozenset({int, float, bool, str, slice, type(None), type(...)})


def paired(inputs: tuple[Value, ...], index: int, count: int) -> tuple[Value, ...]:
    """What one result of a `_foreach_` function is made of: an item of each list, and any single tensor after them.

    Giving each result all inputs would make clipping quadratic in the number of parameters.
    """
    listed = len(inputs) - len(inputs) % count
    return inputs[index:listed:count] + inputs[listed:]


class Calls(Part):
    def after(self, op: Op, args: Any, kwargs: Any, result: Any, first: int, stack: Stack) -> None:
        """The hot path: the common case repeats `Tensors.note` inline, which saves a third of its time."""
        history = self.history
        values = history.values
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
                    source = self.tensors.adopt(arg, stack)
                if source.marks is not None:
                    is_marked = True
                inputs.append(source)
            elif kind not in _NOT_TENSORS:
                with private.without_overrides():
                    more = self.tensors.values_in((arg,), stack)
                inputs += more
                is_marked = is_marked or any(source.marks for source in more)
        last = next_sequence()
        training = kwargs["training"] is True if kwargs and "training" in kwargs else None
        if type(result) is not Tensor or first == last or is_marked:
            self._after_unusual(op, stack, tuple(inputs), result, first, training)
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
        is_plain = training is None and not is_any_autocast_on()
        value.setup = shared_setup(result.device, result.dtype, None, None) if is_plain else setup_of(result, training)
        value.grad_off = value.leaf = value.marks = None
        page = history.page
        page.append(value)
        if len(page) > PAGE_SIZE:
            history.turn_page()

    def _after_unusual(
        self, op: Op, stack: Stack, inputs: tuple[Value, ...], result: Any, first: int, training: bool | None
    ) -> None:
        """Several results, a subclass, a marked input, or no new node."""
        tensors = self.tensors
        with private.without_overrides():
            results = list(tensors_in((result,)))
            # With a graph, all results share one node, which leads to every input.
            is_paired = op.name.startswith(private.FOREACH) and first == next_sequence()
            is_paired |= op.name in _ONE_FOR_EACH and len(inputs) == len(results)
            for index, tensor in enumerate(results):
                same = tensors.known(tensor)
                if same is not None:
                    RETURNED_BY.put(same, (op, stack))
                    continue
                sources = paired(inputs, index, len(results)) if is_paired else inputs
                value = tensors.note(tensor, op, stack, sources, first)
                if training is not None:
                    value.setup = setup_of(tensor, training)
                if not is_grad_enabled():
                    value.grad_off = self.threads.current.grad_off
                    # A view made under no_grad claims to require grad, but has no graph.
                    value.tracked = value.tracked and not op.aliases
                if value.tracked and value.first == value.last and private.base_of(tensor) is None and tensor.is_leaf:
                    value.leaf = tensors.leaf_of(tensor, stack)
                if not value.tracked:
                    self.sensors.computed_without_graph(value)
                if op.name in _WRAPPING and not inputs:
                    self.sensors.shared_with_array(value)
            if first < next_sequence() and any(source.marks for source in inputs):
                self.sensors.added_to_graph(inputs, stack)

    def show(self, op: Op, args: Any, kwargs: Any, result: Any) -> None:
        """Let sensors see the arguments of a call that has just been recorded."""
        value = self.tensors.known(result[0] if isinstance(result, tuple) and result else result)
        if value is None:
            return
        if send := self.sensors.watchers.get(op.name):
            with private.without_overrides():
                send(op.name, value, args, kwargs)
        if self.tier.follow is not None:
            self.guard.run(self.tier.follow, value, args, kwargs)

    def _escape(self, op: Op, args: Any, stack: Stack) -> None:
        with private.without_overrides():
            if inputs := self.tensors.values_in(args[:1], stack):
                escape = self.tensors.unlisted(inputs[0](), op, stack, inputs)
                self.history.escapes.append(escape)
                if op.name in _SHARING:
                    self.sensors.shared_with_array(escape)
