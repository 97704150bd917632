"""Logs the calls of a compiled graph in the history, as if they had run eagerly.

The tensors inside a graph never exist, so meta tensors of their shapes stand in for them while they are logged.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx.node import map_aggregate

from gradsan.history.events import Write
from gradsan.history.values import COMPILED_IN, COMPILED_REGION, Stack, Value
from gradsan.probe import private
from gradsan.probe.compiled.plan import Call, Plan, Slot, Target
from gradsan.probe.part import Part
from gradsan.probe.record.calls import paired
from gradsan.probe.record.writes import Writes
from gradsan.probe.state.modules import RunningModules
from gradsan.probe.state.stacks import joined

_MOST_CALLERS = 256


@dataclass(eq=False)
class Run:
    """One run of a graph."""

    plan: Plan
    # The user's frames outside the compiled function.
    stack: Stack
    tensors: dict[Slot, Any]
    # Whether its tensors are the compiler's own stand-ins, with the nodes and versions of the trace.
    is_trace: bool = False
    # The versions of the inputs before it ran.
    versions: dict[Slot, int] | None = None


@dataclass(eq=False)
class Splice(Part):
    modules: RunningModules
    writes: Writes

    def start(self, plan: Plan, stack: Stack, args: Sequence[Any]) -> Run:
        """Before the graph runs, which may write to its inputs."""
        tensors = {slot: given for slot, given in zip(plan.inputs, args, strict=True) if slot is not None}
        tensors |= {slot: held for slot, handle in plan.constants.items() if (held := handle()) is not None}
        tensors = {slot: tensor for slot, tensor in tensors.items() if isinstance(tensor, torch.Tensor)}
        self.tensors.values_in(tensors.values(), stack)
        return Run(plan, stack, tensors, versions={slot: private.version_of(t) for slot, t in tensors.items()})

    def finish(self, run: Run, outputs: Sequence[Any], first: int, is_own: bool) -> Value:
        """Returns the value that stands for the whole region. `is_own` if it ran for the modules that were traced."""
        inputs = self.tensors.values_in(run.tensors.values(), run.stack)
        results = {slot: tensor for slot, tensor in zip(run.plan.outputs, outputs, strict=False) if slot is not None}
        run.tensors = results | run.tensors
        self.log(run, run.plan.calls, is_own)
        region = self.tensors.unlisted(_meta(Slot((), torch.float32)), COMPILED_REGION, run.stack, ())
        # Its nodes belong to the outputs, which the rest of the graph leads to.
        self.history.page.pop()
        region.inputs = inputs
        for value in self.tensors.values_in(results.values(), run.stack):
            if value.tracked and value.leaf is None:
                region.first, region.last = value.first, value.last = first, private.next_sequence()
                COMPILED_IN.put(value, region)
        if first < private.next_sequence() and any(source.marks for source in inputs):
            self.sensors.added_to_graph(inputs, run.stack)
        return region

    def log(self, run: Run, calls: Iterable[Call], is_own: bool) -> None:
        had_grad, stacks = torch.is_grad_enabled(), self.stacks_of(run)
        try:
            for call, stack in zip(calls, stacks, strict=False):
                torch.set_grad_enabled(call.has_grad) if call.has_grad != torch.is_grad_enabled() else None
                self.modules.inlined = call.modules if is_own else ()
                values = self._write(run, call, stack) if call.targets else self._compute(run, call, stack)
                if values and (send := self.sensors.watchers.get(call.op.name)):
                    args, kwargs = map_aggregate((call.args, call.kwargs), lambda each: _tensor_for(each, run))
                    send(call.op.name, values[0], args, kwargs)
        finally:
            self.modules.inlined = None
            torch.set_grad_enabled(had_grad)

    def stacks_of(self, run: Run) -> list[Stack]:
        known = run.plan.stacks
        if run.stack not in known:
            if len(known) > _MOST_CALLERS:
                known.clear()
            known[run.stack] = [joined(call.stack, run.stack) for call in run.plan.calls]
        return known[run.stack]

    def inputs_of(self, run: Run, slots: Iterable[Slot], stack: Stack) -> tuple[Value, ...]:
        return self.tensors.values_in([_tensor_for(slot, run) for slot in slots], stack)

    def _compute(self, run: Run, call: Call, stack: Stack) -> list[Value]:
        inputs, values = self.inputs_of(run, call.inputs, stack), []
        is_paired = call.op.name.startswith(private.FOREACH) and call.first == call.last
        for index, result in enumerate(call.results):
            sources = paired(inputs, index, len(call.results)) if is_paired else inputs
            value = self.tensors.note(_tensor_for(result.slot, run), call.op, stack, sources)
            value.tracked, value.setup = result.tracked, result.setup
            if run.is_trace:
                value.first, value.last = call.first, call.last
            if not call.has_grad:
                value.grad_off = self.threads.current.grad_off
            if not value.tracked:
                self.sensors.computed_without_graph(value)
            values.append(value)
        return values

    def describe(self, run: Run, call: Call, target: Target, stack: Stack) -> Write:
        base = target.slot.aliases[-1]
        if run.is_trace:
            storage, version, sequence = target.storage, target.version, call.last
        else:
            version, sequence = (run.versions or {}).get(base, 0), private.next_sequence()
            storage = private.storage_of(run.tensors[base]) if base in (run.versions or ()) else 0
        write = Write(call.op.name, stack, None, storage, version, sequence, self.history.tick(), self.history.step)
        *inner, outermost = self.inputs_of(run, target.slot.aliases, stack)
        write.aliases = (*inner, *self.tensors.aliases_of(outermost, private.storage_of(outermost())))
        write.caller = call.caller
        self.writes.in_module(write, next(iter(self.modules.now()), None))
        return write

    def _write(self, run: Run, call: Call, stack: Stack) -> list[Value]:
        written = [target.slot for target in call.targets]
        others = self.inputs_of(run, [slot for slot in call.inputs if slot not in written], stack)
        is_paired = call.op.name.startswith(private.FOREACH)
        for index, target in enumerate(call.targets):
            write, base = self.describe(run, call, target, stack), run.tensors[target.slot.aliases[-1]]
            sources = others[index :: len(written)] if is_paired else others
            # The compiler turns writes to its own tensors into copies, so only those to its inputs happen.
            if write.storage:
                write.bumped_version = run.is_trace or private.version_of(base) != write.version
                self.history.writes.append(write)
            if write.storage and not run.is_trace:
                self.sensors.written(write, sources)
            self.writes.follow(call.op, write, sources, private.next_sequence())
            for old, tracked in zip(write.aliases, target.tracked, strict=False):
                if (value := self.tensors.known(old())) is not None and value is not old:
                    value.tracked, value.setup = tracked, old.setup
                    value.first, value.last = (call.first, call.last) if run.is_trace else (0, 0)
                    if "training" in call.kwargs:
                        value.setup = replace(old.setup, training=call.kwargs["training"] is True)
        return list(self.inputs_of(run, written[:1], stack))


def _meta(slot: Slot) -> Any:
    return torch.empty(slot.shape, dtype=slot.dtype, device="meta")


def _tensor_for(argument: Any, run: Run) -> Any:
    if type(argument) is not Slot:
        return argument
    if argument not in run.tensors:
        run.tensors[argument] = _meta(argument)
    return run.tensors[argument]
