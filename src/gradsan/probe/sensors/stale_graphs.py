"""Finds the parts of a graph that were computed before their leaves were last updated."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from gradsan.history.evidence import StaleCopy
from gradsan.history.log import History
from gradsan.history.tracing import makers_behind
from gradsan.history.values import Leaf, Value
from gradsan.probe.graph.nodes import name_of
from gradsan.probe.graph.walk import Pass, children_of
from gradsan.probe.listener import Outlet
from gradsan.probe.private import ACCUMULATOR
from gradsan.probe.sensor import Sensor
from gradsan.probe.sequences import sequence_of
from gradsan.probe.state.tensors import Tensors
from gradsan.torchfacts.nodes import VIEWS

_MOST_TIES = 8


@dataclass(eq=False)
class StaleGraphs(Sensor):
    history: History
    outlet: Outlet
    tensors: Tensors

    def close_pass_starting(self, run: Pass) -> None:
        latest, backward = self.history.latest_applied, run.backward
        if latest is None or not backward.reached or run.walk.oldest >= latest.sequence:
            return
        stale = self._stale_nodes(run, latest.sequence)
        makers = makers_behind(backward.roots) if stale else {}
        for node, leaf in list(stale.items()):
            maker = makers.get(sequence_of(node))
            if maker is not None and leaf.applied is not None and maker.clock > leaf.applied.clock:
                del stale[node]
        if stale:
            copies = list(_copies(run, stale, makers))
            run.endings.append(lambda: self.outlet.emit(*copies))

    def _stale_nodes(self, run: Pass, before: int) -> dict[Any, Leaf]:
        """The nodes that read a leaf, directly or through views, before its last update."""
        reached = set(run.backward.reached)
        viewed: dict[Any, Leaf] = {}
        stale = {}
        for node in takewhile(lambda node: sequence_of(node) < before, reversed(run.walk.nodes)):
            for child, _ in node.next_functions:
                leaf = self.tensors.known_leaf(child.variable) if type(child) is ACCUMULATOR else viewed.get(child)
                if leaf is None or leaf not in reached:
                    continue
                if name_of(node) in VIEWS:
                    viewed[node] = leaf
                elif leaf.applied is not None and sequence_of(node) < leaf.applied.sequence:
                    stale[node] = leaf
        return stale


def _copies(run: Pass, stale: dict[Any, Leaf], makers: dict[int, Value]) -> Iterator[StaleCopy]:
    """One for each node at which the new graph meets the old."""
    walk, boundary = run.walk, min(leaf.applied.sequence for leaf in stale.values() if leaf.applied)
    above, oldest = walk.leading_to(stale), min(map(sequence_of, stale))
    ties: dict[Any, Any] = {}
    for node in walk.nodes:
        if sequence_of(node) >= boundary:
            ties |= {child: node for child in children_of(node) if child in above and sequence_of(child) < boundary}
    for tie, user in list(ties.items())[:_MOST_TIES] or [(next(iter(walk.nodes)), None)]:
        below = {id(tensor) for tensor in walk.variables_below([tie])}
        leaves = tuple(leaf for leaf in dict.fromkeys(stale.values()) if id(leaf.tensor()) in below)
        sides = makers.get(sequence_of(tie)), user and makers.get(sequence_of(user))
        is_cast = tie in stale and name_of(tie) == "ToCopy"
        yield StaleCopy(run.backward, leaves, sequence_of(tie), *sides, oldest, is_cast)
