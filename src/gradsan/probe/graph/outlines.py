"""Remembers how a graph's nodes are linked, to follow an answer from the device once the graph is gone."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from gradsan.history.tracing import breadth_first, leading_to
from gradsan.history.values import Leaf
from gradsan.probe.graph.nodes import stays_finite
from gradsan.probe.graph.snapshots import leaf_for
from gradsan.probe.graph.walk import Walk
from gradsan.probe.state.tensors import Tensors


@dataclass(eq=False, slots=True)
class Stub:
    """Stands for a node."""

    # The `id` that the node had.
    key: int
    name: str = ""
    sequence: int = 0
    stays_finite: bool = True
    leaf: Leaf | None = None
    # For each edge.
    children: list["Stub | None"] = field(default_factory=list)


@dataclass(frozen=True)
class Layout:
    """What the graphs of most steps have in common. Nodes go by their place in the walk, with the accumulators last."""

    names: list[str]
    stay_finite: list[bool]
    edges: list[list[int | None]]
    size: int

    @classmethod
    def of(cls, walk: Walk) -> "Layout":
        places = {node: at for at, node in enumerate((*walk.nodes, *walk.accumulators))}
        edges = [[places.get(child) for child, _ in node.next_functions] for node in walk.nodes]
        return cls([node.name() for node in walk.nodes], list(map(stays_finite, walk.nodes)), edges, len(places))


class Outline:
    """Cheap to make, and holds no node."""

    def __init__(self, walk: Walk, tensors: Tensors, layout: Layout | None = None) -> None:
        self._keys, self._sequences = list(map(id, (*walk.nodes, *walk.accumulators))), walk.sequences
        self.layout = layout if layout and layout.size == len(self._keys) else Layout.of(walk)
        self._leaves = [leaf_for(node.variable, tensors) for node in walk.accumulators]

    @cached_property
    def stubs(self) -> dict[int, Stub]:
        """By key, newest first."""
        layout = self.layout
        stubs = list(map(Stub, self._keys, layout.names, self._sequences, layout.stay_finite))
        stubs += [Stub(key, leaf=leaf) for key, leaf in zip(self._keys[len(stubs) :], self._leaves, strict=True)]
        for stub, edges in zip(stubs, layout.edges, strict=False):
            stub.children = [None if at is None else stubs[at] for at in edges]
        return {stub.key: stub for stub in stubs}

    def leaves_below(self, key: int, edges: Iterable[int]) -> list[Leaf]:
        """The leaves that these edges of a node lead to."""
        children = self.stubs[key].children
        found = breadth_first(filter(None, (children[at] for at in edges)), lambda stub: filter(None, stub.children))
        return [stub.leaf for stub in found if stub.leaf is not None]

    def leading_to(self, targets: Iterable[Stub]) -> set[Stub]:
        """The stubs from which one of `targets` can be reached, with those targets."""
        return leading_to(targets, self.stubs.values(), lambda stub: stub.children)
