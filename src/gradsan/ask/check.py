"""`gradsan.check`: a gradient check that says which input is wrong, and how."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradsan.ask.check_call import Call
from gradsan.ask.check_result import CheckResult, Problem
from gradsan.ask.check_state import ModuleStates, unwatched
from gradsan.common.units import dtype_words
from gradsan.numerics import excuses
from gradsan.numerics.directions import noise_like
from gradsan.numerics.isolation import random_state_kept
from gradsan.numerics.strict import Pardon, Standard, judge
from gradsan.numerics.subject import CannotRun, Gradients, Subject, like
from gradsan.rules.silent.wrong_backward import describe

__all__ = ["CheckResult", "Problem", "check"]

_PARDONS: dict[Pardon, str] = {
    "kink": "is at a kink or the edge of the domain, where there is no derivative; its gradient is right nearby",
    "symmetric": "is a symmetric matrix, and its gradient is right only for changes that keep it so",
}
_MOST_NAMES = 4


def check(
    function: Any, /, *inputs: Any, order: int = 1, tolerance: float | None = None, **keywords: Any
) -> CheckResult:
    if order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, not {order!r}")
    if tolerance is not None and not (isinstance(tolerance, int | float) and 0 < tolerance < 1):
        raise ValueError(f"tolerance is a relative error between 0 and 1, not {tolerance!r}")
    states = ModuleStates()
    with unwatched(), states.kept():
        call = Call(function, inputs, keywords, states)
        devices = {tensor.device for tensor in call.tensors}
        with random_state_kept(devices):
            return _Check(call, devices, tolerance).run(order)


class _Check:
    def __init__(self, call: Call, devices: set[torch.device], tolerance: float | None) -> None:
        self._call, self._devices, self._tolerance = call, devices, tolerance
        self._problems: list[Problem] = []
        self._notes: list[str] = []
        self._generator = torch.Generator().manual_seed(1)
        self._precision = ""

    def run(self, order: int) -> CheckResult:
        call = self._call
        if call.is_scripted:
            self._notes.append("the parameters of a TorchScript module are not checked")
        subject = Subject(self._forward_for(self._first_call()), call.tensors, call.varied)
        at_order = 1
        try:
            incoming = self._incoming_for(subject)
            repeatable = self._made_repeatable(subject)
            if repeatable is None:
                return self._result(order)
            subject = self._widest(repeatable, incoming)
            self._precision = dtype_words(subject.coarsest)
            self._judge(subject, incoming, call.names, 1)
            if order == 2 and self._problems:
                self._notes.append("second derivatives are checked once the first ones pass")
            elif order == 2:
                at_order = 2
                second = _backward_as_function(subject, incoming)
                names = [*call.names, *["incoming gradient"] * (len(second.inputs) - len(call.names))]
                self._judge(second, self._incoming_for(second), names, 2)
        except CannotRun as refusal:
            cause = refusal.__cause__ or refusal
            if isinstance(cause, torch.OutOfMemoryError):
                raise cause from None
            what = "differentiating backward" if at_order == 2 else "backward"
            what = "a second call of forward" if at_order == 1 and "forward" in str(refusal) else what
            message = f"{what} raises {type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]}"
            advice = "run forward and backward inside `with gradsan.watch():` to see why"
            self._problems.append(Problem(None, "raises", message, advice, at_order))
        return self._result(order)

    def _result(self, order: int) -> CheckResult:
        return CheckResult(self._summary(order), tuple(self._problems), tuple(self._notes))

    def _first_call(self) -> list[str]:
        """Returns the names of the outputs to check. What forward raises here is the caller's to see."""
        call = self._call
        given = [x.detach().requires_grad_(at in call.varied).clone() for at, x in enumerate(call.tensors)]
        outputs = call.outputs(*given)
        if not outputs:
            raise ValueError(f"nothing to check: `{call.title}` returns no floating-point or complex tensor")
        for at, (after, before, name) in enumerate(zip(given, call.tensors, call.names, strict=True)):
            if after.shape == before.shape and bool(((after == before) | (after.isnan() & before.isnan())).all()):
                continue
            if at in call.varied:
                advice = f"work on a copy of `{name}`; if the write is meant, check a function that clones it first"
                self._problems.append(Problem(name, "mutates-input", f"forward overwrites `{name}`", advice))
            elif at < call.argument_count:
                self._notes.append(f"forward overwrites `{name}`")
        # If nothing requires grad, the graph is cut, and finite differences tell whether that matters.
        checked = [name for name, y in outputs.items() if y.requires_grad] or list(outputs)
        self._notes += [f"`{name}` does not require grad and is not checked" for name in outputs if name not in checked]
        finite = {name: outputs[name].detach().to_dense().isfinite() for name in checked}
        if any(mask.numel() for mask in finite.values()) and not any(mask.any() for mask in finite.values()):
            advice = "choose inputs inside the function's domain"
            self._problems.append(Problem(None, "nonfinite", "forward returns only NaN or infinity", advice))
        else:
            holed = [name for name, mask in finite.items() if not mask.all()]
            self._notes += [f"the NaN or infinite elements of `{name}` are not checked" for name in holed]
        return checked

    def _forward_for(self, names: list[str]) -> Callable[..., list[Tensor]]:
        def forward(*tensors: Tensor) -> list[Tensor]:
            outputs = self._call.outputs(*tensors)
            return [_attached(outputs[name]) for name in names]

        return forward

    def _incoming_for(self, subject: Subject) -> Gradients:
        # Finite differences pass over what is not finite, such as masked logits, so backward must too.
        return [None if y is None else noise_like(y, self._generator) * y.isfinite() for y in subject.outputs()]

    def _made_repeatable(self, subject: Subject) -> Subject | None:
        """A random forward is reported, and then checked with the same random numbers on each call."""
        if _repeats(subject):
            return subject

        def seeded(*tensors: Tensor) -> object:
            with random_state_kept(self._devices):
                return subject.function(*tensors)

        advice = "put dropout in eval mode, pass the noise in as an input, or seed inside the function"
        self._problems.append(Problem(None, "random", "forward gives another result on each call", advice))
        fixed = replace(subject, function=seeded)
        if _repeats(fixed):
            self._notes.append("the gradients were checked with the same random numbers on each call")
            return fixed
        self._notes.append("the gradients were not checked, since seeding does not make forward repeat")
        return None

    def _widest(self, subject: Subject, incoming: Gradients) -> Subject:
        double = subject.in_double()
        if all(wide.dtype == x.dtype for wide, x in zip(double.inputs, subject.inputs, strict=True)):
            return subject
        narrow = _results(subject, incoming)
        try:
            # A kernel that was written for one dtype may misread another without raising.
            if excuses.all_near(_results(double, incoming), narrow, 0.25):
                return double
            reason = "gives other results in"
        except CannotRun:
            reason = "does not run in"
        self._notes.append(f"it {reason} float64, so small errors may pass")
        return subject

    def _judge(self, subject: Subject, incoming: Gradients, names: Sequence[str], order: int) -> None:
        judgement = judge(subject, Standard(incoming, self._tolerance, subject.resolution()))
        quoted = tuple("the incoming gradient" if name == "incoming gradient" else f"`{name}`" for name in names)
        actor = "backward" if order == 1 else "differentiating backward"
        for mistake in judgement.mistakes:
            what, advice = describe(mistake, quoted)
            if mistake.kind == "none" and order == 1:
                advice = f"look for `detach()`, `no_grad` or NumPy on the way; in a Function, {advice}"
            elif order == 2:
                advice = "write backward with differentiable operations, on inputs and outputs from `save_for_backward`"
            elif mistake.kind == "differs":
                advice = "derive it again from forward, and look for a term that is detached"
            self._problems.append(Problem(names[mistake.input], mistake.kind, f"{actor} {what}", advice, order))
        if judgement.overwrites_incoming:
            message = f"{actor} overwrites its incoming gradient, which other nodes may share"
            self._problems.append(Problem(None, "overwrites-incoming", message, "work on a copy of it", order))
        notes = (f"{quoted[index]} {_PARDONS[pardon]}" for index, pardon in judgement.pardons.items())
        self._notes += [note for note in notes if note not in self._notes]

    def _summary(self, order: int) -> str:
        call, count = self._call, len(self._problems)
        precision = f" (checked in {self._precision})" if self._precision else ""
        if count:
            return f"`{call.title}`: {count} problem{'s' * (count > 1)}{precision}"
        names = [f"`{call.names[index]}`" for index in call.varied]
        listed = ", ".join(names[:_MOST_NAMES]) + f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
        what = "gradients" if order == 1 else "first and second derivatives"
        return f"`{call.title}`: ok, right {what} for {listed}{precision}"


def _attached(output: Tensor) -> Tensor:
    """`Subject` passes over outputs that do not require grad. This one is measured, and gives no gradient."""
    return output if output.requires_grad else output.detach().clone().requires_grad_()


def _repeats(subject: Subject) -> bool:
    # Parallel sums may differ in their last bits.
    tolerance = min(100 * subject.resolution(), 1e-2)
    first = subject.outputs()
    # Dropout on a few elements often draws the same mask twice.
    calls = 2 if sum(y.numel() for y in first if y is not None) > 1000 else 6
    return all(excuses.all_near(subject.outputs(), first, tolerance) for _ in range(calls))


def _results(subject: Subject, incoming: Gradients) -> Gradients:
    """Outputs and gradients, each joined, so that a part which is all rounding error has no say."""
    groups = subject.outputs(), subject.gradients(incoming)[0].values()
    parts = [[each.flatten().cpu() for each in group if each is not None] for group in groups]
    return [torch.cat(group) if group else None for group in parts]


def _backward_as_function(subject: Subject, incoming: Gradients) -> Subject:
    """From the inputs and the incoming gradients to the gradients of the inputs."""
    count, weights = len(subject.inputs), [g for g in incoming if g is not None]

    def backward(*tensors: Tensor) -> list[Tensor]:
        outputs: Any = subject.function(*tensors[:count])
        inputs, given = [tensors[at] for at in subject.varied], tensors[count:]
        pairs = [(y.to_dense(), like(g, y)) for y, g in zip(outputs, given, strict=True)]
        ys, gs = zip(*pairs, strict=True)
        return [_attached(g) for g in torch.autograd.grad(ys, inputs, gs, create_graph=True, materialize_grads=True)]

    varied = [*subject.varied, *(count + at for at, weight in enumerate(weights) if weight.numel())]
    return Subject(backward, [*subject.inputs, *weights], varied)
