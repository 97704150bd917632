"""A whole graph as Graphviz source."""

from collections.abc import Iterator

from gradsan.findings.graph import GraphData
from gradsan.render.captions import details, node_caption
from gradsan.render.folding import Group, fold, sound_edges
from gradsan.render.text import harmless

_RED = 'color="#c62828", penwidth=2.5'
_KINDS = {"operation": "", "leaf": ', style="rounded,filled", fillcolor="#e3f2e6"', "constant": ", style=dashed"}


def dot(graph: GraphData) -> str:
    lines = ["digraph gradsan {", f"label={_quoted(graph.notes)};", 'node [shape=box, fontname="monospace"];']
    lines += _members(graph, fold(graph, 0))
    for edge in sound_edges(graph):
        lines.append(f"n{edge.source} -> n{edge.target}{f' [{_RED}, style=dashed]' * edge.broken};")
    return "\n  ".join(lines) + "\n}\n"


def _members(graph: GraphData, group: Group) -> Iterator[str]:
    for member in group.members:
        if isinstance(member, Group):
            yield f"subgraph cluster_{member.start}_{member.stop} {{ label={_quoted([member.label])};"
            yield from (f"  {line}" for line in _members(graph, member))
            yield "}"
        else:
            node = graph.nodes[member]
            label = _quoted([*node_caption(graph, node), *details(graph, node)])
            yield f"n{member} [label={label}{_KINDS[node.kind]}{f', {_RED}' * bool(node.fault)}];"


def _quoted(lines: list[str]) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(harmless(line).translate(escapes) for line in lines) + '"'
