"""Takes a plain snapshot of a graph whose backward has failed."""

from typing import TYPE_CHECKING, Any

from gradsan.findings.graph import Saved
from gradsan.history.failures import Failure, Node, Overwritten
from gradsan.probe import private
from gradsan.probe.graph.snapshots import saved_by
from gradsan.probe.graph.walk import Walk, node_of, walk_graph
from gradsan.probe.hooks.functions import describe_function
from gradsan.probe.state.tensors import describe
from gradsan.torchfacts.errors import ErrorKind

if TYPE_CHECKING:
    from gradsan.probe.core import Probe


def add_graph(probe: "Probe", failure: Failure, roots: Any, inputs: Any) -> None:
    walk = walk_graph(map(node_of, roots))
    if walk.is_cut_off:
        probe.listener.unseen("the far end of a graph more than 10,000 nodes deep")
    if failure.backward is not None and not probe.has_seen_whole_step:
        probe.history.inferred = probe.templates.infer(failure.backward, walk)
    nodes = {live: _snapshot(probe, live) for live in (*walk.nodes, *walk.accumulators)}
    for live in walk.nodes:
        nodes[live].children = [nodes[child] for child, _ in live.next_functions if child in nodes]
    failure.graph = list(nodes.values())
    if inputs:
        targets = [_target(walk, tensor) for tensor in inputs]
        needed = walk.leading_to(target for target in targets if target is not None)
        for live in walk.nodes:
            nodes[live].runs = any(child in needed for child, _ in live.next_functions)
        unreached = [tensor for tensor, target in zip(inputs, targets, strict=True) if target not in nodes]
        failure.unreached = list(probe.tensors.values_in(unreached, failure.stack))


def _target(walk: Walk, tensor: Any) -> Any:
    return node_of(tensor) or next((node for node in walk.accumulators if node.variable is tensor), None)


def _snapshot(probe: "Probe", live: Any) -> Node:
    node = Node(live.name(), private.sequence_of(live))
    if type(live) is private.ACCUMULATOR:
        node.leaf = probe.tensors.leaf_of(live.variable)
    if (kind := private.function_of(live)) is not None:
        node.function = describe_function(kind, probe.stacks)
    for slot in private.saved_slots(live):
        for tensor, complaint in private.complaints(live, slot):
            node.is_freed |= bool(ErrorKind.GRAPH_FREED.search(complaint))
            versions = ErrorKind.SAVED_VERSIONS.search(complaint)
            if versions and tensor is not None and private.version_of(tensor) == int(versions[1]):
                size, storage = tensor.numel() * tensor.element_size(), private.storage_of(tensor)
                value = probe.tensors.known(tensor)
                node.overwritten.append(
                    Overwritten(slot.name, storage, int(versions[2]), describe(tensor), size, value)
                )
    slots = saved_by(live, frozenset(saved.name for saved in node.overwritten))
    node.saved = tuple(described for slot in slots for described in _described(slot, node))
    return node


def _described(slot: Saved, node: Node) -> list[Saved]:
    """PyTorch 2.9 shows an overwritten tensor only with its complaint."""
    known = [] if slot.description else [saved for saved in node.overwritten if saved.name == slot.name]
    return [Saved(slot.name, saved.description, saved.size, "overwritten") for saved in known] or [slot]
