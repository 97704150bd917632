"""Says where in a graph a NaN could arise, and at which few gradients it would show."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from gradsan.history.values import Leaf
from gradsan.probe.graph.nodes import is_singular, name_of, stays_finite
from gradsan.probe.graph.outlines import Layout
from gradsan.probe.graph.walk import Walk
from gradsan.probe.state.tensors import Tensors
from gradsan.torchfacts.nodes import STAYS_FINITE, bare_name

_MOST_SENTINELS = 8
# Walking further in each light step would cost too much.
_FARTHEST_HOOK = 64
_SHORT_VECTOR = 128


@dataclass
class Risks:
    # The types of the graph's nodes, newest first.
    kinds: list[type]
    # A NaN from any likely node reaches one of these small CPU leaves. With each, whether it is a short real vector.
    sentinels: dict[Leaf, bool]
    # How many nodes to walk to find the singular ones near the loss.
    reach: int
    has_risky_nodes: bool
    # Kept by whoever needs it first.
    layout: Layout | None = None

    @classmethod
    def of(cls, walk: Walk, tensors: Tensors, is_on_host: Callable[[Any], bool], inside: Iterable[Any]) -> "Risks":
        """`inside` are the sentinels for the calls in compiled regions, which the graph does not show."""
        # Reading a value on another device would make the program wait for it.
        may_read = all(is_on_host(node.variable) for node in walk.accumulators)
        near = [at for at, node in enumerate(islice(walk.nodes, _FARTHEST_HOOK)) if is_singular(node)]
        sentinels = {
            tensors.leaf_of(leaf): leaf.dim() == 1 and len(leaf) <= _SHORT_VECTOR and not leaf.is_complex()
            for leaf in islice(chain(inside, _sentinels(walk)), _MOST_SENTINELS * may_read)
        }
        reach = near[-1] + 1 if near and sentinels else 0
        return cls(walk.kinds, sentinels, reach, bool(risky_nodes(walk)))


def _sentinels(walk: Walk) -> Iterator[Any]:
    accumulators = {id(node.variable): node for node in walk.accumulators}
    covered: set[Any] = set()
    for node in [node for node in reversed(walk.nodes) if not stays_finite(node)] or islice(walk.nodes, 1):
        if node not in covered:
            smallest = min(walk.variables_below([node]), key=lambda leaf: leaf.numel(), default=None)
            if smallest is None:
                return
            yield smallest
            covered |= walk.leading_to([accumulators[id(smallest)]])


def risky_nodes(walk: Walk) -> list[Any]:
    """The nodes that could make a NaN although the loss is finite. The criterion at the root cannot."""
    kinds = {kind for kind in set(walk.kinds) if bare_name(kind.__name__) not in STAYS_FINITE}
    nodes = [node for node in walk.nodes if type(node) in kinds and not stays_finite(node)] if kinds else []
    root, *below = list(islice(walk.nodes, 2)) or [None]
    criterion = [root, *below] if root is not None and name_of(root) == "NllLoss" else [root]
    return [node for node in nodes if node not in criterion or name_of(node) not in {"LogSoftmax", "MseLoss"}]
