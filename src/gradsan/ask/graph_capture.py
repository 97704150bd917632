"""Reads the graph behind a live tensor, with whatever an active watch knows about it."""

from typing import Any

from gradsan.findings.graph import GraphData, GraphNode
from gradsan.history.failures import Node
from gradsan.history.log import History
from gradsan.probe import private
from gradsan.probe.graph.snapshots import leaf_for, snapshot
from gradsan.probe.graph.walk import walk_graph
from gradsan.probe.state.names import Names
from gradsan.probe.state.stacks import Stacks
from gradsan.probe.state.tensors import Tensors, describe
from gradsan.session.watcher import active_monitor
from gradsan.sketch.calls import CUT, behind, sketch_calls
from gradsan.sketch.nodes import FREED, overwritten, sketch_nodes

_NO_WATCH = "a watch (`gradsan.watch()` around the forward pass) would add source lines, overwritten tensors and cuts"
_UNRECORDED = "some nodes have no source line: they were made before the watch, or in a step that it watched lightly"
_NO_GRAPH = "this tensor has no graph: it does not require grad"
_BASE = (
    "this is the graph of the tensor's base: it is a view of written memory, and asking for its node could change it"
)


def capture(tensor: Any) -> GraphData:
    monitor = active_monitor()
    tensors = monitor.probe.part(Tensors) if monitor else Tensors(History(), lambda _: None)
    names = monitor.probe.part(Names) if monitor else Names(Stacks(()), tensors)
    with private.without_overrides():
        graph = _with_graph(tensor, tensors, names) if tensor.requires_grad else _without_graph(tensor, tensors, names)
    if monitor is None:
        graph.notes.append(_NO_WATCH)
    elif any(node.kind == "operation" and node.line is None for node in graph.nodes):
        graph.notes.append(_UNRECORDED)
    return graph


def _without_graph(tensor: Any, tensors: Tensors, names: Names) -> GraphData:
    value = tensors.known(tensor)
    if value is None:
        return GraphData([GraphNode("tensor", "constant", describe(tensor))], notes=[_NO_GRAPH])
    graph = sketch_calls([value], {cut: CUT for cut in behind([value]) if cut.is_cut}, names.of_leaves, most=None)
    graph.notes.insert(0, _NO_GRAPH)
    return graph


def _with_graph(tensor: Any, tensors: Tensors, names: Names) -> GraphData:
    notes, makers = [], tensors.history.makers()
    base = private.base_of(tensor)
    if base is not None and base.requires_grad and private.version_of(tensor) > 0:
        tensor = base
        notes.append(_BASE)
    if tensor.grad_fn is None:
        nodes = [Node("", 0, leaf=leaf_for(tensor, tensors))]
    else:
        walk = walk_graph([tensor.grad_fn])
        nodes = snapshot(walk, tensors, makers)
        if walk.is_cut_off:
            notes.append(f"only the newest {len(nodes):,} nodes are shown")
    faults = {
        node: FREED if saved.state == "freed" else overwritten(saved.name)
        for node in nodes
        for saved in node.saved
        if saved.state != "kept"
    }
    graph = sketch_nodes(nodes, faults, makers, names.of_leaves)
    graph.nodes[-1].description = describe(tensor)
    graph.notes += notes
    return graph
