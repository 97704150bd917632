"""Reads a graph while Dynamo traces it, and makes a plan of it."""

import inspect
import operator
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx.node import map_aggregate, map_arg

from gradsan.history.values import Handle, Stack, StackEntry
from gradsan.probe import private, private_compiler, sequences
from gradsan.probe.compiled.ops import as_call
from gradsan.probe.compiled.plan import Call, Plan, Result, Slot, Target
from gradsan.probe.compiled.rerun import copy_of
from gradsan.probe.private_compiler import example_of, hint_of
from gradsan.probe.record.ops import written_arguments
from gradsan.probe.state.stacks import Stacks
from gradsan.probe.state.tensors import setup_of, tensors_in
from gradsan.torchfacts.modes import MODAL
from gradsan.torchfacts.operators import WRITING_KEYWORDS, Op, Role

# For a size that depends on data.
_SOME = 2


@dataclass(eq=False)
class Traced:
    """What was true when a node was made. Its example values show only how they end up, after all writes."""

    stack: Stack
    caller: StackEntry | None
    modules: tuple[weakref.ref[Any], ...]
    optimizer: Any
    has_grad: bool
    first: int
    last: int
    # By the id of each stand-in.
    results: dict[int, tuple[tuple[int, ...], bool, Any]] = field(default_factory=dict)
    versions: dict[int, tuple[int, int]] = field(default_factory=dict)


def _shape_of(tensor: Any) -> tuple[int, ...]:
    hints = () if tensor.is_nested else map(hint_of, tensor.shape)
    return tuple(_SOME if size is None else size for size in hints)


class Trace:
    """One run of the compiler. It holds the compiler's stand-ins, so drop it when that ends."""

    def __init__(self, stacks: Stacks) -> None:
        self._stacks = stacks
        self.nodes: dict[Any, Traced] = {}

    def made(self, tracer: Any, node: Any) -> None:
        frames = list(private_compiler.traced_frames(tracer))
        entries = [self._stacks.entry_at(frame.code, frame.position, frame.module) for frame in frames]
        owners = {id(frame.owner): frame.owner for frame in frames}.values()
        modules = tuple(weakref.ref(owner) for owner in owners if issubclass(type(owner), torch.nn.Module))
        optimizer = next((owner for owner in owners if issubclass(type(owner), torch.optim.Optimizer)), None)
        stack, sequence = tuple(entry for entry in entries if entry.is_user), sequences.next_sequence()
        self.nodes[node] = Traced(stack, entries[0], modules, optimizer, torch.is_grad_enabled(), sequence, sequence)

    def running(self, node: Any, args: Any, kwargs: Any) -> None:
        if traced := self.nodes.get(node):
            traced.first = sequences.next_sequence()
            for tensor in tensors_in((*args, *kwargs.values())):
                traced.versions[id(tensor)] = private.storage_of(tensor), private.version_of(tensor)

    def ran(self, node: Any, result: Any) -> None:
        if traced := self.nodes.get(node):
            traced.last = sequences.next_sequence()
            for tensor in tensors_in((result,)):
                traced.results[id(tensor)] = _shape_of(tensor), tensor.requires_grad, setup_of(tensor)


class Planner:
    """Makes the plan of one graph, which may be unfinished."""

    def __init__(self, trace: Trace, output: Any, graph: Any) -> None:
        self._trace, self._output = trace, output
        self.plan = Plan()
        # The compiler's stand-in for each slot, and the slot of each stand-in by its id.
        self.examples: dict[Slot, Any] = {}
        self._slots: dict[int, Slot] = {}
        self._tracked: dict[Slot, bool] = {}
        self.given: list[Any] = []
        for node in graph.nodes:
            if node.op == "placeholder":
                self._add_input(node)
        self.plan.outputs = [self._slot_of(each) for each in self._add_calls(graph, "")]

    def prepare_replays(self, graph: Any) -> None:
        """For a finished graph, in the state in which it will be called."""
        plan = self.plan
        plan.makes_nodes = any(self._tracked[slot] for slot in plan.outputs if slot)
        plan.copy = copy_of(graph, self._output) if plan.makes_nodes else None
        given = {at: x for at, x in enumerate(self.given) if plan.inputs[at] and isinstance(x, torch.Tensor)}
        written = {target.slot.aliases[-1] for call in plan.calls for target in call.targets}
        plan.tracked = frozenset(at for at, tensor in given.items() if tensor.requires_grad)
        plan.batch = tuple(
            at for at, x in given.items() if type(x) is torch.Tensor and not private_compiler.is_static(x)
        )
        # Batch norm writes to its buffers without saying so.
        buffers = {at for at, x in given.items() if not isinstance(x, torch.nn.Parameter) and not x.requires_grad}
        plan.written = frozenset(at for at in given if plan.inputs[at] in written or at in buffers)
        plan.autocast = {x.device.type: setup_of(x).autocast for x in given.values() if setup_of(x).autocast}

    def _add_input(self, node: Any) -> None:
        given, plan = private_compiler.given_to(node), self.plan
        if plan.witness is None and isinstance(given, torch.nn.Parameter):
            plan.witness = len(plan.inputs), Handle(given)
        self.given.append(given)
        plan.inputs.append(self._slot_of(example_of(node)))

    def _slot_of(self, example: Any, source: Slot | None = None, shape: Any = None) -> Slot | None:
        if not isinstance(example, torch.Tensor):
            return None
        if id(example) not in self._slots:
            slot = Slot(_shape_of(example) if shape is None else shape, example.dtype, source)
            self._slots[id(example)], self.examples[slot] = slot, example
            self._tracked[slot] = example.requires_grad
        return self._slots[id(example)]

    def _add_calls(self, graph: Any, prefix: str) -> list[Any]:
        """Returns the examples of its outputs."""
        for node in graph.nodes:
            if node.op == "output":
                outputs = map_arg(node.args[0], example_of)
                return list(outputs) if isinstance(outputs, list | tuple) else [outputs]
            if node.op == "get_attr":
                held = private_compiler.attribute_of(self._output, node.target)
                if isinstance(held, torch.Tensor) and (slot := self._slot_of(example_of(node))):
                    self.plan.constants[slot] = Handle(held)
            elif getattr(node.target, "__name__", "") in private_compiler.BLOCKS:
                self._add_block(node, prefix)
            elif node.op != "placeholder" and not self._picks(node):
                self._add_call(node, prefix)
        return []

    def _picks(self, node: Any) -> bool:
        """Whether it only takes one of a call's several results."""
        whole = map_arg(node.args[0], example_of) if node.target is operator.getitem else None
        if not isinstance(whole, list | tuple):
            return False
        self._bind([example_of(node)], [whole[node.args[1]]] if type(node.args[1]) is int else [None])
        return True

    def _add_block(self, node: Any, prefix: str) -> None:
        body = private_compiler.attribute_of(self._output, node.args[0].target).graph
        placeholders = [example_of(each) for each in body.nodes if each.op == "placeholder"]
        self._bind(placeholders, map_arg(node.args[1:], example_of))
        self._bind(example_of(node) or (), self._add_calls(body, f"{prefix}{node.name}."))

    def _bind(self, examples: Iterable[Any], known: Iterable[Any]) -> None:
        for example, other in zip(examples, known, strict=False):
            if isinstance(example, torch.Tensor) and (slot := self._slot_of(other)):
                self._slots[id(example)] = slot

    def _add_call(self, node: Any, prefix: str) -> None:
        traced = self._trace.nodes.get(node) or Traced((), None, (), None, True, 0, 0)
        args, kwargs = map_arg((node.args, node.kwargs), example_of)
        op, args, kwargs = as_call(node.target, tuple(args), dict(kwargs))
        if op.role in (Role.IGNORE, Role.PROPERTY, Role.ESCAPE):
            return
        is_write = op.role is Role.WRITE or not WRITING_KEYWORDS.isdisjoint(kwargs)
        written = list(tensors_in(written_arguments(op, node.target, args, kwargs))) if is_write else []
        if traced.optimizer is not None and any(isinstance(each, torch.nn.Parameter) for each in written):
            self.plan.optimizer = weakref.ref(traced.optimizer)
        read = {Role.CREATE: (), Role.CONVERT: args[:1]}.get(op.role, (*args, *kwargs.values()))
        inputs = tuple(filter(None, map(self._slot_of, tensors_in(read))))
        args, kwargs = map_aggregate((args, kwargs), self._plain)
        facts = traced.has_grad, traced.first, traced.last, traced.modules
        call = Call(prefix + node.name, op, traced.stack, traced.caller, args, dict(kwargs), inputs, *facts)
        if op.name == private_compiler.APPLY:
            call.function = self._function_of(node, traced)
            call.op = Op(f"{getattr(call.function, '__name__', 'Function')}.apply")
        if written:
            call.targets = tuple(self._target(each, call, traced) for each in written)
        else:
            new = (each for each in tensors_in((example_of(node),)) if id(each) not in self._slots)
            call.results = tuple(self._result(each, call, traced) for each in new)
        # PyTorch's own optimizers hold no surprises.
        is_builtin = type(traced.optimizer).__module__.startswith(torch.optim.__name__)
        if not is_builtin and (call.targets or call.results or op.name in MODAL or "example_value" not in node.meta):
            self.plan.calls.append(call)

    def _function_of(self, node: Any, traced: Traced) -> Any:
        """The class whose forward was traced into the node's first argument."""
        body = private_compiler.attribute_of(self._output, node.args[0].target).graph
        stacks = (each.stack for each in map(self._trace.nodes.get, body.nodes) if each)
        codes = {stack[-1 - len(traced.stack)].code for stack in stacks if len(stack) > len(traced.stack)}
        kinds = torch.autograd.Function.__subclasses__()
        return next((kind for kind in kinds if getattr(inspect.unwrap(kind.forward), "__code__", 0) in codes), None)

    def _plain(self, argument: Any) -> Any:
        argument = hint_of(argument)
        return self._slot_of(argument) or (argument if isinstance(argument, int | float | str | torch.dtype) else None)

    def _result(self, example: Any, call: Call, traced: Traced) -> Result:
        shape, tracked, setup = traced.results.get(id(example)) or (None, example.requires_grad, setup_of(example))
        source = call.inputs[0] if call.op.aliases and call.inputs else None
        is_alias = source is not None and private.storage_of(example) == private.storage_of(self.examples[source])
        slot = self._slot_of(example, source if is_alias else None, shape)
        assert slot is not None
        # A view made under no_grad claims to require grad, but has no graph.
        tracked = self._tracked[slot] = tracked and (call.has_grad or not call.op.aliases)
        return Result(slot, tracked, setup if call.training is None else replace(setup, training=call.training))

    def _target(self, example: Any, call: Call, traced: Traced) -> Target:
        slot = self._slot_of(example)
        assert slot is not None
        gains_graph = call.has_grad and any(self._tracked[each] for each in call.inputs)
        for alias in slot.aliases:
            # What is written through a detached alias gives its source no graph.
            self._tracked[alias] |= gains_graph and self.examples[alias].requires_grad
        storage, version = traced.versions.get(id(example), (0, 0))
        return Target(slot, storage, version, tuple(self._tracked[alias] for alias in slot.aliases))
