"""Walks autograd's graph, and leaves it safe to free."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from heapq import heappop, heappush
from typing import Any

from gradsan.history.tracing import breadth_first, leading_to
from gradsan.history.values import Backward
from gradsan.probe.graph.unwinding import SEGMENT, add_joints
from gradsan.probe.private import ACCUMULATOR, keep_from_compiler
from gradsan.probe.sequences import sequence_of

# How far back a graph is read to explain or draw it. The checks of a close pass read all of it.
DEEPEST = 10_000


def _call_hook(hook: Callable[[Any, Any], None], outgoing: Any, incoming: Any) -> None:
    hook(outgoing, incoming)


# A backward pass may start inside a compiled function, whose compiler would take our hooks for the program's.
keep_from_compiler(_call_hook, callees_too=True)


@dataclass
class Walk:
    """The nodes of a graph. It keeps their activations alive, so drop it as soon as the pass ends."""

    # An ordered set, newest first, as the engine runs them. Their edges are read when needed: on a large graph,
    # keeping those tuples sets off full garbage collections that cost more than the walk.
    nodes: dict[Any, None] = field(default_factory=dict)
    accumulators: list[Any] = field(default_factory=list)
    # The number of each of `nodes`.
    sequences: list[int] = field(default_factory=list)
    is_cut_off: bool = False
    _hooks: list[Any] = field(default_factory=list)

    @property
    def oldest(self) -> int:
        return self.sequences[-1] if self.sequences else 0

    def after(self, node: Any, hook: Callable[[Any, Any], None]) -> None:
        """Call `hook` with the outgoing and incoming gradients once the node has run, until `release`."""
        self._hooks.append(node.register_hook(partial(_call_hook, hook)))

    def before(self, node: Any, hook: Callable[[Any, Any], None]) -> None:
        """The same just before it runs, with its edges standing in for the outgoing gradients."""
        edges = [child and True for child, _ in node.next_functions]
        self._hooks.append(node.register_prehook(partial(_call_hook, hook, edges)))

    def release(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    @cached_property
    def kinds(self) -> list[type]:
        return list(map(type, self.nodes))

    def variables_below(self, nodes: Iterable[Any]) -> list[Any]:
        """The leaf tensors that can be reached from these nodes."""
        found = breadth_first(nodes, lambda node: children_of(node) if node in self.nodes else ())
        return [node.variable for node in found if type(node) is ACCUMULATOR]

    def leading_to(self, targets: Iterable[Any]) -> set[Any]:
        """The nodes from which one of `targets` can be reached, with those targets."""
        return leading_to(targets, self.nodes, children_of)


@dataclass(slots=True)
class Loss:
    """What is known of the roots of a close pass."""

    # None until it has been read, which for all but a step's first pass on a device is after the pass.
    is_finite: bool | None = None


@dataclass(slots=True)
class Pass:
    """A backward pass while it runs. In a light step it has an empty walk, which a sensor may replace."""

    backward: Backward
    roots: Any
    walk: Walk
    # What to do if it ends without an error.
    endings: list[Callable[[], None]] = field(default_factory=list)
    loss: Loss = field(default_factory=Loss)


def children_of(node: Any) -> list[Any]:
    """For each edge its node, or None."""
    return [child for child, _ in node.next_functions]


def node_of(root: Any) -> Any:
    """The node of a tensor or a GradientEdge; None for a leaf."""
    return root.grad_fn if hasattr(root, "grad_fn") else root.node


def walk_graph(roots: Iterable[Any], most: int = -1) -> Walk:
    """The graph behind these nodes, down to `DEEPEST`. With `most`, only that many of its newest nodes.

    Short walks of a graph that grows add up to a long chain with no joints, so follow them with a whole one at times.
    """
    nodes = list(dict.fromkeys(filter(None, roots)))
    if most < 0 and not (walk := walk_whole(nodes, DEEPEST)).is_cut_off:
        return walk
    return _walk_in_order(nodes, most)


def walk_whole(roots: Iterable[Any], limit: float = math.inf) -> Walk:
    """Walk without counting depth, which is twice as fast. The walk is empty and cut off if it meets `limit` nodes."""
    pending = list(dict.fromkeys(filter(None, roots)))
    # An accumulator ends its path, so its number only has to tell it from other nodes.
    found = {None: -1} | {node: -1 if type(node) is ACCUMULATOR else sequence_of(node) for node in pending}
    accumulators, numbers, joints = [], {}, []
    for node in pending:
        number = found[node]
        if number < 0:
            accumulators.append(node)
            continue
        numbers[node], floor = number, number - number % SEGMENT
        for child, _ in node.next_functions:
            below = found.get(child)
            if below is None:
                below = found[child] = -1 if type(child) is ACCUMULATOR else sequence_of(child)
                pending.append(child)
            if below >= 0 and not floor <= below < number:
                joints.append(node)
        if len(pending) >= limit:
            return Walk(is_cut_off=True)
    if len(numbers) > SEGMENT:
        add_joints(joints)
    nodes = sorted(numbers, key=numbers.__getitem__, reverse=True)
    return Walk(dict.fromkeys(nodes), accumulators, sorted(numbers.values(), reverse=True))


def keep_safe_to_free(nodes: Iterable[Any]) -> None:
    """For nodes that were touched outside a whole walk."""
    add_joints(filter(_needs_joint, nodes))


def _needs_joint(node: Any) -> bool:
    number = sequence_of(node)
    below = (sequence_of(child) for child in children_of(node) if child is not None and type(child) is not ACCUMULATOR)
    return any(not number - number % SEGMENT <= each < number for each in below)


def _walk_in_order(roots: list[Any], most: int) -> Walk:
    walk = Walk()
    sequences = walk.sequences
    nodes, depths = walk.nodes, dict.fromkeys(roots, 1)
    walk.accumulators = [node for node in depths if type(node) is ACCUMULATOR]
    queue = sorted((-sequence_of(node), id(node), node) for node in depths if type(node) is not ACCUMULATOR)
    while queue:
        rank, _, node = heappop(queue)
        depth = depths[node]
        if depth >= DEEPEST:
            walk.is_cut_off = True
            continue
        if len(sequences) == most:
            break
        sequences.append(-rank)
        nodes[node] = None
        for child, _ in node.next_functions:
            if child is None:
                continue
            known = depths.get(child)
            if known is None:
                if type(child) is ACCUMULATOR:
                    walk.accumulators.append(child)
                else:
                    heappush(queue, (-sequence_of(child), id(child), child))
            elif known > depth:
                continue
            depths[child] = depth + 1
    if len(nodes) > SEGMENT:
        keep_safe_to_free(nodes)
    return walk
