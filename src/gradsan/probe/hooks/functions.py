"""Follows custom autograd Functions into their forward and backward."""

import inspect
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.function import BackwardCFunction

from gradsan.history.failures import Function
from gradsan.history.tracing import ancestors
from gradsan.probe import private
from gradsan.probe.state.stacks import Stacks
from gradsan.probe.state.tensors import tensors_in
from gradsan.torchfacts.nodes import CHECKPOINT
from gradsan.torchfacts.operators import Op

if TYPE_CHECKING:
    from gradsan.probe.core import Probe
    from gradsan.probe.sensors.function_checks import FunctionChecks


def describe_function(kind: Any, stacks: Stacks) -> Function:
    def code_of(name: str) -> CodeType | None:
        method = inspect.unwrap(getattr(kind, name))
        is_inherited = getattr(method, "__module__", "") == torch.autograd.Function.__module__
        return None if is_inherited else getattr(method, "__code__", None)

    forwards = [code for code in (code_of("forward"), code_of("setup_context")) if code is not None]
    is_user = bool(forwards) and stacks.is_user(forwards[0].co_filename, kind.__module__)
    return Function(kind.__name__, forwards, code_of("backward") or code_of("vjp"), is_user)


class Functions:
    def __init__(self, probe: "Probe") -> None:
        self._probe = probe
        self._described: weakref.WeakKeyDictionary[type, Function] = weakref.WeakKeyDictionary()
        # An ordered set, newest last.
        self._differentiated: weakref.WeakKeyDictionary[type, None] = weakref.WeakKeyDictionary()
        self._checks: FunctionChecks | None = None
        self._checking_threads: set[int] = set()
        # Checks swap global state, such as stdout, so two must not overlap.
        self._turn_to_check = threading.Lock()

    def install(self) -> None:
        if self._probe.settings.check_functions:
            from gradsan.probe.sensors.function_checks import FunctionChecks

            self._checks = FunctionChecks(self._probe)
        self._probe.patches.intercept(torch.autograd.Function, "apply", self._apply)
        self._probe.patches.intercept(BackwardCFunction, "apply", self._backward)

    def _apply(self, original: Any, args: Any, kwargs: Any) -> Any:
        probe = self._probe
        if self.is_checking:
            return original(*args, **kwargs)
        token = self._checks and probe.guarded(self._before_checked, args[0], args[1:], kwargs)
        first, began = private.next_sequence(), probe.history.tick()
        try:
            result = original(*args, **kwargs)
        except Exception as error:
            probe.guarded(probe.failures.in_function, error, args[0], args[1:], began)
            raise
        if probe.is_close:
            probe.guarded(self._note_results, args[0], args[1:], result, first)
        if token and self._checks:
            probe.guarded(self._checks.after_forward, token, result)
        return result

    def describe(self, kind: Any) -> Function:
        function = self._described.get(kind)
        if function is None:
            function = self._described[kind] = describe_function(kind, self._probe.stacks)
        return function

    def _before_checked(self, kind: Any, args: Any, kwargs: Any) -> Any:
        return self._checks and self.describe(kind).is_user and self._checks.before_forward(kind, args, kwargs)

    def run_checks(self) -> None:
        if self._checks is not None and self._turn_to_check.acquire(blocking=False):
            try:
                with self.checking():
                    self._checks.run_pending()
            finally:
                self._turn_to_check.release()

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Functions and backward passes in this block are gradsan's own, and go unrecorded."""
        thread, was_checking = threading.get_ident(), self.is_checking
        self._checking_threads.add(thread)
        try:
            yield
        finally:
            if not was_checking:
                self._checking_threads.discard(thread)

    @property
    def is_checking(self) -> bool:
        """Whether this thread's calls are gradsan's own."""
        return threading.get_ident() in self._checking_threads

    def _note_results(self, kind: Any, args: Any, result: Any, first: int) -> None:
        tensors, stack = self._probe.tensors, self._probe.stacks.here()
        op = Op(f"{kind.__name__}.apply")
        inputs = tensors.values_in(args, stack)
        function, node, maker = self.describe(kind), None, None
        for tensor in tensors_in((result,), 1):
            inner = tensors.known(tensor)
            if inner is not None and inner.leaf is not None:
                continue
            sources = inputs
            if inner is not None and not tensor.requires_grad:
                # Parameters that forward used without being given them are cut off here.
                used = dict.fromkeys(value for value in ancestors([inner]) if value.tracked and value.leaf)
                sources = (*inputs, *(used if kind.__name__ == CHECKPOINT else ()))
            maker = tensors.note(tensor, op, stack, sources, first)
            if node is None and maker.tracked and (function.is_user or function.name == CHECKPOINT):
                node = tensor.grad_fn if private.function_of(tensor.grad_fn) is kind else None
        if node is not None and maker is not None:
            if function.name == CHECKPOINT:
                self._probe.guarded(self._probe.checkpoints.after_reentrant_forward, node, stack, result)
            else:
                self._probe.guarded(self._probe.attributes.after_forward, function, node, maker)

    def _backward(self, original: Any, args: Any, kwargs: Any) -> Any:
        probe = self._probe
        if self.is_checking:
            return original(*args, **kwargs)
        if self._checks is not None:
            probe.guarded(self._checks.before_backward, args[0], args[1:])
        kind = private.function_of(args[0])
        is_followed = probe.guarded(self._is_followed, kind) and probe.is_close
        try:
            if not is_followed:
                return original(*args, **kwargs)
            with probe.mode.reentered():
                return original(*args, **kwargs)
        except Exception as error:
            probe.guarded(probe.failures.note_raising_function, error, kind)
            raise

    def _is_followed(self, kind: Any) -> bool:
        function = self.describe(kind)
        self._differentiated.pop(kind, None)
        self._differentiated[kind] = None
        return function.name == CHECKPOINT or function.is_user

    def differentiated(self) -> list[Function]:
        """The Functions whose backward has run, newest first."""
        kinds = (kind() for kind in reversed(self._differentiated.keyrefs()))
        return [self.describe(kind) for kind in kinds if kind is not None]
