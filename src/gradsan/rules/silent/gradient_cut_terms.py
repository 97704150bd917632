"""Finds the terms that are added to a loss but have no graph, so that they change no gradient."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from gradsan.history.log import History
from gradsan.history.tracing import ancestors, breadth_first, leaves_behind
from gradsan.history.values import Backward, Leaf, Value
from gradsan.rules.shared.cuts import cuts_before, escapes_into
from gradsan.source.flow import flows
from gradsan.source.syntax import called_name, innermost
from gradsan.torchfacts.operators import ADDING, COMPARISONS, SCALING, SUBTRACTING

_JOINING = frozenset({"stack", "cat"})
_REDUCING = frozenset({"sum", "mean"})
_PASSING = frozenset({"neg", "clone", "float", "double", "to", "squeeze", "unsqueeze", "view", "reshape"})
_SELECTING = frozenset({"where", "masked_fill", "masked_fill_"})
_MOST_STEPS = 2000


@dataclass
class DeadTerm:
    term: Value
    # The call that adds it to the loss. None if it is the whole loss.
    added: Value | None
    cut: Value
    leaves: list[Leaf]


def dead_terms(backward: Backward, since: int, history: History) -> list[DeadTerm]:
    """The terms without a graph that were computed from trained parameters after the clock `since`."""
    spine = list(summands(backward.roots, but_targets=True))
    live = {value for value, _ in spine if value.tracked and value.leaf is None}
    found = []
    for term, added in spine:
        if term.tracked and term.leaf is None and not term.op.flat:
            starts = _numbers_added(term, since, history)
            added = term
        elif _is_trained(term.leaf) or (term.leaf is not None and term.leaf.read_clock):
            continue
        else:
            starts = [term]
        cuts = sorted(cuts_before(starts, history), key=lambda cut: cut.op.name in COMPARISONS) if starts else []
        for cut in cuts:
            if not any(source.tracked and (source.clock > since or source.leaf) for source in cut.inputs):
                continue
            if cut.op.name in COMPARISONS and _is_support_test(cut, term):
                continue
            # Adding a constant made from the live terms sets the value that the loss shows: a straight-through trick.
            if cut.op.name in {"detach", "data", "item"} and not live.isdisjoint(ancestors(cut.inputs)):
                return []
            leaves = [leaf for leaf in leaves_behind(cut) if _is_trained(leaf) or (leaf.is_parameter and added is None)]
            # As in a stable log-sum-exp, which takes the maximum out and adds it again.
            if leaves and _feeds_live_term(term, cut, live, backward):
                break
            if leaves:
                found.append(DeadTerm(term, added, cut, leaves))
                break
    return found


def _is_support_test(comparison: Value, term: Value) -> bool:
    """Whether it only makes a log-density -Inf outside its support, or is a library's own business."""
    node = innermost(comparison.stack).node
    if isinstance(node, ast.Call) and called_name(node) not in COMPARISONS:
        return True
    users = computed_from([comparison], list(ancestors([term])))
    return any(call.op.name == "log" or (call.op.name in _SELECTING and _names_infinity(call)) for call in users)


def _names_infinity(call: Value) -> bool:
    for node in ast.walk(innermost(call.stack).node or ast.Pass()):
        match node:
            case ast.Name(id="inf") | ast.Attribute(attr="inf") | ast.Constant(value="inf" | "-inf"):
                return True
    return False


def _feeds_live_term(term: Value, cut: Value, spine: set[Value], backward: Backward) -> bool:
    calls = (call for call in ancestors(backward.roots, across_cuts=False) if call not in spine and call is not term)
    return any(call.tracked and (term in call.inputs or cut in call.inputs) for call in calls)


def computed_from(starts: list[Value], calls: list[Value]) -> set[Value]:
    """The starts, and those of `calls` that take them in, directly or not."""
    users: dict[Value, list[Value]] = {}
    for call in calls:
        for source in call.inputs:
            users.setdefault(source, []).append(call)
    return set(breadth_first(starts, lambda value: users.get(value, ())))


def _is_trained(leaf: Leaf | None) -> bool:
    return leaf is not None and bool(leaf.optimizers or leaf.applied)


def summands(roots: tuple[Value, ...], *, but_targets: bool = False) -> Iterator[tuple[Value, Value | None]]:
    """The values that enter the roots as summands, perhaps scaled, each with the call that adds it."""
    pending: list[tuple[Value, Value | None, bool]] = [(root, None, False) for root in roots]
    seen: set[Value] = set()
    for value, added, is_reduced in pending:
        if value in seen or len(seen) > _MOST_STEPS:
            continue
        seen.add(value)
        yield value, added
        name, inputs = value.op.name, value.inputs
        tracked = [source for source in inputs if source.tracked]
        if not value.tracked or value.leaf is not None:
            continue
        # Inside a mean, `prediction - target` is a difference to learn from, not two terms.
        if name in ADDING or name in _JOINING or (name in SUBTRACTING and not (is_reduced and but_targets)):
            pending += [(source, value, is_reduced and name not in _JOINING) for source in inputs]
        elif name in SUBTRACTING or name in _REDUCING or name in _PASSING:
            pending += [(source, added, is_reduced or name in _REDUCING) for source in tracked]
        elif name in SCALING and len(tracked) == 1 and (tracked[0] is inputs[0] or "mul" in name):
            factors = [source for source in inputs if not source.tracked]
            if not any(source.tracked for source in ancestors(factors)):
                pending.append((tracked[0], added, is_reduced))


def _numbers_added(call: Value, since: int, history: History) -> list[Value]:
    """The `.item()` calls whose number this call adds to a tensor, and which no earlier call takes as a factor."""
    if len(call.inputs) != 1 or call.op.name not in ADDING | SUBTRACTING:
        return []
    escapes = [each for each in escapes_into([call], history, anywhere=True) if since < each.clock < call.clock]
    if not escapes:
        return []
    earlier = [value for value in ancestors(call.inputs, across_cuts=False) if value.clock > since]
    others = [value for value in earlier if value.op.name not in ADDING | SUBTRACTING]
    return [each for each in escapes if not any(v.clock > each.clock and flows(each.stack, v.stack) for v in others)]
