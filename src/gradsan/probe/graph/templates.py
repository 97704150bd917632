"""Remembers the last closely watched graph of each backward call, to make sense of lightly watched ones."""

from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher

from gradsan.history.log import History
from gradsan.history.values import COMPILED_IN, Backward, Mark, Stack, Value
from gradsan.probe.graph.walk import Walk

_MOST_TEMPLATES = 64
_MOST_ALIGNED = 1000
# On a stand-in: the call in the closely watched step.
COUNTERPART = Mark[Value]()


@dataclass
class _Template:
    # The graph's nodes, newest first.
    kinds: list[type]
    sequences: list[int]
    makers: list[Value | None] = field(default_factory=list)


class _Gone:
    """Gives a Value a tensor that no longer exists."""


class Templates:
    def __init__(self, history: History) -> None:
        self._history = history
        self._settled: dict[Stack, _Template] = {}
        self._recent: dict[Stack, _Template] = {}

    def record(self, backward: Backward, walk: Walk) -> None:
        if backward.stack in self._recent or len(self._recent) < _MOST_TEMPLATES:
            self._recent[backward.stack] = _Template(walk.kinds, walk.sequences)

    def settle(self) -> None:
        """As light steps begin, look up the call behind each node, while the history still has them."""
        makers = self._history.makers()
        for stack, template in self._recent.items():
            found = [makers.get(sequence) for sequence in template.sequences]
            if any(found) or stack not in self._settled:
                self._settled[stack] = replace(template, makers=found)

    def infer(self, backward: Backward, walk: Walk) -> None:
        """Put into `History.inferred`, for each node, the call that made its counterpart in the template."""
        own = self._settled.get(backward.stack)
        template = own or max(self._settled.values(), key=lambda each: len(each.kinds), default=None)
        inferred = self._history.inferred = {}
        if template is None:
            return
        # Nodes from before the last update belong to an earlier step's graph, which is matched on its own.
        updates = self._history.updates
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


def _stand_in(maker: Value, stack: Stack, sequence: int, step: int) -> Value:
    value = Value(_Gone())
    value.op, value.stack, value.inputs, value.tracked = maker.op, stack, (), True
    value.first, value.last, value.clock, value.step = sequence, sequence + 1, maker.clock, step
    value.setup, value.grad_off, value.leaf, value.marks = maker.setup, None, None, {COUNTERPART: maker}
    if region := COMPILED_IN.on(maker):
        COMPILED_IN.put(
            value, _stand_in(region, tuple(replace(x, is_inferred=True) for x in region.stack), sequence, step)
        )
    return value


def _aligned(ours: list[type], theirs: list[type]) -> list[tuple[int, int]]:
    """The indices of the nodes that correspond. Both ends usually match, and only the middle needs a search."""
    shorter = min(len(ours), len(theirs))
    tail = next((at for at in range(shorter) if ours[-1 - at] is not theirs[-1 - at]), shorter)
    head = next((at for at in range(shorter - tail) if ours[at] is not theirs[at]), shorter - tail)
    pairs = [(at, at) for at in range(head)] + [(len(ours) - 1 - at, len(theirs) - 1 - at) for at in range(tail)]
    middles = ours[head : len(ours) - tail], theirs[head : len(theirs) - tail]
    if max(map(len, middles)) <= _MOST_ALIGNED:
        for block in SequenceMatcher(None, *middles, autojunk=False).get_matching_blocks():
            pairs += [(head + block.a + at, head + block.b + at) for at in range(block.size)]
    return pairs
