"""Gathers the evidence when PyTorch raises."""

import sys
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch

from gradsan.history.failures import Failure, Function, Operand
from gradsan.history.log import Recent
from gradsan.history.values import Backward, Stack
from gradsan.probe import private
from gradsan.probe.listener import Listener
from gradsan.probe.part import Part
from gradsan.probe.python.frames import drop_copied_locals
from gradsan.probe.python.tracebacks import chain_of, traceback_of
from gradsan.probe.record.postmortem import Postmortem
from gradsan.probe.record.writes import Pending
from gradsan.probe.state.functions import Functions
from gradsan.probe.state.tensors import tensors_in
from gradsan.torchfacts.errors import ErrorKind, kinds_in

# Several threads may be failing at once.
_ERRORS_KEPT = 32


@dataclass(eq=False)
class Failures(Part):
    functions: Functions
    listener: Listener
    postmortem: Postmortem
    # Errors go by their id and a clock, since ids are reused.
    _explained: Recent[tuple[int, int]] = field(default_factory=lambda: Recent(_ERRORS_KEPT))
    _raisers: Recent[tuple[int, int, Function | None]] = field(default_factory=lambda: Recent(_ERRORS_KEPT))
    _missing_grad: Failure | None = None

    def _is_new(self, error: BaseException, began: int, *, in_backward: bool = False) -> bool:
        """Whether to explain this error here. It passes several hooks on its way out, and the innermost does."""
        if any(identity == id(error) and clock > began for identity, clock in self._explained):
            return False
        if not self.listener.concerns(error, in_backward=in_backward):
            return False
        self._explained.append((id(error), self.history.tick()))
        return True

    def _start(self, error: BaseException, operands: Any = (), frame: FrameType | None = None) -> Failure:
        # The caller's frame: one that holds itself is a cycle, and keeps the error and its graph alive.
        frame = frame or sys._getframe(1)
        failure = self._failure(error, self.stacks.above(frame), self.stacks.of_error(error, frame))
        failure.operands = [self.operand(tensor, failure.stack) for tensor in tensors_in(operands)]
        return failure

    def _failure(self, error: BaseException, stack: Stack, raised_at: Stack) -> Failure:
        return Failure(type(error).__name__, str(error), kinds_in(str(error)), stack, self.history.step, raised_at)

    def announce(self, error: BaseException, failure: Failure) -> None:
        self.sensors.failing(error, failure)
        self.listener.failed(error, failure)
        # The explanation may have looked for names among the program's variables.
        frame = sys._getframe().f_back
        while frame is not None:
            if self.stacks.entry(frame).is_user:
                drop_copied_locals(frame)
            frame = frame.f_back

    def operand(self, tensor: Any, stack: Stack) -> Operand:
        operand = partial(Operand, self.tensors.value_of(tensor, stack), private.storage_of(tensor))
        try:
            return operand("inference tensor" if tensor.is_inference() else "leaf" if tensor.is_leaf else "non-leaf")
        except RuntimeError:
            return operand("invalid view")

    def in_call(
        self, error: BaseException, args: Any, kwargs: Any, pending: Pending | None, frame: FrameType | None
    ) -> None:
        # Only a call that ran Python code, such as `backward`, can have met another hook.
        is_direct = all(entry.tb_frame.f_globals.get("__name__") != "torch.autograd" for entry in traceback_of(error))
        if self._is_new(error, self.history.tick() if is_direct else 0):
            targets = [tensor for tensor, _ in pending or ()]
            failure = self._start(error, (*targets, *args, *kwargs.values()), frame)
            failure.write = pending[0][1] if pending else None
            self.announce(error, failure)

    def in_function(self, error: BaseException, kind: Any, args: Any, began: int) -> None:
        if self._is_new(error, began):
            failure = self._start(error, args)
            failure.function, failure.began = self.functions.describe(kind), began
            self.announce(error, failure)

    def note_raising_function(self, error: BaseException, function: Function | None) -> None:
        self._raisers.append((id(error), self.history.tick(), function))

    def in_backward(self, error: BaseException, backward: Backward, roots: Any, inputs: Any) -> None:
        if self._is_new(error, backward.clock, in_backward=True):
            failure = self._start(error, (*roots, *inputs))
            failure.backward, failure.stack = backward, backward.stack
            raisers = (each for key, clock, each in self._raisers if key == id(error) and clock > backward.clock)
            failure.function = next(raisers, None)
            failure.evidence += self.functions.differentiated()
            self.postmortem.add_graph(failure, backward, roots, inputs)
            self.announce(error, failure)

    def elsewhere(self, error: BaseException, operands: Any = ()) -> None:
        """For an error from PyTorch's Python code."""
        if self._is_new(error, self.history.tick()):
            self.announce(error, self._start(error, operands))

    def in_compiler(self, error: BaseException, stack: Stack) -> Failure | None:
        """For the caller to complete and announce. None if the error is not autograd's."""
        # The compiler wraps autograd's error in its own.
        *_, original = chain_of(error)
        modules = {entry.tb_frame.f_globals.get("__name__") for entry in traceback_of(original)}
        if not self._is_new(original, self.history.tick(), in_backward=torch.autograd.graph.__name__ in modules):
            return None
        failure = self._failure(original, stack, stack)
        failure.is_compiling = True
        return failure

    def note_missing_grad(self, tensor: Any, frame: FrameType | None) -> None:
        if frame is not None and self.stacks.entry(frame).is_user and not tensor.retains_grad:
            failure = Failure("", "", {ErrorKind.NON_LEAF_GRAD_READ: ()}, self.stacks.above(frame), self.history.step)
            failure.operands, self._missing_grad = [self.operand(tensor, failure.stack)], failure

    def uncaught(self, error: BaseException) -> None:
        """For an error that ends the program, and that no hook saw being raised."""
        missing, raised_at = self._missing_grad, self.stacks.of_error(error)
        if missing is not None and missing.step == self.history.step and ErrorKind.NONE_USED.search(str(error)):
            if {entry.code for entry in raised_at} & {entry.code for entry in missing.stack[:2]}:
                missing.raised_at = raised_at
                self.listener.failed(error, missing)
        elif self.listener.concerns(error) and not _is_from_other_process(error):
            self.listener.failed(error, self._failure(error, raised_at, raised_at))


def _is_from_other_process(error: BaseException) -> bool:
    """Such an error quotes a traceback, and was explained where it happened."""
    return any(ErrorKind.FROM_OTHER_PROCESS.search(str(link)) for link in chain_of(error))
