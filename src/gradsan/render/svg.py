"""A graph as a still picture. A large one is drawn folded."""

from collections import Counter
from collections.abc import Collection

from gradsan.findings.graph import GraphData
from gradsan.render.captions import details, group_caption, node_caption
from gradsan.render.folding import Group, boxes, fold, sound_edges, span
from gradsan.render.layout import lay_out
from gradsan.render.templates import template

# In boxes. Many long edges make the layout slow, at about a second for 800 rows crossed, so such a graph gets fewer.
_BUDGETS, _MOST_LENGTH = (150, 75, 40, 0), 4_000
_MOST_ROWS = 7
# Of the notes below the picture.
_CHARACTER, _ROW = 8, 16


def svg(graph: GraphData) -> str:
    for budget in _BUDGETS:
        members = list(boxes(fold(graph, budget)))
        edges = _edges(graph, members)
        if _length(edges) <= _MOST_LENGTH:
            break
    layout = lay_out(
        [{"key": f"n{at}", **_box(graph, member)} for at, member in enumerate(members)],
        [{"from": f"n{a}", "to": f"n{b}", "is_broken": broken} for (a, b), broken in edges.items()],
    )
    width = max([layout["width"], *(len(note) * _CHARACTER for note in graph.notes)])
    return template("graph.svg").render(layout=layout, notes=graph.notes, width=width, row=_ROW)


def _edges(graph: GraphData, members: list[Group | int]) -> dict[tuple[int, int], bool]:
    """For each pair of boxes, whether their edge is broken."""
    owner = {node: at for at, member in enumerate(members) for node in span(member)}
    edges: dict[tuple[int, int], bool] = {}
    for edge in sound_edges(graph):
        pair = owner[edge.source], owner[edge.target]
        if pair[0] != pair[1]:
            edges[pair] = edges.get(pair, False) or edge.broken
    return edges


def _length(edges: Collection[tuple[int, int]]) -> int:
    """About how many rows the edges cross in all."""
    height: Counter[int] = Counter()
    for source, target in sorted(edges, reverse=True):
        height[source] = max(height[source], height[target] + 1)
    return sum(height[source] - height[target] for source, target in edges)


def _box(graph: GraphData, member: Group | int) -> dict[str, object]:
    if isinstance(member, Group):
        rows, kind = group_caption(graph, member), "folded"
    else:
        node = graph.nodes[member]
        rows, kind = [*node_caption(graph, node), *details(graph, node)], node.kind
        rows[1:1] = [f"in {node.module}"] * bool(node.module)
    return {
        "rows": rows if len(rows) <= _MOST_ROWS else [*rows[: _MOST_ROWS - 1], "…"],
        "kind": kind,
        "is_broken": any(graph.nodes[at].fault for at in span(member)),
    }
