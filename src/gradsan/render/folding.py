"""Arranges a graph's nodes in groups that fold, so that a picture of any graph starts small."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from gradsan.findings.graph import Edge, GraphData

_WIDEST = 30
_PARTS = 12


@dataclass(eq=False)
class Group:
    """The nodes numbered from `start` up to, not including, `stop`."""

    label: str
    start: int
    stop: int
    members: list["Group | int"]
    is_open: bool = False


def fold(graph: GraphData, budget: int, *, opens_layers: bool = True) -> Group:
    """The outermost group, with groups opened until about `budget` boxes show. The newest fault always shows."""
    paths = [node.module.split(".") if node.module else [] for node in graph.nodes]
    root = Group("", 0, len(paths), _members(paths, range(len(paths)), 0), is_open=True)
    faults = [at for at, node in enumerate(graph.nodes) if node.fault][-1:]
    shown = len(root.members)
    level = _groups(root.members)
    while level:
        # Like layers open together or not at all.
        wanted = {group for group in level if opens_layers or _groups(group.members)}
        fits = shown + sum(len(group.members) - 1 for group in wanted) <= budget
        for group in level:
            is_alone = shown == 1
            group.is_open = (
                (fits and group in wanted) or is_alone or any(group.start <= at < group.stop for at in faults)
            )
            shown += (len(group.members) - 1) * group.is_open
        level = [inner for group in level if group.is_open for inner in _groups(group.members)]
    return root


def boxes(group: Group) -> Iterator[Group | int]:
    """The nodes and folded groups that show."""
    for member in group.members:
        yield from boxes(member) if isinstance(member, Group) and member.is_open else [member]


def span(member: Group | int) -> range:
    return range(member, member + 1) if isinstance(member, int) else range(member.start, member.stop)


def sound_edges(graph: GraphData) -> list[Edge]:
    """A stored report may have been edited."""
    nodes = range(len(graph.nodes))
    return [edge for edge in graph.edges if edge.source in nodes and edge.target in nodes]


def _groups(members: list[Group | int]) -> list[Group]:
    return [member for member in members if isinstance(member, Group)]


def _members(paths: list[list[str]], nodes: range, depth: int) -> list[Group | int]:
    """Each call of a module is a group of its own, which keeps the folded graph free of cycles."""
    members: list[Group | int] = []
    calls: Counter[str] = Counter()
    for name, run in groupby(nodes, lambda at: paths[at][depth : depth + 1]):
        inside = list(run)
        if not name or len(inside) == 1:
            members += inside
            continue
        inner = _members(paths, range(inside[0], inside[-1] + 1), depth + 1)
        label = ".".join(paths[inside[0]][: depth + 1])
        if len(inner) == 1 and isinstance(inner[0], Group):
            label, inner = inner[0].label, inner[0].members
        calls[label] += 1
        members.append(Group(label + f" #{calls[label]}" * (calls[label] > 1), inside[0], inside[-1] + 1, inner))
    return _in_parts(members)


def _in_parts(members: list[Group | int]) -> list[Group | int]:
    """Splits a long run, such as an unrolled loop."""
    if len(members) <= _WIDEST:
        return members
    size = max(-(-len(members) // _PARTS), _PARTS)
    parts: list[Group | int] = []
    for at in range(0, len(members), size):
        part = members[at : at + size]
        start, stop = span(part[0]).start, span(part[-1]).stop
        parts += [Group(f"nodes {start + 1:,} to {stop:,}", start, stop, _in_parts(part))] if part[1:] else part
    return parts
