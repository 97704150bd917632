"""Gathers the evidence when autograd raises while a graph is compiled.

The compiler's stand-ins have a real autograd graph, with saved tensors and versions, so nothing has to run again.
"""

from dataclasses import dataclass
from typing import Any

from gradsan.history.failures import Failure
from gradsan.history.values import Backward, Stack
from gradsan.probe import sequences
from gradsan.probe.compiled.plan import Call
from gradsan.probe.compiled.splice import Run, Splice
from gradsan.probe.compiled.tracing import Planner
from gradsan.probe.part import Part
from gradsan.probe.record.failures import Failures
from gradsan.probe.record.postmortem import Postmortem
from gradsan.probe.state.functions import Functions
from gradsan.probe.state.stacks import joined
from gradsan.torchfacts.errors import ErrorKind

# These speak of the backward pass that the compiler runs, and not of one in the program.
_OF_THE_COMPILER = {ErrorKind.NO_GRAPH, ErrorKind.GRAPH_FREED, ErrorKind.INPUT_UNUSED}


@dataclass(eq=False)
class Refusals(Part):
    failures: Failures
    functions: Functions
    postmortem: Postmortem
    splice: Splice

    def explain(self, error: BaseException, planner: Planner, node: Any, stack: Stack) -> None:
        """`node` is the one whose forward raised. Without it, the whole graph's backward did."""
        failure = self.failures.in_compiler(error, stack)
        if failure is None:
            return
        plan = planner.plan
        for slot, given in self.splice.start(plan, stack, planner.given).tensors.items():
            self.splice.stand_in(planner.examples[slot], given, stack)
        calls = plan.calls
        nodes = {call: (call.first, call.last) for call in calls}
        run = Run(plan, stack, dict(planner.examples), nodes=nodes, is_trace=True)
        refused = next((call for call in reversed(calls) if node is not None and call.name.endswith(node.name)), None)
        self.splice.log(run, calls[: calls.index(refused)] if refused else calls)
        if refused is not None:
            self._add_call(failure, run, refused)
        elif node is None:
            self._add_backward(failure, run)
        self.failures.announce(error, failure)

    def _add_call(self, failure: Failure, run: Run, call: Call) -> None:
        failure.stack = failure.raised_at = joined(call.stack, run.stack)
        slots = dict.fromkeys([*(target.slot for target in call.targets), *call.inputs])
        failure.operands = [self.failures.operand(run.tensors[slot], failure.stack) for slot in slots]
        if call.targets:
            failure.write = self.splice.describe(run, call, call.targets[0], failure.stack)

    def _add_backward(self, failure: Failure, run: Run) -> None:
        roots = [run.tensors[slot] for slot in run.plan.outputs if slot is not None and run.tensors[slot].requires_grad]
        history, values = self.history, self.tensors.values_in(roots, run.stack)
        backward = Backward(run.stack, values, True, False, sequences.next_sequence(), history.tick(), history.step)
        failure.backward, backward.is_close = backward, True
        self.postmortem.add_graph(failure, backward, roots, ())
        failure.kinds = {kind: details for kind, details in failure.kinds.items() if kind not in _OF_THE_COMPILER}
        applied = {call.function for call in run.plan.calls if call.function}
        # The compiler runs each Function under a name of its own, so the message does not tell several apart.
        if ErrorKind.FUNCTION_RETURNED in failure.kinds and len(applied) == 1 and failure.graph:
            function = failure.graph[0].function = self.functions.describe(applied.pop())
            failure.kinds = {**failure.kinds, ErrorKind.FUNCTION_RETURNED: (function.name,)}
