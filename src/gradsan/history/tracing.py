"""Questions about the recorded data flow."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from gradsan.history.values import Backward, Leaf, Value

T = TypeVar("T")


def breadth_first(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]], most: int | None = None) -> list[T]:
    """The starts and all that `neighbours` leads to, each once. With `most`, only that many are followed."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for each in islice(found, most):
        for other in neighbours(each):
            if other not in seen:
                seen.add(other)
                found.append(other)
    return found


def leading_to(targets: Iterable[T], every: Iterable[T], children: Callable[[T], Iterable[T | None]]) -> set[T]:
    """Those of `every` from which one of `targets` can be reached, with those targets."""
    parents: dict[T | None, list[T]] = {}
    for each in every:
        for child in children(each):
            parents.setdefault(child, []).append(each)
    return set(breadth_first(targets, lambda each: parents.get(each, ())))


def depth_first(roots: Iterable[Value], sources: Callable[[Value], Sequence[Value]]) -> Iterator[Value]:
    """The roots and all that `sources` leads to, each once, first arguments first."""
    pending = list(roots)[::-1]
    seen: set[Value] = set()
    while pending:
        value = pending.pop()
        if value in seen:
            continue
        seen.add(value)
        yield value
        pending.extend(reversed(sources(value)))


def ancestors(roots: Iterable[Value], *, across_cuts: bool = True) -> Iterator[Value]:
    """The roots and all that they were computed from."""
    return depth_first(roots, (lambda value: value.inputs) if across_cuts else _inputs_in_graph)


def _inputs_in_graph(value: Value) -> list[Value]:
    return [source for source in value.inputs if source.tracked] if value.tracked and not value.is_cut else []


def leaves_behind(value: Value) -> list[Leaf]:
    """The leaves that require grad and that a value was computed from."""
    found = (source.leaf for source in ancestors(value.inputs) if source.tracked)
    return list(dict.fromkeys(leaf for leaf in found if leaf is not None))


def passes_in(leaves: Iterable[Leaf]) -> dict[Backward, None]:
    """The passes whose gradients are in the leaves' `.grad` now, as an ordered set."""
    return {backward: None for leaf in leaves for backward in leaf.contributions}


def nearest_cuts(roots: Iterable[Value]) -> list[Value]:
    """The first cut on each path back from the roots, first arguments first."""

    def sources(value: Value) -> list[Value]:
        # A block under no_grad is one cut, though each parameter in it is cut off by a call of its own.
        return [source for source in value.inputs if not (value.is_cut and source.tracked)]

    return [value for value in depth_first(roots, sources) if value.is_cut]


def unaliased(value: Value) -> Value:
    """The value that made the memory which this one views."""
    while value.op.aliases and value.inputs:
        value = value.inputs[0]
    return value


def makers_behind(roots: Iterable[Value]) -> dict[int, Value]:
    """The call behind each node of the roots' graph. Unlike sequence numbers, their clocks hold across threads."""
    calls = breadth_first(roots, lambda value: [source for source in value.inputs if source.tracked])
    calls.sort(key=lambda value: value.clock)
    return {sequence: value for value in calls for sequence in range(value.first, value.last)}
