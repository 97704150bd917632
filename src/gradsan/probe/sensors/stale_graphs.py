"""Finds the parts of a graph that were computed before their leaves were last updated."""

from typing import TYPE_CHECKING, Any

from gradsan.history.evidence import StaleCopy
from gradsan.history.tracing import makers_behind
from gradsan.history.values import Leaf
from gradsan.probe.graph.nodes import name_of
from gradsan.probe.private import ACCUMULATOR, sequence_of
from gradsan.torchfacts.nodes import VIEWS

if TYPE_CHECKING:
    from gradsan.probe.core import Probe
    from gradsan.probe.hooks.engine import Pass

_MOST_TIES = 8


def find_stale_copies(probe: "Probe", run: "Pass") -> None:
    latest, walk, backward = probe.latest_applied, run.walk, run.backward
    if latest is None or not backward.reached or not walk.nodes or walk.oldest >= latest.sequence:
        return
    stale = _stale_nodes(probe, run, latest.sequence)
    if not stale:
        return
    makers = makers_behind(backward.roots)
    for node, leaf in list(stale.items()):
        maker = makers.get(sequence_of(node))
        if maker is not None and leaf.applied is not None and maker.clock > leaf.applied.clock:
            del stale[node]
    if not stale:
        return
    boundary = min(leaf.applied.sequence for leaf in stale.values() if leaf.applied)
    above = walk.leading_to(stale)
    oldest = min(stale, key=sequence_of)
    ties: dict[Any, Any] = {}
    for node in walk.nodes:
        if sequence_of(node) >= boundary:
            edges = node.next_functions
            ties |= {child: node for child, _ in edges if child in above and sequence_of(child) < boundary}
    copies = []
    for tie, user in list(ties.items())[:_MOST_TIES] or [(next(iter(walk.nodes)), None)]:
        below = {id(tensor) for tensor in walk.variables_below([tie])}
        is_cast = tie in stale and tie.name().startswith("ToCopy")
        leaves = [leaf for leaf in dict.fromkeys(stale.values()) if id(leaf.tensor()) in below]
        sides = makers.get(sequence_of(tie)), user and makers.get(sequence_of(user))
        copies.append(StaleCopy(backward, leaves, sequence_of(tie), *sides, sequence_of(oldest), is_cast))
    run.endings.append(lambda _: probe.observe_all(copies))


def _stale_nodes(probe: "Probe", run: "Pass", before: int) -> dict[Any, Leaf]:
    """The nodes that read a leaf, directly or through views, before its last update."""
    reached = set(run.backward.reached)
    viewed: dict[Any, Leaf] = {}
    stale = {}
    for node in reversed(run.walk.nodes):
        sequence = sequence_of(node)
        if sequence >= before:
            break
        for child, _ in node.next_functions:
            leaf = probe.tensors.known_leaf(child.variable) if type(child) is ACCUMULATOR else viewed.get(child)
            if leaf is None or leaf not in reached:
                continue
            if name_of(node) in VIEWS:
                viewed[node] = leaf
            elif leaf.applied is not None and sequence < leaf.applied.sequence:
                stale[node] = leaf
    return stale
