"""What the page's script needs to draw a graph."""

from dataclasses import asdict

from gradsan.findings.graph import GraphData
from gradsan.findings.model import Event, Place
from gradsan.render.captions import group_caption, node_caption, saved_words
from gradsan.render.folding import Group, fold, sound_edges
from gradsan.render.text import harmless, short_path

SCRIPTS = ("dagre.min.js", "graph.js")
_BOXES_AT_FIRST = 40
# In a larger graph, the innermost modules start folded.
_SMALL = 12


def graph_view(graph: GraphData, events: list[Event]) -> dict[str, object]:
    nodes = [
        {
            **{key: value for key, value in vars(node).items() if value or key == "line"},
            "caption": node_caption(graph, node),
            "saved": [[saved_words(saved), saved.state] for saved in node.saved],
        }
        for node in graph.nodes
    ]
    return {
        "nodes": nodes,
        "edges": [[edge.source, edge.target, int(edge.broken)] for edge in sound_edges(graph)],
        "lines": [{**asdict(line), "file": harmless(short_path(line.file))} for line in graph.lines],
        "root": _tree(graph, fold(graph, _BOXES_AT_FIRST, opens_layers=len(graph.nodes) <= _SMALL)),
        "events": [_node_at(graph, event.place) for event in events],
        "notes": [
            *graph.notes,
            *[f"{graph.omitted:,} nodes further from the fault are left out"] * bool(graph.omitted),
        ],
    }


def _tree(graph: GraphData, group: Group) -> dict[str, object]:
    members = [member if isinstance(member, int) else _tree(graph, member) for member in group.members]
    caption = group_caption(graph, group)
    return {"caption": caption, "start": group.start, "stop": group.stop, "open": group.is_open, "members": members}


def _node_at(graph: GraphData, place: Place) -> int | None:
    """Of the nodes made at a place, the one nearest to the fault."""
    fault = max((at for at, node in enumerate(graph.nodes) if node.fault), default=0)
    made = [
        at
        for at, node in enumerate(graph.nodes)
        if (line := graph.line_of(node))
        and node.kind != "leaf"
        and (line.file, line.line, line.column) == (place.file, place.line, place.column)
        and line.end_column in (None, place.end_column)
    ]
    return min(made, key=lambda at: (at < fault, abs(at - fault)), default=None)
