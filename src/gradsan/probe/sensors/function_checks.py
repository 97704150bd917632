"""Keeps copies of the first applications of the user's Functions, and tests them once backward has ended."""

import inspect
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from gradsan.history.derivatives import FunctionChecked
from gradsan.history.log import History
from gradsan.history.values import Backward, Stack, StackEntry
from gradsan.numerics.compare import compare
from gradsan.numerics.isolation import isolated
from gradsan.numerics.subject import CannotRun, Subject, size
from gradsan.probe import private
from gradsan.probe.guard import Guard
from gradsan.probe.listener import Outlet
from gradsan.probe.python.patches import Patches
from gradsan.probe.python.side_effects import IMMUTABLE, reason_not_to_call
from gradsan.probe.sensor import Sensor
from gradsan.probe.state.functions import Functions
from gradsan.probe.state.stacks import Stacks
from gradsan.probe.state.threads import Threads

_CHECKS_OF_A_CALL = 3
_CHECKS_OF_A_FUNCTION = 24
# Copies are wasted where no backward follows, or only zeros come in.
_COPIES_OF_A_CALL = 20
_KEY = "gradsan.application"


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor among the arguments."""

    index: int


@dataclass(eq=False)
class _Application:
    kind: Any
    stack: Stack
    step: int
    args: Any = ()
    kwargs: Any = None
    tensors: list[Tensor] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    varied: list[int] = field(default_factory=list)
    incoming: list[Tensor | None] = field(default_factory=list)

    def apply(self, *tensors: Tensor) -> object:
        def filled(value: Any) -> Any:
            return tensors[value.index] if isinstance(value, _Slot) else value

        return self.kind.apply(*_mapped(self.args, filled), **_mapped(self.kwargs, filled))


@dataclass
class _Budget:
    copied: int = 0
    checked: int = 0
    waiting: weakref.WeakSet[_Application] = field(default_factory=weakref.WeakSet)

    @property
    def used(self) -> int:
        return self.checked + len(self.waiting)


def _mapped(value: Any, change: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_mapped(item, change) for item in value)
    if type(value) is dict:
        return {key: _mapped(item, change) for key, item in value.items()}
    return change(value)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)
    return type(tensor) in (Tensor, torch.nn.Parameter) and is_dense and bool(private.storage_of(tensor))


def _argument_names(kind: Any, count: int) -> list[str]:
    code = inspect.unwrap(kind.forward).__code__
    # With `setup_context`, forward takes no ctx.
    takes_context = kind.setup_context is torch.autograd.Function.setup_context
    names = code.co_varnames[takes_context : code.co_argcount]
    return [f"`{names[at]}`" if at < len(names) else f"argument {at + 1}" for at in range(count)]


@dataclass(eq=False)
class FunctionChecks(Sensor):
    subject = "the derivatives of Functions"
    functions: Functions
    guard: Guard
    history: History
    outlet: Outlet
    patches: Patches
    stacks: Stacks
    threads: Threads
    # By forward's code: a program may define the class anew on each call.
    _budgets: dict[CodeType, dict[Stack, _Budget]] = field(default_factory=dict)
    _settled: set[CodeType] = field(default_factory=set)
    _pending: list[_Application] = field(default_factory=list)
    # Checks swap global state, such as stdout, so two must not overlap.
    _turn: Any = field(default_factory=threading.Lock)

    def install(self) -> None:
        self.patches.intercept(private.resolve(private.FUNCTION_NODE), "apply", self._backward)
        self.patches.intercept(torch.autograd.Function, "apply", self._apply)

    def _apply(self, original: Any, args: Any, kwargs: Any) -> Any:
        application = self.guard.run(self._before_forward, args[0], args[1:], kwargs)
        result = original(*args, **kwargs)
        if application is not None and application.varied:
            self.guard.run(self._after_forward, application, result)
        return result

    def _backward(self, original: Any, args: Any, kwargs: Any) -> Any:
        self.guard.run(self._before_backward, args[0], args[1:])
        return original(*args, **kwargs)

    def _before_forward(self, kind: Any, args: Any, kwargs: Any) -> _Application | None:
        if self.threads.current.is_checking or not self.functions.describe(kind).is_user:
            return None
        code = self.functions.describe(kind).forwards[0]
        if code in self._settled or not torch.is_grad_enabled():
            return None
        if not private.may_read_values() or torch.compiler.is_compiling():
            return None
        if not any(isinstance(value, Tensor) and value.requires_grad for value in (*args, *kwargs.values())):
            return None
        stack, budgets = self.stacks.here(), self._budgets.setdefault(code, {})
        budget = budgets.setdefault(stack[:2], _Budget())
        if budget.used >= _CHECKS_OF_A_CALL or budget.copied >= _COPIES_OF_A_CALL:
            return None
        if sum(each.used for each in budgets.values()) >= _CHECKS_OF_A_FUNCTION:
            return None
        budget.copied += 1
        application = _Application(kind, stack, self.history.step)
        try:
            if reason := reason_not_to_call(kind, self.stacks.is_user):
                raise CannotRun(reason)
            self._copy(application, args, kwargs)
        except (CannotRun, torch.OutOfMemoryError) as refusal:
            budget.copied = _COPIES_OF_A_CALL
            self._skip(kind, refusal)
            return None
        budget.waiting.add(application)
        return application

    def _copy(self, application: _Application, args: Any, kwargs: Any) -> None:
        slots: dict[int, _Slot] = {}

        def kept(value: Any, name: str) -> Any:
            if isinstance(value, (*IMMUTABLE, torch.Size)) or (type(value).__module__ == "numpy" and not value.shape):
                return value
            if not isinstance(value, Tensor) or not _is_plain(value):
                what = "an unusual tensor" if isinstance(value, Tensor) else f"a {type(value).__name__}"
                raise CannotRun(f"{name} holds {what}, which cannot be copied safely")
            # A tensor that is passed twice stays one tensor: backward may return the sum for either.
            if id(value) not in slots:
                slots[id(value)] = _Slot(len(application.tensors))
                with private.unobserved():
                    application.tensors.append(value.detach().clone())
                application.names.append(name)
            return slots[id(value)]

        def copied(value: Any, name: str) -> Any:
            copy = _mapped(value, lambda item: kept(item, name))
            # Autograd does not look into containers.
            if isinstance(copy, _Slot) and value.requires_grad and value.numel():
                application.varied = sorted({*application.varied, copy.index})
            return copy

        names = _argument_names(application.kind, len(args))
        application.args = [copied(value, name) for value, name in zip(args, names, strict=True)]
        application.kwargs = {name: copied(value, f"`{name}`") for name, value in kwargs.items()}

    def _after_forward(self, application: _Application, result: Any) -> None:
        for output in result if isinstance(result, tuple) else (result,):
            node: Any = output.grad_fn if isinstance(output, Tensor) else None
            if node is not None and private.function_of(node) is application.kind:
                # The copies go when the graph does, if no backward comes for them.
                node.metadata[_KEY] = application
                return

    def _before_backward(self, ctx: Any, grads: Any) -> None:
        application = ctx.metadata.pop(_KEY, None)
        if application is None or not (private.may_read_values() and all(g is None or _is_plain(g) for g in grads)):
            return
        with private.unobserved():
            application.incoming = [None if grad is None else grad.detach().clone() for grad in grads]
        self._pending.append(application)

    def pass_ended(self, backward: Backward, roots: Any) -> None:
        if (
            self._pending
            and backward.outer is None
            and private.may_read_values()
            and self._turn.acquire(blocking=False)
        ):
            try:
                with self.threads.checking():
                    self._run_pending()
            finally:
                self._turn.release()

    def _run_pending(self) -> None:
        pending, self._pending = self._pending, []
        for application in pending:
            code = self.functions.describe(application.kind).forwards[0]
            if code in self._settled:
                continue
            try:
                record = self._check(application)
            except (CannotRun, torch.OutOfMemoryError) as refusal:
                self._budgets[code][application.stack[:2]].checked += 1
                self._skip(application.kind, refusal)
                continue
            if record is not None:
                self._budgets[code][application.stack[:2]].checked += 1
                if record.comparison.mistakes:
                    self._settled.add(code)
                self.outlet.emit(record)

    def _check(self, application: _Application) -> FunctionChecked | None:
        function = self.functions.describe(application.kind)
        subject = Subject(application.apply, application.tensors, application.varied)
        with isolated({tensor.device for tensor in application.tensors}), private.unobserved():
            # A loss scaler's overflow, or a layer behind a zero weight, shows nothing.
            if not 0 < size(application.incoming) < float("inf"):
                return None
            comparison = compare(subject, application.incoming)
            with self._returns_from(function.backward) as returns:
                subject.gradients(application.incoming)
        returned_at = returns[-1] if returns else None
        names = tuple(application.names)
        return FunctionChecked(function, comparison, names, application.stack, returned_at, application.step)

    @contextmanager
    def _returns_from(self, code: CodeType | None) -> Iterator[list[StackEntry]]:
        returns: list[StackEntry] = []

        def notice(frame: FrameType, event: str, _: object) -> None:
            if event == "return" and frame.f_code is code:
                returns.append(self.stacks.entry(frame))

        # The program's own profiler could not be put back.
        if sys.getprofile() is not None:
            yield returns
            return
        sys.setprofile(notice)
        try:
            yield returns
        finally:
            sys.setprofile(None)

    def _skip(self, kind: Any, refusal: Exception) -> None:
        reason = refusal if isinstance(refusal, CannotRun) else "there is no memory for copies"
        self.outlet.unseen(f"the backward of `{kind.__name__}` ({reason})")
