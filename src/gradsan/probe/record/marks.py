"""Passes marks on from a call's inputs to its result."""

from typing import TYPE_CHECKING

from gradsan.history.events import Proposal
from gradsan.history.tracing import unaliased
from gradsan.history.values import Value
from gradsan.torchfacts.operators import Role

if TYPE_CHECKING:
    from gradsan.probe.core import Probe

_STEPPING = frozenset({"add", "sub", "subtract", "addcdiv", "addcmul"})


def inherit_marks(probe: "Probe", value: Value) -> None:
    op = value.op
    for position, source in enumerate(value.inputs):
        marks = source.marks
        if marks is None:
            continue
        marks.is_used = True
        if marks.chain and value.tracked:
            probe.history.carried_step = value.step
        if op.aliases and position == 0:
            if marks.shared_at or marks.gradient_of:
                value.mark().shared_at, value.mark().gradient_of = marks.shared_at, marks.gradient_of
        elif marks.gradient_of is not None and op.role is not Role.WRITE and op.role is not Role.PROPERTY:
            probe.gradients.read(marks.gradient_of)
        if marks.is_gradient and not value.tracked:
            value.mark().is_gradient = True
    if op.name in _STEPPING and op.role is Role.COMPUTE:
        _notice_proposal(probe, value)


def _notice_proposal(probe: "Probe", value: Value) -> None:
    leaf = unaliased(value.inputs[0]).leaf
    if leaf is not None and any(source.marks and source.marks.is_gradient for source in value.inputs[1:]):
        value.mark()
        probe.listener.observed(Proposal(leaf, value))
