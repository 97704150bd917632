"""Follows a loss of several values back to the term that was not reduced."""

import ast
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from gradsan.history.tracing import breadth_first, unaliased
from gradsan.history.values import Value
from gradsan.source.callees import callee_built
from gradsan.source.syntax import Syntax, called_name, frames_of, innermost
from gradsan.torchfacts.operators import ADDING, SCALING, SUBTRACTING, UNSEEN, name_set

_SUMS = ADDING | SUBTRACTING
# These hand a term on as it is, up to a factor.
_PASSING = SCALING | name_set("neg to float double cpu cuda clone contiguous squeeze view reshape flatten")
_KEEPING_SHAPE = _SUMS | _PASSING | name_set("pow __pow__ __rpow__ __rdiv__ sqrt square abs log exp relu clamp")
_REDUCING = name_set("mean sum nanmean nansum norm vector_norm max min std var prod median dot trace dist")
_ACTIVATIONS = name_set("sigmoid tanh relu softmax log_softmax softplus gelu silu leaky_relu dropout")
_LOSSES = name_set("cross_entropy binary_cross_entropy binary_cross_entropy_with_logits kl_div")
_ZEROS = name_set("zeros zeros_like new_zeros")
_DEEPEST = 40


def is_layer_output(value: Value) -> bool:
    """Whether it is what a model predicts, which is meant to have a value for each sample."""
    while (value.op.aliases or value.op.name in _ACTIVATIONS) and value.inputs:
        value = value.inputs[0]
    takes_weights = any(source.leaf is not None and source.leaf.is_parameter for source in map(unaliased, value.inputs))
    return takes_weights and len(value.inputs) > 1 and value.op.name not in _KEEPING_SHAPE and not _is_loss(value)


def _is_loss(value: Value) -> bool:
    return value.op.name.rpartition("_")[2] == "loss" or value.op.name in _LOSSES


def unreducing_option(value: Value, near: list[Syntax]) -> Syntax | None:
    """The call with `reduction="none"` behind a loss: its own, or the one that built its module."""
    if not _is_loss(value):
        return None
    call = innermost(value.stack)
    if called_name(call.node) != value.op.name:
        call = callee_built(call, [*frames_of(value.stack), *near]) or call
    said = getattr(call.keyword("reduction"), "value", None), getattr(call.keyword("reduce"), "value", None)
    return call if said[0] == "none" or said[1] is False else None


@dataclass
class Terms:
    shapes: Mapping[Value, tuple[int, ...]]
    # The frames of the backward call.
    near: list[Syntax]
    # Set by `unreduced`: the sum that broadcasts a single term over the unreduced one.
    spread: Value | None = None
    _is_single: dict[Value, bool] = field(default_factory=dict)

    def unreduced(self, root: Value) -> Value:
        """The one term that makes the root a vector. If there are several, their sum."""
        term = root
        while parts := self._parts(term):
            if len(parts) > 1:
                # A loop adds up terms of one line.
                ends = [part for part in breadth_first(parts, self._parts) if not self._parts(part)]
                return ends[0] if len({end.stack for end in ends}) == 1 else term
            if term.op.name in _SUMS and sum(source.tracked for source in term.inputs) > 1:
                self.spread = term
            term = parts[0]
        return term

    def reduced_too_early(self, term: Value) -> Value | None:
        """The single loss in `loss * weights`."""
        tracked = [source for source in term.inputs if source.tracked]
        is_weighed = term.op.name in SCALING and len(term.inputs) == 2 and len(tracked) == 1
        return tracked[0] if is_weighed and _is_loss(tracked[0]) and self.is_single(tracked[0]) else None

    def _parts(self, value: Value) -> list[Value]:
        """The terms of several values that this call only adds up or passes on."""
        if value.op.name not in _SUMS | _PASSING:
            return []
        several = [source for source in value.inputs if not self.is_single(source)]
        if value.op.name in _PASSING and len(several) > 1:
            return []
        # A sum that starts from `torch.zeros(n)` is a vector even if each term is reduced.
        if value.op.name in ADDING and len(several) == 1 and several[0].op.name in _ZEROS:
            return several
        # A difference from a target, or a model's output, is where a loss begins.
        if any(not s.tracked or s.leaf is not None or s.op is UNSEEN or is_layer_output(s) for s in several):
            return []
        return several

    def is_single(self, value: Value, depth: int = 0) -> bool:
        """Whether it surely holds one value."""
        if value in self.shapes:
            return math.prod(self.shapes[value]) == 1
        if value not in self._is_single:
            self._is_single[value] = self._looks_single(value, depth)
        return self._is_single[value]

    def _looks_single(self, value: Value, depth: int) -> bool:
        if _is_loss(value):
            return unreducing_option(value, self.near) is None
        if value.op.name in _KEEPING_SHAPE:
            return depth < _DEEPEST and bool(value.inputs) and all(self.is_single(s, depth + 1) for s in value.inputs)
        call = innermost(value.stack)
        if not isinstance(call.node, ast.Call) or called_name(call.node) != value.op.name:
            return False
        arguments = call.node.args[call.package_of(call.node) == "torch" :]
        if value.op.name == "tensor":
            return isinstance(next(iter(call.node.args), None), ast.Constant)
        # The first argument of `norm` is its order.
        has_dimension = len(arguments) > (value.op.name == "norm") or call.keyword("dim") or call.keyword("axis")
        return value.op.name in _REDUCING and not has_dimension
