"""A graph as a still picture. A large one is drawn folded."""

from dataclasses import dataclass
from itertools import pairwise

from gradsan.findings.graph import GraphData
from gradsan.render.captions import details, group_caption, node_caption
from gradsan.render.folding import Group, boxes, fold, sound_edges, span
from gradsan.render.templates import template

_MOST_BOXES = 150
_LONGEST, _MOST_ROWS = 52, 7
_CHARACTER, _ROW, _PADDING, _GAP = 7.3, 16, 10, 36

Point = tuple[float, float]


@dataclass
class _Box:
    rows: list[str]
    kind: str
    is_broken: bool
    x: float = 0
    y: float = 0

    @property
    def width(self) -> float:
        return round(max(map(len, self.rows), default=0) * _CHARACTER + 2 * _PADDING)

    @property
    def height(self) -> float:
        return len(self.rows) * _ROW + _PADDING


def svg(graph: GraphData) -> str:
    members = list(boxes(fold(graph, _MOST_BOXES)))
    shown = [_box(graph, member) for member in members]
    owner = {node: at for at, member in enumerate(members) for node in span(member)}
    edges: dict[tuple[int, int], bool] = {}
    for edge in sound_edges(graph):
        pair = owner[edge.source], owner[edge.target]
        if pair[0] < pair[1]:
            edges[pair] = edges.get(pair, False) or edge.broken
    bends = _lay_out(shown, list(edges))
    paths = [(_path(shown[a], bends.get((a, b), []), shown[b]), broken) for (a, b), broken in edges.items()]
    rights = [box.x + box.width / 2 for box in shown] + [x for points in bends.values() for x, _ in points]
    width = max([*rights, *(len(note) * _CHARACTER for note in graph.notes)], default=0) + _GAP
    bottom = max((box.y + box.height / 2 for box in shown), default=0) + _GAP
    return template("graph.svg").render(
        boxes=shown, paths=paths, notes=graph.notes, width=round(width), bottom=round(bottom), row=_ROW
    )


def _box(graph: GraphData, member: Group | int) -> _Box:
    is_broken = any(graph.nodes[at].fault for at in span(member))
    if isinstance(member, Group):
        rows, kind = group_caption(graph, member), "folded"
    else:
        node = graph.nodes[member]
        rows, kind = [*node_caption(graph, node), *details(graph, node)], node.kind
        rows[1:1] = [f"in {node.module}"] * bool(node.module)
    rows = [row if len(row) <= _LONGEST else f"{row[: _LONGEST - 1]}…" for row in rows]
    return _Box(rows if len(rows) <= _MOST_ROWS else [*rows[: _MOST_ROWS - 1], "…"], kind, is_broken)


def _lay_out(shown: list[_Box], edges: list[tuple[int, int]]) -> dict[tuple[int, int], list[Point]]:
    """Moves the boxes, and returns the points that each long edge passes through."""
    from fast_sugiyama import from_edges

    column = max((box.width for box in shown), default=0) + _GAP / 2
    row = max((box.height for box in shown), default=0) + _GAP
    # Boxes go by strings, since the library numbers the points that it adds.
    layouts = from_edges([(str(a), str(b)) for a, b in edges], vertex_spacing=100, dummy_vertices=True) if edges else []
    bends: dict[tuple[int, int], list[Point]] = {}
    left = float(_GAP)
    for positions, _, _, links in layouts:
        least, top = min(x for _, (x, _) in positions), max(y for _, (_, y) in positions)
        points = {
            key: (left + ((x - least) / 100 + 0.5) * column, ((top - y) / 100 + 0.5) * row) for key, (x, y) in positions
        }
        onward = dict(links or ())
        for source, target in links or ():
            passed = []
            while isinstance(source, str) and not isinstance(target, str):
                passed.append(points[target])
                target = onward[target]
            if passed:
                bends[int(source), int(target)] = passed
        for key, point in points.items():
            if isinstance(key, str):
                shown[int(key)].x, shown[int(key)].y = point
        left = max(x for x, _ in points.values()) + column / 2
    for box in shown:
        if not box.x:
            box.x, box.y, left = left + column / 2, row / 2, left + column
    return bends


def _path(source: _Box, bends: list[Point], target: _Box) -> str:
    reach = max(source.height, target.height) / 2
    points = [(source.x, source.y + source.height / 2)]
    points += [(x, y + offset) for x, y in bends for offset in (-reach, reach)]
    points.append((target.x, target.y - target.height / 2))
    curves = (
        f"C{a:.0f} {(b + y) / 2:.0f} {x:.0f} {(b + y) / 2:.0f} {x:.0f} {y:.0f}" for (a, b), (x, y) in pairwise(points)
    )
    return f"M{points[0][0]:.0f} {points[0][1]:.0f}{''.join(curves)}"
