"""Logs the calls of a compiled graph in the history, as if they had run eagerly.

The tensors inside a graph never exist, so meta tensors of their shapes stand in for them while they are logged.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx.node import map_aggregate

from gradsan.history.events import Write
from gradsan.history.values import COMPILED_IN, COMPILED_REGION, Stack, Value
from gradsan.probe import private, sequences
from gradsan.probe.compiled.plan import Call, Plan, Slot, Target
from gradsan.probe.part import Part
from gradsan.probe.record.calls import paired
from gradsan.probe.record.writes import Writes
from gradsan.probe.state.modules import RunningModules
from gradsan.probe.state.stacks import joined

_MOST_CALLERS = 256
_NOTHING = Slot((), torch.float32)


@dataclass(eq=False)
class Run:
    """One run of a graph."""

    plan: Plan
    # The user's frames outside the compiled function.
    stack: Stack
    tensors: dict[Slot, Any]
    # Whether it is for the modules that were traced, and not for others of their class.
    is_own: bool = True
    # The storage and version of each input, before it ran.
    states: dict[Slot, tuple[int, int]] = field(default_factory=dict)
    # Set for the compiler's trace, or a replay: the autograd nodes of each call. Sensors are not told of such a run.
    nodes: Mapping[Call, tuple[int, int]] | None = None
    # Whether its tensors are the compiler's stand-ins.
    is_trace: bool = False
    # Whether they have values.
    is_readable: bool = False

    def tensor_for(self, argument: Any) -> Any:
        """Any other argument than a slot is left as it is."""
        if type(argument) is not Slot:
            return argument
        if argument not in self.tensors:
            self.tensors[argument] = torch.empty(argument.shape, dtype=argument.dtype, device="meta")
        return self.tensors[argument]

    def stacks(self) -> list[Stack]:
        """That of each call."""
        known = self.plan.stacks
        if self.stack not in known:
            if len(known) > _MOST_CALLERS:
                known.clear()
            known[self.stack] = [joined(call.stack, self.stack) for call in self.plan.calls]
        return known[self.stack]


@dataclass(eq=False)
class Splice(Part):
    modules: RunningModules
    writes: Writes
    has_run: bool = False

    def start(self, plan: Plan, stack: Stack, args: Sequence[Any]) -> Run:
        """Before the graph runs, which may write to its inputs."""
        given = [*zip(plan.inputs, args, strict=True), *((slot, held()) for slot, held in plan.constants.items())]
        tensors = {slot: tensor for slot, tensor in given if slot is not None and isinstance(tensor, torch.Tensor)}
        self.tensors.values_in(tensors.values(), stack)
        self.has_run, is_own = True, plan.witness is None or args[plan.witness[0]] is plan.witness[1]()
        states = {slot: (private.storage_of(t), private.version_of(t)) for slot, t in tensors.items()}
        return Run(plan, stack, tensors, is_own, states)

    def finish(self, run: Run, outputs: Sequence[Any], first: int, last: int, inside: dict[Slot, Any]) -> None:
        """The graph made the nodes from `first` up to `last`. `inside` are its own tensors, if it was replayed."""
        inputs = self.tensors.values_in(run.tensors.values(), run.stack)
        results = {slot: tensor for slot, tensor in zip(run.plan.outputs, outputs, strict=False) if slot is not None}
        run.tensors, run.is_readable = inside | results | run.tensors, bool(inside)
        self.log(run, run.plan.calls)
        region = self.tensors.unlisted(run.tensor_for(_NOTHING), COMPILED_REGION, run.stack, (), tracked=True)
        # Its nodes go by its outputs, which the calls inside lead to.
        region.inputs = inputs
        for tensor in results.values():
            value = self.tensors.value_of(tensor, run.stack)
            if value.tracked and not tensor.requires_grad:
                # The backend has dropped a graph that eager code would have.
                self.tensors.note(tensor, COMPILED_REGION, run.stack, (value,))
            elif value.tracked and value.leaf is None:
                value.first, value.last = first, last
                COMPILED_IN.put(value, region)
        if first < last and any(source.marks for source in inputs):
            self.sensors.added_to_graph(inputs, run.stack)

    def stand_in(self, tensor: Any, given: Any, stack: Stack) -> None:
        """Let a tensor take an input's place: its call, its sources and its leaf."""
        known = self.tensors.value_of(given, stack)
        value = self.tensors.note(tensor, known.op, known.stack, ())
        value.inputs, value.tracked, value.leaf, value.grad_off = (
            known.inputs,
            known.tracked,
            known.leaf,
            known.grad_off,
        )
        value.clock, value.step = known.clock, known.step

    def log(self, run: Run, calls: Iterable[Call]) -> list[Value]:
        """The graph's first calls, or all. Returns their results."""
        logged = []
        try:
            with torch.set_grad_enabled(torch.is_grad_enabled()):
                for call, stack in zip(calls, run.stacks(), strict=False):
                    if call.has_grad != torch.is_grad_enabled():
                        torch.set_grad_enabled(call.has_grad)
                    self.modules.inlined = call.modules if run.is_own else ()
                    values = self._write(run, call, stack) if call.targets else self._compute(run, call, stack)
                    if run.nodes is not None:
                        for value in values:
                            value.first, value.last = run.nodes.get(call, (0, 0))
                    elif (values and run.is_readable) or call.op.name in self.sensors.watchers:
                        # Dropout that is off may hand back its input.
                        for value in values[:1] or self._values_of(run, call.inputs[:1], stack):
                            self._show(run, call, value)
                    logged += values
        finally:
            self.modules.inlined = None
        return logged

    def _show(self, run: Run, call: Call, value: Value) -> None:
        arguments = map_aggregate((call.args, call.kwargs), run.tensor_for)
        if send := self.sensors.watchers.get(call.op.name):
            send(call.op.name, value, *arguments)
        if run.is_readable and self.tier.follow is not None:
            self.guard.run(self.tier.follow, value, *arguments)

    def _values_of(self, run: Run, slots: Iterable[Slot], stack: Stack) -> tuple[Value, ...]:
        return self.tensors.values_in(map(run.tensor_for, slots), stack)

    def _compute(self, run: Run, call: Call, stack: Stack) -> list[Value]:
        inputs, values = self._values_of(run, call.inputs, stack), []
        is_paired = call.op.name.startswith(private.FOREACH) and call.first == call.last
        for index, result in enumerate(call.results):
            sources = paired(inputs, index, len(call.results)) if is_paired else inputs
            value = self.tensors.note(run.tensor_for(result.slot), call.op, stack, sources)
            value.tracked, value.setup = result.tracked, result.setup
            if not call.has_grad:
                value.grad_off = self.threads.current.grad_off
            if not value.tracked and run.nodes is None:
                self.sensors.computed_without_graph(value)
            values.append(value)
        return values

    def describe(self, run: Run, call: Call, target: Target, stack: Stack) -> Write:
        """Its storage is 0 for one of the graph's own tensors: the compiler turns writes to those into copies."""
        storage, version = run.states.get(target.slot.aliases[-1], (0, 0))
        sequence, history = sequences.next_sequence(), self.history
        if run.is_trace:
            storage, version, sequence = target.storage, target.version, call.last
        write = Write(call.op.name, stack, call.caller, storage, version, sequence, history.tick(), history.step)
        *inner, outermost = self._values_of(run, target.slot.aliases, stack)
        write.aliases = (*inner, *self.tensors.aliases_of(outermost, private.storage_of(outermost())))
        self.writes.in_module(write, call.modules[0]() if run.is_own and call.modules else None)
        return write

    def _write(self, run: Run, call: Call, stack: Stack) -> list[Value]:
        written, values = [target.slot for target in call.targets], []
        others = self._values_of(run, [slot for slot in call.inputs if slot not in written], stack)
        for index, target in enumerate(call.targets):
            write = self.describe(run, call, target, stack)
            sources = others[index :: len(written)] if call.op.name.startswith(private.FOREACH) else others
            if write.storage:
                self.history.writes.append(write)
            if write.storage and run.nodes is None:
                write.bumped_version = private.version_of(run.tensors[target.slot.aliases[-1]]) != write.version
                self.sensors.written(write, sources)
            self.writes.follow(call.op, write, sources, sequences.next_sequence())
            for old, tracked in zip(write.aliases, target.tracked, strict=False):
                if (value := self.tensors.known(old())) is not None and value is not old:
                    value.tracked, value.first, value.last = tracked, 0, 0
                    value.setup = replace(old.setup, training=call.training) if call.training is not None else old.setup
                    values.append(value)
        return values
