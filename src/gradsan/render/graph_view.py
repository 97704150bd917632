"""What the page's script needs to draw a graph."""

from dataclasses import asdict

from gradsan.findings.graph import GraphData, OmittedLeaf
from gradsan.findings.model import Event, Place
from gradsan.render import layout
from gradsan.render.captions import group_caption, node_caption, saved_words
from gradsan.render.folding import Group, fold, sound_edges
from gradsan.render.text import harmless, short_path

_PARTS = ("model", "drawing", "camera", "gestures", "cursor")
SCRIPTS = ("dom.js", *layout.SCRIPTS, *(f"graph-{part}.js" for part in _PARTS), "graph.js")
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
        "listed": [_listed(leaf) for leaf in graph.omitted_leaves],
        "has_fault": any(node.fault for node in graph.nodes),
        "unstored": _unstored(graph),
        "edges": [[edge.source, edge.target, int(edge.broken)] for edge in sound_edges(graph)],
        "lines": [{**asdict(line), "file": harmless(short_path(line.file))} for line in graph.lines],
        "root": _tree(graph, fold(graph, _BOXES_AT_FIRST, opens_layers=len(graph.nodes) <= _SMALL)),
        "events": [_node_at(graph, event.place) for event in events],
        "notes": [*graph.notes, *[_left_out(graph)] * bool(graph.omitted)],
    }


def _listed(leaf: OmittedLeaf) -> dict[str, object]:
    caption = [harmless(text) for text in (leaf.name, leaf.description) if text]
    return {**asdict(leaf), "kind": "leaf", "listed": True, "caption": caption, "saved": []}


def _left_out(graph: GraphData) -> str:
    words = f"{graph.omitted:,} nodes further from the fault are left out"
    return f"{words}; search finds {len(graph.omitted_leaves):,} leaves among them" if graph.omitted_leaves else words


def _unstored(graph: GraphData) -> str:
    """What to say when a search finds nothing, if that may be for lack of nodes."""
    if not graph.omitted and not graph.lacks_leaves:
        return ""
    words = "Nothing that is stored matches."
    if graph.lacks_leaves is False:
        others = graph.omitted - len(graph.omitted_leaves)
        return f"{words} Every parameter of the graph is stored, but {others:,} other nodes far from the fault are not."
    return f"{words} The far parts of this graph are not stored, and it may be among their nodes or parameters."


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
