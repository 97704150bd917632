"""Follows custom autograd Functions into their forward and backward."""

from dataclasses import dataclass
from typing import Any

import torch

from gradsan.history.failures import Function
from gradsan.history.tracing import ancestors
from gradsan.probe import private, sequences
from gradsan.probe.hooks.mode import Modes
from gradsan.probe.part import Part
from gradsan.probe.record.failures import Failures
from gradsan.probe.state.functions import Functions
from gradsan.probe.state.tensors import tensors_in
from gradsan.torchfacts.nodes import CHECKPOINT
from gradsan.torchfacts.operators import Op


@dataclass(eq=False)
class FunctionHooks(Part):
    subject = "custom Functions"
    failures: Failures
    functions: Functions
    modes: Modes

    def install(self) -> None:
        self.patches.intercept(torch.autograd.Function, "apply", self._apply)
        self.patches.intercept(private.resolve(private.FUNCTION_NODE), "apply", self._backward)

    def _apply(self, original: Any, args: Any, kwargs: Any) -> Any:
        if self.threads.current.is_checking:
            return original(*args, **kwargs)
        first, began = sequences.next_sequence(), self.history.tick()
        try:
            result = original(*args, **kwargs)
        except Exception as error:
            self.guard.run(self.failures.in_function, error, args[0], args[1:], began)
            raise
        if self.tier.is_close:
            self.guard.run(self._note_results, args[0], args[1:], result, first)
        return result

    def _note_results(self, kind: Any, args: Any, result: Any, first: int) -> None:
        tensors, stack = self.tensors, self.stacks.here()
        op, inputs = Op(f"{kind.__name__}.apply"), tensors.values_in(args, stack)
        function, node, maker = self.functions.describe(kind), None, None
        for tensor in tensors_in((result,), 1):
            inner = tensors.known(tensor)
            if inner is not None and inner.leaf is not None:
                continue
            sources = inputs
            if inner is not None and not tensor.requires_grad and function.name == CHECKPOINT:
                # Parameters that forward used without being given them are cut off here.
                sources += tuple(value for value in ancestors([inner]) if value.tracked and value.leaf)
            maker = tensors.note(tensor, op, stack, sources, first)
            if node is None and maker.tracked and _runs_users_code(function):
                node = tensor.grad_fn if private.function_of(tensor.grad_fn) is kind else None
        if node is not None and maker is not None:
            self.sensors.function_applied(function, node, maker, result)

    def _backward(self, original: Any, args: Any, kwargs: Any) -> Any:
        if self.threads.current.is_checking:
            return original(*args, **kwargs)
        function = self.guard.run(self.functions.note_backward, private.function_of(args[0]))
        try:
            if not (self.tier.is_close and function and _runs_users_code(function)):
                return original(*args, **kwargs)
            with self.modes.current.reentered():
                return original(*args, **kwargs)
        except Exception as error:
            self.guard.run(self.failures.note_raising_function, error, function)
            raise


def _runs_users_code(function: Function) -> bool:
    return function.is_user or function.name == CHECKPOINT
