"""Runs the compiled regions of a pass again, eagerly and on copies, once a NaN or Inf has shown in it."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from gradsan.common.muting import muted_warnings
from gradsan.history.log import History
from gradsan.history.values import Handle, Stack, Value
from gradsan.numerics.isolation import random_state_kept
from gradsan.probe import private, sequences
from gradsan.probe.compiled.plan import Call, Plan, Slot
from gradsan.probe.compiled.rerun import Rerun
from gradsan.probe.compiled.splice import Run, Splice
from gradsan.probe.state.tensors import PLAIN, size_of, tensors_in
from gradsan.probe.state.threads import Threads

# A batch that nothing else holds is gone after backward, so small ones are copied.
_LARGEST_COPY, _MOST_BYTES = 1 << 18, 2_000_000
_MOST_RUNS = 256


@dataclass(eq=False, slots=True)
class Ran:
    """One run of a graph that made autograd nodes."""

    plan: Plan
    stack: Stack
    # A `Handle` for each tensor, and the rest as it is.
    args: list[Any]
    # By position: the version of each tensor of the batch and of one parameter, and a copy of the small ones.
    versions: dict[int, int]
    copies: dict[int, Any]
    step: int
    clock: int
    first: int
    last: int = 0


@dataclass(eq=False)
class Replayed:
    inputs: dict[Slot, Any]
    results: dict[Slot, Any]
    outputs: list[Any]
    # What the inputs that require grad were made from.
    leaves: list[Any]
    # The range of the autograd nodes that each call made.
    nodes: dict[Call, tuple[int, int]]


@dataclass(eq=False)
class Replays:
    history: History
    splice: Splice
    threads: Threads
    _runs: deque[Ran] = field(default_factory=lambda: deque(maxlen=_MOST_RUNS))
    _bytes: int = 0

    def before(self, plan: Plan, args: Sequence[Any], stack: Stack) -> Ran:
        step, runs = self.history.step, self._runs
        # What a pass has shown may be read only in the next step.
        while runs and runs[0].step < step - 1:
            runs.popleft()
        if runs and runs[-1].step != step:
            self._bytes = 0
        held = [arg if slot is None else Handle(arg) for slot, arg in zip(plan.inputs, args, strict=True)]
        ran = Ran(plan, stack, held, {}, {}, step, self.history.tick(), sequences.next_sequence())
        if plan.witness is not None:
            ran.versions[plan.witness[0]] = private.version_of(args[plan.witness[0]])
        for at in plan.batch if plan.copy is not None and private.may_read_values() else ():
            ran.versions[at], size = private.version_of(args[at]), size_of(args[at])
            if size <= _LARGEST_COPY and self._bytes < _MOST_BYTES:
                ran.copies[at], self._bytes = args[at].detach().clone(), self._bytes + size
        return ran

    def after(self, ran: Ran) -> None:
        ran.last = sequences.next_sequence()
        self._runs.append(ran)

    def run_of(self, sequence: int) -> Ran | None:
        """The run that made a node."""
        return next((ran for ran in self._runs.copy() if ran.first <= sequence < ran.last), None)

    @contextmanager
    def replaying(self, ran: Ran) -> Iterator[Replayed | None]:
        """Gives None if the run cannot be repeated. The block may differentiate the outputs."""
        with ExitStack() as stack:
            stack.enter_context(self.threads.checking())
            stack.enter_context(private.without_dispatch())
            inputs, replayed = self._inputs(ran), None
            if ran.plan.copy is not None and inputs is not None:
                stack.enter_context(random_state_kept({tensor.device for tensor in tensors_in(inputs)}))
                stack.enter_context(muted_warnings())
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                # Eager code needs more memory, and refuses more.
                with suppress(RuntimeError):
                    replayed = _replay(ran.plan, Rerun(ran.plan.copy), inputs)
            yield replayed

    def makers(self, ran: Ran, replayed: Replayed) -> dict[int, Value]:
        """Log a replay. Returns the call behind each of its nodes."""
        for slot, handle in zip(ran.plan.inputs, ran.args, strict=True):
            if slot is not None and (given := handle()) is not None:
                self.splice.stand_in(replayed.inputs[slot], given, ran.stack)
        run = Run(ran.plan, ran.stack, replayed.inputs | replayed.results, nodes=replayed.nodes)
        logged = self.splice.log(run, ran.plan.calls)
        return {number: value for value in logged for number in range(value.first, value.last)}

    def results_of(self, ran: Ran) -> dict[Slot, Any]:
        """The tensors inside a run, as a replay gives them."""
        with self.replaying(ran) as replayed:
            return {slot: tensor.detach() for slot, tensor in replayed.results.items()} if replayed else {}

    def _inputs(self, ran: Ran) -> list[Any] | None:
        """None if they are gone, or have changed."""
        # A fused optimizer raises no version.
        updated = (leaf for each in self.history.updates if each.clock > ran.clock for leaf in each.optimizer.leaves)
        if not {id(leaf.tensor()) for leaf in updated}.isdisjoint(id(x()) for x in ran.args if type(x) is Handle):
            return None
        inputs = []
        arg: Any
        for at, arg in enumerate(ran.args):
            if type(arg) is Handle:
                arg = ran.copies.get(at, arg())
                if type(arg) not in PLAIN:
                    return None
                if at not in ran.copies and ran.versions.get(at) not in (None, private.version_of(arg)):
                    return None
                arg = arg.detach().requires_grad_(at in ran.plan.tracked)
            inputs.append(arg)
        return inputs


def _replay(plan: Plan, rerun: Rerun, inputs: list[Any]) -> Replayed:
    leaves = [tensor for tensor in tensors_in(inputs) if tensor.requires_grad]
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        for device in {tensor.device.type for tensor in tensors_in(inputs)}:
            dtype = plan.autocast.get(device)
            stack.enter_context(torch.autocast(device, dtype, dtype is not None, cache_enabled=False))
        # What is written to must be neither a leaf nor the program's memory.
        inputs = [each.clone() if at in plan.written else each for at, each in enumerate(inputs)]
        outputs = list(tensors_in((rerun.run(*inputs),)))
    results: dict[Slot, Any] = {}
    for call in plan.calls:
        if len(tensors := list(tensors_in(rerun.results[call.name][:1]))) == len(call.results):
            results |= {result.slot: tensor for result, tensor in zip(call.results, tensors, strict=True)}
    given = {slot: tensor for slot, tensor in zip(plan.inputs, inputs, strict=True) if slot is not None}
    return Replayed(given, results, outputs, leaves, {call: rerun.results[call.name][1:] for call in plan.calls})
