"""Remembers the last closely watched graph of each backward call, to make sense of lightly watched ones."""

from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from itertools import islice
from typing import TYPE_CHECKING, Any

from gradsan.history.events import Backward
from gradsan.history.stacks import Stack
from gradsan.history.values import Leaf, Value
from gradsan.probe.graph.nodes import is_singular, risky_nodes, stays_finite
from gradsan.probe.graph.walk import Walk

if TYPE_CHECKING:
    from gradsan.probe.core import Probe

_MOST_TEMPLATES = 64
_MOST_SENTINELS = 8
_MOST_ALIGNED = 1000
# Walking further in each light step would cost too much.
_FARTHEST_HOOK = 64


@dataclass
class Template:
    # The graph's nodes, newest first.
    kinds: list[type]
    sequences: list[int]
    # A few small leaves on the CPU. A NaN from any likely node reaches one of them.
    sentinels: list[Leaf]
    # How many nodes to walk to find the singular ones near the loss.
    reach: int
    has_risky_nodes: bool
    makers: list[Value | None] = field(default_factory=list)


class _Gone:
    """Gives a Value a tensor that no longer exists."""


class Templates:
    def __init__(self, probe: "Probe") -> None:
        self._probe = probe
        self.settled: dict[Stack, Template] = {}
        self._recent: dict[Stack, Template] = {}

    def record(self, backward: Backward, walk: Walk) -> Template | None:
        kinds, last = walk.kinds, self._recent.get(backward.stack)
        if last is not None and last.kinds == kinds and all(leaf.tensor() is not None for leaf in last.sentinels):
            last.sequences = walk.sequences
        elif last is not None or len(self._recent) < _MOST_TEMPLATES:
            near = [at for at, node in enumerate(islice(walk.nodes, _FARTHEST_HOOK)) if is_singular(node)]
            sentinels = self._sentinels(walk)
            reach = near[-1] + 1 if near and sentinels else 0
            self._recent[backward.stack] = Template(kinds, walk.sequences, sentinels, reach, bool(risky_nodes(walk)))
        return self._recent.get(backward.stack)

    def _sentinels(self, walk: Walk) -> list[Leaf]:
        accumulators = {id(node.variable): node for node in walk.accumulators}
        covered: set[Any] = set()
        chosen: list[Leaf] = []
        risky = [node for node in reversed(walk.nodes) if not stays_finite(node)]
        for node in risky or islice(walk.nodes, 1):
            if node in covered:
                continue
            smallest = min(walk.variables_below([node]), key=lambda leaf: leaf.numel(), default=None)
            # Reading a value on another device would make the program wait for it.
            if smallest is None or not smallest.is_cpu or len(chosen) == _MOST_SENTINELS:
                break
            chosen.append(self._probe.tensors.leaf_of(smallest))
            chosen[-1].is_short_vector = smallest.dim() == 1 and len(smallest) <= 128 and not smallest.is_complex()
            covered |= walk.leading_to([accumulators[id(smallest)]])
        return chosen

    def settle(self) -> None:
        """The window ends: look up the calls, while the history still has them."""
        makers = self._probe.history.makers()
        for place, template in self._recent.items():
            found = [makers.get(sequence) for sequence in template.sequences]
            if any(found) or place not in self.settled:
                self.settled[place] = replace(template, makers=found)

    def infer(self, backward: Backward, walk: Walk) -> dict[int, Value]:
        """Give each node the call that made its counterpart in the template."""
        own = self.settled.get(backward.stack)
        template = own or max(self.settled.values(), key=lambda each: len(each.kinds), default=None)
        inferred: dict[int, Value] = {}
        if template is None:
            return inferred
        # Nodes from before the last update belong to an earlier step's graph, which is matched on its own.
        updates = self._probe.history.updates
        since = updates[-1].sequence if updates else 0
        fresh = sum(number >= since for number in walk.sequences)
        pairs = _aligned(walk.kinds[:fresh], template.kinds)
        pairs += [(fresh + ours, theirs) for ours, theirs in _aligned(walk.kinds[fresh:], template.kinds)]
        stacks: dict[Stack, Stack] = {}
        for ours, theirs in pairs:
            if (maker := template.makers[theirs]) is not None:
                if maker.stack not in stacks:
                    stacks[maker.stack] = tuple(replace(entry, is_inferred=True) for entry in maker.stack)
                step = backward.step - (ours >= fresh)
                inferred[walk.sequences[ours]] = _stand_in(maker, stacks[maker.stack], walk.sequences[ours], step)
        return inferred


def _stand_in(maker: Value, stack: Stack, sequence: int, step: int) -> Value:
    value = Value(_Gone())
    value.op, value.stack, value.inputs, value.tracked = maker.op, stack, (), True
    value.first, value.last, value.clock, value.step = sequence, sequence + 1, maker.clock, step
    value.grad_off = value.leaf = value.marks = None
    return value


def _aligned(ours: list[type], theirs: list[type]) -> list[tuple[int, int]]:
    """Pairs of indices. Both ends usually match, and only the middle needs a search."""
    shorter = min(len(ours), len(theirs))
    tail = next((at for at in range(shorter) if ours[-1 - at] is not theirs[-1 - at]), shorter)
    head = next((at for at in range(shorter - tail) if ours[at] is not theirs[at]), shorter - tail)
    pairs = [(at, at) for at in range(head)] + [(len(ours) - 1 - at, len(theirs) - 1 - at) for at in range(tail)]
    middles = ours[head : len(ours) - tail], theirs[head : len(theirs) - tail]
    if max(map(len, middles)) <= _MOST_ALIGNED:
        for block in SequenceMatcher(None, *middles, autojunk=False).get_matching_blocks():
            pairs += [(head + block.a + at, head + block.b + at) for at in range(block.size)]
    return pairs
