"""The graph around a fault, for a finding."""

from collections.abc import Iterable

from gradsan.findings.graph import GraphData, Saved
from gradsan.history.failures import Failure, Node
from gradsan.history.values import Value
from gradsan.rules.base import Context
from gradsan.rules.shared.cuts import escapes_into
from gradsan.sketch.calls import CUT, behind, sketch_calls
from gradsan.sketch.draft import NEIGHBOURHOOD
from gradsan.sketch.nodes import sketch_nodes
from gradsan.torchfacts.operators import Role

_MOST_SINKS = 50


def around_nodes(failure: Failure, faults: dict[Node, str], context: Context) -> GraphData:
    makers = context.history.makers(failure.backward)
    return sketch_nodes(failure.graph, faults, makers, context.names.of_leaves, NEIGHBOURHOOD)


def around_failure(failure: Failure, context: Context) -> GraphData | None:
    """For an error in backward whose rule drew nothing. Of the nodes of a failing Function, the newest ran first."""
    if not failure.graph:
        return None
    name = failure.function.name if failure.function else None
    suspects = [node for node in failure.graph if node.function and node.function.name == name]
    return around_nodes(failure, dict.fromkeys(suspects[:1], "this Function fails in backward"), context)


def around_call(
    roots: Iterable[Value], call: Value | None, fault: str, context: Context, *saved: Saved
) -> GraphData | None:
    """None if the call was not recorded, as in a light step."""
    if call is None or not call.inputs:
        return None
    return sketch_calls(roots, {call: fault}, context.names.of_leaves, saved=saved)


def around_cut(roots: Iterable[Value], cut: Value, context: Context) -> GraphData:
    roots = list(roots)
    values = behind(roots)
    # The evidence may be some steps older than the roots.
    candidates = [*values, *reversed(context.history.escapes)]
    cut = next((value for value in candidates if value.stack == cut.stack and value.op is cut.op), cut)
    links = []
    if cut.op.role is Role.ESCAPE:
        later = sorted((value for value in values if value.clock > cut.clock), key=lambda value: value.clock)
        reached = (v for v in later[:_MOST_SINKS] if cut in escapes_into([v], context.history, anywhere=True))
        links = [(cut, sink) for sink in [next(reached, None)] if sink is not None]
    return sketch_calls(roots, {cut: CUT}, context.names.of_leaves, links=links)
