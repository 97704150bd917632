"""Finds where a failing pass meets the graph that an earlier one freed."""

from dataclasses import dataclass

from gradsan.history.failures import Failure, Node
from gradsan.history.tracing import ancestors, breadth_first
from gradsan.history.values import Backward, Value, node_maker
from gradsan.rules.base import Context
from gradsan.rules.shared.carrying import find_carried

_MOST_EDGES, _MOST_DERIVED = 200, 20


@dataclass(frozen=True)
class Tie:
    """A node of the old graph that the new one uses."""

    node: Node
    # The tensor that was used, and the call that used it, if they were recorded.
    value: Value | None
    user: Value | None


def below(node: Node) -> list[Node]:
    return breadth_first([node], lambda parent: parent.children)


def _call_of(value: Value | None) -> object:
    """The same for all results of one call: a loss may use an LSTM's output, and the next step its state."""
    return None if value is None else (node_maker(value).stack, value.first, value.last)


def _calls_behind(backward: Backward) -> set[object]:
    return set(map(_call_of, ancestors(backward.roots, across_cuts=False)))


def freeing_pass(failing: Backward, node: Node, maker: Value | None, context: Context) -> Backward | None:
    passes = [b for b in context.history.backwards if b is not failing and b is not failing.outer and not b.retains]
    passes = [backward for backward in passes if backward.sequence > node.sequence] or passes[-1:]
    through = (b for b in passes if maker is not None and _call_of(maker) in _calls_behind(b))
    return next(through, passes[0] if passes else None)


def find_ties(failure: Failure, oldest: Node, first: Backward, makers: dict[int, Value], context: Context) -> list[Tie]:
    graph = [node for node in failure.graph if node.leaf is None]
    shared = _calls_behind(first)
    is_known = _call_of(makers.get(oldest.sequence)) in shared
    earlier = (node for node in graph if node.sequence < first.sequence)
    # A line that has run again since made its node in the last round, even if that round's loss did not use it.
    repeated = {call.stack for call in context.history.calls() if call.clock > first.clock}
    known = {number for number, maker in makers.items() if _call_of(maker) in shared or maker.stack in repeated}
    old = {node for node in earlier if not is_known or node.sequence in known}
    # What was computed from the old graph alone and then stored ties just as well, even if made after that pass.
    derived, routine = set(old), {value.stack for value in ancestors(first.roots, across_cuts=False)}
    for node in sorted(graph, key=lambda node: node.sequence):
        is_derived = node.sequence >= first.sequence and derived.issuperset(node.children)
        if is_derived and len(derived) < len(old) + _MOST_DERIVED:
            derived.add(node)
            maker = makers.get(node.sequence)
            if maker is None or maker.stack not in routine:
                carried = find_carried(node.sequence, maker, None, failure.stack, context)
                if carried is not None and carried.keeper.is_store:
                    old.update(part for part in below(node) if part.leaf is None)
    edges = {child: node for node in reversed(graph) if node not in old for child in node.children if child in old}
    ties = []
    for node, user in list(edges.items())[:_MOST_EDGES]:
        behind = below(node)
        if oldest in behind or (is_known and any(each.is_freed for each in behind)):
            ties.append(_tie(node, makers.get(node.sequence), makers.get(user.sequence)))
    return ties or [Tie(graph[0], makers.get(graph[0].sequence), None)]


def _tie(node: Node, maker: Value | None, user: Value | None) -> Tie:
    """Of the results of a call, pick one that the user took."""
    taken = (source for source in (user.inputs if user else ()) if _call_of(source) == _call_of(maker))
    return Tie(node, next(taken, maker), user)
