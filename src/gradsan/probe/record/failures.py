"""Gathers the evidence when PyTorch raises."""

import sys
from types import FrameType
from typing import TYPE_CHECKING, Any

from gradsan.history.events import Backward
from gradsan.history.failures import Failure, Function, Operand
from gradsan.history.log import Recent
from gradsan.history.stacks import Stack
from gradsan.probe import private
from gradsan.probe.hooks.functions import describe_function
from gradsan.probe.python.tracebacks import chain_of, traceback_of
from gradsan.probe.record.postmortem import add_graph
from gradsan.probe.record.writes import Pending
from gradsan.probe.state.tensors import describe, tensors_in
from gradsan.torchfacts.errors import ErrorKind, kinds_in

if TYPE_CHECKING:
    from gradsan.probe.core import Probe

# Several threads may be failing at once.
_ERRORS_KEPT = 32


class Failures:
    def __init__(self, probe: "Probe") -> None:
        self._probe = probe
        # Errors go by their id and a clock, since ids are reused.
        self._explained = Recent[tuple[int, int]](_ERRORS_KEPT)
        self._raisers = Recent[tuple[int, int, Function]](_ERRORS_KEPT)
        self._missing_grad: Failure | None = None

    def _is_news(self, error: BaseException, began: int, *, in_backward: bool = False) -> bool:
        """An error passes several hooks on its way out. The innermost explains it."""
        if any(identity == id(error) and clock > began for identity, clock in self._explained):
            return False
        if not self._probe.listener.concerns(error, in_backward=in_backward):
            return False
        self._explained.append((id(error), self._probe.history.tick()))
        return True

    def _start(self, error: BaseException, operands: Any = (), frame: FrameType | None = None) -> Failure:
        probe = self._probe
        frame = frame or sys._getframe()
        failure = Failure(
            type(error).__name__, str(error), kinds_in(str(error)), probe.stacks.above(frame), probe.history.step
        )
        failure.raised_at = probe.stacks.of_error(error, frame)
        failure.operands = [self._operand(tensor, failure.stack) for tensor in tensors_in(operands)]
        return failure

    def _operand(self, tensor: Any, stack: Stack) -> Operand:
        tensors = self._probe.tensors
        operand = Operand(tensors.value_of(tensor, stack), private.storage_of(tensor), describe(tensor))
        operand.is_inference = tensor.is_inference()
        base = private.base_of(tensor)
        operand.base = tensors.value_of(base, stack) if base is not None else None
        try:
            operand.is_leaf = tensor.is_leaf
        except RuntimeError:
            operand.is_leaf = None
        return operand

    def in_call(
        self, error: BaseException, args: Any, kwargs: Any, pending: Pending | None, frame: FrameType | None
    ) -> None:
        # Only a call that ran Python code, such as `backward`, can have met another hook.
        is_direct = all(entry.tb_frame.f_globals.get("__name__") != "torch.autograd" for entry in traceback_of(error))
        if self._is_news(error, self._probe.history.tick() if is_direct else 0):
            targets = [tensor for tensor, _ in pending or ()]
            failure = self._start(error, (*targets, *args, *kwargs.values()), frame)
            failure.write = pending[0][1] if pending else None
            self._probe.listener.failed(error, failure)

    def in_function(self, error: BaseException, kind: Any, args: Any, began: int) -> None:
        if self._is_news(error, began):
            failure = self._start(error, args)
            failure.function, failure.began = describe_function(kind, self._probe.stacks), began
            self._probe.listener.failed(error, failure)

    def note_raising_function(self, error: BaseException, kind: Any) -> None:
        self._raisers.append((id(error), self._probe.history.tick(), describe_function(kind, self._probe.stacks)))

    def in_backward(self, error: BaseException, backward: Backward, roots: Any, inputs: Any) -> None:
        if self._is_news(error, backward.clock, in_backward=True):
            failure = self._start(error, (*roots, *inputs))
            failure.backward, failure.stack = backward, backward.stack
            raisers = (
                each for identity, clock, each in self._raisers if identity == id(error) and clock > backward.clock
            )
            failure.function = next(raisers, None)
            failure.recent_functions = self._probe.functions.differentiated()
            add_graph(self._probe, failure, roots, inputs)
            self._probe.checkpoints.add_evidence(failure, error)
            self._probe.replicas.add_evidence(failure)
            self._probe.listener.failed(error, failure)

    def elsewhere(self, error: BaseException, operands: Any = ()) -> None:
        """For an error from PyTorch's Python code."""
        if self._is_news(error, self._probe.history.tick()):
            failure = self._start(error, operands)
            self._probe.replicas.add_evidence(failure)
            self._probe.listener.failed(error, failure)

    def note_missing_grad(self, tensor: Any, frame: FrameType | None) -> None:
        probe = self._probe
        if frame is not None and probe.stacks.entry(frame).is_user and not tensor.retains_grad:
            stack = probe.stacks.above(frame)
            failure = Failure(
                "",
                "",
                {ErrorKind.NON_LEAF_GRAD_READ: ()},
                stack,
                probe.history.step,
                operands=[self._operand(tensor, stack)],
            )
            self._missing_grad = failure

    def uncaught(self, error: BaseException) -> None:
        """For an error that ends the program, and that no hook saw being raised."""
        probe, missing = self._probe, self._missing_grad
        raised_at = probe.stacks.of_error(error)
        if missing is not None and missing.step == probe.history.step and ErrorKind.NONE_USED.search(str(error)):
            if {entry.code for entry in raised_at} & {entry.code for entry in missing.stack[:2]}:
                missing.raised_at = raised_at
                probe.listener.failed(error, missing)
        elif probe.listener.concerns(error) and not _is_from_other_process(error):
            failure = Failure(
                type(error).__name__, str(error), kinds_in(str(error)), raised_at, probe.history.step, raised_at
            )
            probe.listener.failed(error, failure)


def _is_from_other_process(error: BaseException) -> bool:
    """Such an error quotes a traceback, and was explained where it happened."""
    return any(ErrorKind.FROM_OTHER_PROCESS.search(str(link)) for link in chain_of(error))
