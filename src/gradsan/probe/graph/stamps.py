"""Stamps the nodes that the engine's threads made with their numbers, since a node does not say who made it."""

from collections.abc import Callable, Iterable
from typing import Any

from gradsan.history.numbering import Gap, Lane
from gradsan.probe import sequences
from gradsan.probe.graph.walk import keep_safe_to_free
from gradsan.probe.private import ACCUMULATOR, real_sequence_of
from gradsan.probe.sequences import STAMP, numbering


def stamp_inner_graph(roots: Iterable[Any], lane: Lane) -> None:
    """For a pass that one of the engine's threads starts, as a reentrant checkpoint does."""
    nodes = _unstamped(roots, lambda node: lane.start <= real_sequence_of(node) < lane.end)
    _stamp({node: real_sequence_of(node) + lane.shift for node in nodes})


def stamp_gradients(given: Iterable[Any], gradients: Iterable[Any], gap: Gap) -> None:
    """After a pass with `create_graph=True`: what lies behind its gradients, and not behind what it was given."""
    _stamp({node: sequences.sequence_of(node) for node in _unstamped(given)})
    numbers, others = {}, []
    for node in _unstamped(gradients):
        real = real_sequence_of(node)
        if lane := next((lane for lane in gap.lanes.values() if lane.start <= real < lane.end), None):
            numbers[node] = real + lane.shift
        else:
            others.append(node)
    _stamp(numbers | dict(zip(sorted(others, key=real_sequence_of), gap.take(len(others)), strict=True)))


def _unstamped(roots: Iterable[Any], is_wanted: Callable[[Any], bool] = lambda node: True) -> list[Any]:
    """Stopping at stamps keeps the work linear where each pass adds to one graph, as in MAML."""
    pending, seen, found = list(roots), set(), []
    for node in pending:
        if node is not None and node not in seen and type(node) is not ACCUMULATOR:
            seen.add(node)
            if STAMP not in node.metadata and is_wanted(node):
                found.append(node)
                pending += [child for child, _ in node.next_functions]
    return found


def _stamp(numbers: dict[Any, int]) -> None:
    for node, number in numbers.items():
        node.metadata[STAMP] = number
    numbering.is_shifted |= bool(numbers)
    keep_safe_to_free(numbers)
