"""Sketches the recorded calls. They outlive autograd's graph, and go on across cuts."""

from collections.abc import Iterable, Mapping

from gradsan.findings.graph import GraphData, GraphNode, Saved
from gradsan.history.tracing import breadth_first
from gradsan.history.values import Value
from gradsan.sketch.draft import NEIGHBOURHOOD, Draft, LeafNames, finish
from gradsan.torchfacts.operators import UNSEEN

CUT = "values pass here, but gradients do not"
_MOST_CALLS = 20_000


def behind(roots: Iterable[Value]) -> list[Value]:
    """The roots and their ancestors, nearest first, without the making and updating of parameters."""
    return breadth_first(roots, lambda v: () if v.leaf and v.leaf.is_parameter else v.inputs, most=_MOST_CALLS)


def sketch_calls(
    roots: Iterable[Value],
    faults: Mapping[Value, str],
    names: LeafNames,
    *,
    saved: tuple[Saved, ...] = (),
    links: Iterable[tuple[Value, Value]] = (),
    most: int | None = NEIGHBOURHOOD,
) -> GraphData:
    """`saved` belongs to the faulty calls. `links` are flows through Python, which no call records."""
    drafts: dict[Value, Draft] = {}
    by_leaf: dict[object, Draft] = {}
    values = behind([*roots, *faults])
    for value in sorted(values, key=lambda value: value.clock):
        name = "tensor" if value.op is UNSEEN else value.op.name.strip("_") if "__" in value.op.name else value.op.name
        draft = Draft(GraphNode(name, "operation" if value.tracked else "constant"), value.stack, value.leaf)
        if value.leaf is not None and value.leaf.is_parameter:
            draft.stack = value.leaf.made_at
            drafts[value] = by_leaf.setdefault(value.leaf, draft)
        else:
            draft.inputs = [drafts[source] for source in value.inputs if source in drafts]
            drafts[value] = draft
    for source, target in links:
        drafts[target].inputs.append(drafts[source])
    for value, fault in faults.items():
        draft = drafts[value]
        draft.node.fault, draft.node.saved = fault, saved
        draft.broken = [source for source in draft.inputs if source.node.kind != "constant"]
    graph = finish(list(dict.fromkeys(drafts.values())), names, most=most)
    graph.lacks_leaves = graph.lacks_leaves or len(values) >= _MOST_CALLS
    graph.notes.append("each node is a recorded call; only overwritten saved tensors are listed")
    return graph
