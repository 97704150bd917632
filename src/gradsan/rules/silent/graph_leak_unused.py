"""Finds graphs that pile up within one step and that no backward ever uses, as in validation with grad on."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter

from gradsan.findings.model import Finding
from gradsan.history.log import History
from gradsan.history.tracing import ancestors, breadth_first
from gradsan.history.values import Leaf, Stack, Value
from gradsan.rules.base import Detector
from gradsan.rules.shared.story import DETACH, Story
from gradsan.rules.shared.words import quoted, written_name
from gradsan.rules.suspects import Suspect, Suspects
from gradsan.source.flow import adds_to
from gradsan.source.keepers import Keeper, find_keeper
from gradsan.source.results import given_name
from gradsan.source.syntax import frames_of, innermost
from gradsan.torchfacts.operators import ADDING, name_set

NAME = "graph-leak"
# How many forward passes must be held at once.
_MANY = 20
_JOINING = name_set("cat concat concatenate stack hstack vstack")
_MOST_ANCESTORS, _MOST_HEAPS, _MOST_LINES = 4000, 16, 20_000


@dataclass(frozen=True)
class _Gathered:
    """Results of one line that were all alive at once."""

    results: list[Value]
    # The line by which they were found.
    line: Stack
    # The last sum that they were added to, if any.
    total: Value | None = None
    # They were added up or joined. A bare list at the end of a run may be an episode that was interrupted.
    is_complete: bool = True


@dataclass(eq=False)
class _Heap(Suspect):
    """Gathered results of separate forward passes. The evidence is 1 once no backward can use them."""

    patience, patience_at_exit = 1, 0
    results: list[Value]
    total: Value | None
    leaves: list[Leaf]
    # They, the last one's forward pass, and all that was computed from those.
    derived: set[Value]
    is_complete: bool

    def needs_close_step(self, step: int) -> bool:
        return not self.is_judged and super().needs_close_step(step)


class UnusedGraphs:
    def __init__(self, detector: Detector) -> None:
        self._context = detector.context
        self._heaps = Suspects[_Heap](detector, self._tell)
        # The lines that need no second look: their results were differentiated, or are reported.
        self._settled: set[Stack] = set()
        self._clock = 0

    def resumed(self) -> None:
        """A pass that was not watched may have used them."""
        for key in [key for key, heap in self._heaps.items() if not heap.is_judged]:
            del self._heaps[key]

    def look_at(self, calls: Sequence[Value], *, at_exit: bool = False) -> None:
        """Call this with the calls of each close step."""
        history, since = self._context.history, self._clock
        self._clock = history.tick()
        self._search(calls)
        passes = [backward for backward in history.backwards if backward.clock > since] if self._heaps else []
        for key, heap in list(self._heaps.items()):
            if not heap.derived:
                continue
            for call in calls:
                if call.tracked and not call.is_cut and not heap.derived.isdisjoint(call.inputs):
                    heap.derived.add(call)
            later = [backward for backward in passes if backward.clock > heap.results[0].clock]
            if any(not heap.derived.isdisjoint(backward.roots) for backward in later):
                self._heaps.withdraw(self._heaps.pop(key))
            elif not heap.is_judged and not all(backward.roots for backward in later):
                del self._heaps[key]
            else:
                self._weigh(heap, at_exit)

    def _weigh(self, heap: _Heap, at_exit: bool) -> None:
        is_gone = all(value() is None for value in heap.derived)
        made = heap.results[-1].clock
        # After an update, a backward through them would use old weights.
        is_stale = any(leaf.applied is not None and leaf.applied.clock > made for leaf in heap.leaves)
        is_after_training = at_exit and heap.is_complete and any(leaf.applied is not None for leaf in heap.leaves)
        heap.evidence = int(heap.evidence or is_gone or is_stale or is_after_training)
        self._heaps.review(heap)
        if is_gone:
            heap.derived.clear()

    def _search(self, calls: Sequence[Value]) -> None:
        history = self._context.history
        counts = Counter(map(attrgetter("stack"), calls))
        repeated = {stack for stack, count in counts.items() if count >= _MANY} - self._settled
        if not repeated or len(self._settled) > _MOST_LINES:
            return
        tracked = [call for call in calls if call.tracked and call.leaf is None]
        roots = [root for backward in history.backwards if backward.clock > calls[0].clock for root in backward.roots]
        used = set(ancestors(roots, across_cuts=False))
        # One look is enough at a line that builds no graph, or is part of training.
        self._settled |= repeated - {call.stack for call in tracked} | repeated & {value.stack for value in used}
        for gathered in _gathered(tracked, repeated - self._settled, history):
            if len(gathered.results) >= _MANY and gathered.line not in self._heaps and len(self._heaps) < _MOST_HEAPS:
                self._suspect(gathered, used)

    def _suspect(self, gathered: _Gathered, used: set[Value]) -> None:
        results = gathered.results
        before, last = map(_behind, results[-2:])
        fresh, common = last - before, last & before
        leaves = [value.leaf for value in common if value.leaf is not None and value.leaf.is_parameter]
        # Each has to be a forward pass of its own through the same weights: no layer of a model, and no time step.
        weighted = [call for call in fresh if any(source.leaf in leaves for source in call.inputs)]
        is_recurrent = not {call.stack for call in fresh}.isdisjoint(call.stack for call in common if call.inputs)
        takes_data = any(not source.tracked for call in fresh for source in call.inputs)
        if not weighted or is_recurrent or not takes_data or results[-2].stack != results[-1].stack:
            return
        if not used.isdisjoint(weighted):
            self._settled.add(gathered.line)
        elif not any(h.results[-1] in last or results[-1] in _behind(h.results[-1]) for h in self._heaps.values()):
            heap = _Heap(results, gathered.total, leaves, {*results, *weighted}, gathered.is_complete)
            heap.seen_step, self._heaps[gathered.line] = self._context.history.step, heap

    def _tell(self, heap: _Heap) -> Finding | None:
        keeper = _keeper_of(heap)
        cause = keeper.syntax if keeper else innermost(heap.results[-1].stack).inferred()
        name = quoted(keeper.name if keeper else None, "something")
        message = f"{name} keeps the graphs of {len(heap.results)} forward passes alive, and no backward uses them"
        story = Story(NAME, message, cause, heap.results[-1].step, "warning" if heap.evidence else "note")
        made = [syntax for syntax in frames_of(heap.results[-1].stack) if syntax.scope is cause.scope]
        story.then(made[0] if made else heap.results[-1].stack, "this is computed with grad on")
        story.then(cause, f"{name} keeps each result together with its graph")
        story.note("each graph holds the activations of its whole batch, since no backward frees them")
        if keeper is not None:
            story.help("keep the value without its graph", "detach", cause, name=keeper.stored, goal=DETACH)
        return story.help("run this loop under `torch.no_grad()`, which also saves building the graphs").finding


def _behind(result: Value) -> set[Value]:
    return set(islice(ancestors([result], across_cuts=False), _MOST_ANCESTORS))


def _gathered(calls: list[Value], lines: set[Stack], history: History) -> Iterator[_Gathered]:
    """What these lines made in numbers, and what was added up, joined, or is still alive."""
    own = [call for call in calls if call.stack in lines]
    for line, total in {call.stack: call for call in own if call.op.name in ADDING | _JOINING}.items():
        yield _Gathered(_terms_of(total), line, total)
    for call in calls if lines else ():
        if call.op.name in _JOINING and len(call.inputs) >= _MANY and call.inputs[-1].stack in lines:
            yield _Gathered([source for source in call.inputs if source.tracked], call.inputs[-1].stack)
    alive: dict[Stack, list[Value]] = {}
    for call in own:
        if call() is not None and history.is_current(call):
            alive.setdefault(call.stack, []).append(call)
    # The latest line first: the graphs of its results keep those of the lines before it alive.
    for line, results in reversed(alive.items()):
        yield _Gathered(results, line, is_complete=False)


def _terms_of(total: Value) -> list[Value]:
    """What was added to a running sum, oldest first."""

    def earlier(link: Value) -> list[Value]:
        return [s for s in link.inputs if s.stack == total.stack and s.op.name in ADDING | _JOINING][:1]

    links = breadth_first([total], earlier)
    chain = set(links)
    return [term for link in reversed(links) for term in [s for s in link.inputs if s.tracked and s not in chain][-1:]]


def _keeper_of(heap: _Heap) -> Keeper | None:
    if heap.total is not None:
        syntax = innermost(heap.total.stack)
        name = written_name(syntax) if adds_to(syntax.statement, written_name(syntax)) else given_name(syntax)
        # In `sum(losses)` the list held them all before the sum began.
        if name is not None and heap.total.inputs and heap.results[-1].clock > _first_link(heap.total).clock:
            return Keeper(syntax.whole_statement(), name, is_store=True)
    keeper = find_keeper(heap.results[-1].stack)
    return keeper if keeper is not None and keeper.name is not None else None


def _first_link(total: Value) -> Value:
    return breadth_first([total], lambda link: [s for s in link.inputs if s.stack == total.stack][:1])[-1]
