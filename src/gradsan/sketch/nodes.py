"""Sketches autograd's own graph, from a snapshot."""

from collections.abc import Mapping

from gradsan.findings.graph import GraphData, GraphNode
from gradsan.history.failures import Node
from gradsan.history.values import Value
from gradsan.sketch.draft import Draft, LeafNames, finish

FREED = "its saved tensors were freed by an earlier backward"


def overwritten(name: str) -> str:
    return f"its saved `{name}` was overwritten"


def sketch_nodes(
    nodes: list[Node], faults: Mapping[Node, str], makers: dict[int, Value], names: LeafNames, most: int | None = None
) -> GraphData:
    drafts = {}
    for node in sorted(nodes, key=lambda node: node.sequence):
        maker = makers.get(node.sequence)
        stack = node.leaf.made_at if node.leaf else maker.stack if maker else ()
        drafts[node] = Draft(GraphNode(node.name.rpartition("::")[2], saved=node.saved), stack, node.leaf)
    for node, draft in drafts.items():
        draft.inputs = [drafts[child] for child in node.children]
        if node in faults:
            draft.blame(faults[node])
    graph = finish(list(drafts.values()), names, most=most)
    # An operation without inputs is where the walk of a deep graph stopped.
    graph.lacks_leaves = graph.lacks_leaves or any(not node.children and node.leaf is None for node in nodes)
    return graph
