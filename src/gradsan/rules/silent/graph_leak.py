from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from operator import attrgetter

from gradsan.common.units import counted
from gradsan.findings.model import Finding
from gradsan.history.events import StepEnded
from gradsan.history.tracing import ancestors, unaliased
from gradsan.history.values import Leaf, Value
from gradsan.rules.base import Context, Detector, Rule, handles
from gradsan.rules.shared.carrying import Carried, find_carried, suggest_detaching
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import quoted
from gradsan.rules.silent.graph_leak_unused import NAME, UnusedGraphs
from gradsan.rules.suspects import RECENT_STEPS, Suspect, Suspects
from gradsan.source.keepers import find_store
from gradsan.source.syntax import innermost

# How many steps' graphs must be held: to look closer, for a note, for a warning at the end, and for one at once.
_SUSPICIOUS, _NOTED, _AT_EXIT, _ESTABLISHED = 3, 8, 20, 32
# A pile that gets this high is a leak even if each epoch starts it again.
_NEVER_FORGIVEN = 100
_LEAVES_FOLLOWED = 64
_MOST_PILES = 2000
_MOST_HELD = 512


@dataclass(eq=False)
class _Pile(Suspect):
    """The graphs that the results of one call keep alive. The evidence is the updates in a row in which it grew."""

    # One result from each step in which one outlived the step.
    held: list[Value] = field(default_factory=list)
    leaves: list[Leaf] | None = None
    size: int = 0
    clock: int = 0
    is_bounded: bool = False
    is_chain: bool = False
    # Told early, while the history still knows how it began.
    story: Story | None = None
    name: str = ""

    def is_ripe(self, *, at_exit: bool) -> bool:
        return self.evidence >= (_NOTED if at_exit else _NEVER_FORGIVEN if self.is_bounded else _ESTABLISHED)

    def needs_close_step(self, step: int) -> bool:
        """Also once it is reported, to see whether it stops growing."""
        return 2 <= self.evidence < _MOST_HELD and not self.is_bounded and self.seen_step >= step - RECENT_STEPS


class GraphLeak(Detector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._piles = Suspects[_Pile](self, self._judge)
        # The values that outlived their step, and how many steps' graphs each links.
        self._spans: dict[Value, int] = {}
        self._sweep_at = 0
        self._unused = UnusedGraphs(self)

    def finish(self) -> None:
        self._unused.look_at(self.context.history.calls_of_step(), at_exit=True)

    def resumed(self) -> None:
        self._unused.resumed()
        # The piles have grown unseen, so their sizes can no longer be compared.
        for stack in [stack for stack, pile in self._piles.items() if not pile.is_bounded]:
            del self._piles[stack]

    @handles(StepEnded)
    def step_ended(self, event: StepEnded) -> None:
        self._unused.look_at(event.calls)
        is_current = self.context.history.is_current
        results = [v for v in event.calls if v() is not None and v.tracked and v.leaf is None]
        alive = {v.stack: v for v in results if v.inputs or v.stack in self._piles}
        spans = self._inherited_spans(event.calls)
        # A long validation has pushed their inputs out of the history, so a chain is taken to go on.
        spans |= {
            v: pile.size for v in results if not v.inputs and (pile := self._piles.get(v.stack)) and pile.is_chain
        }
        if len(self._spans) > self._sweep_at:
            self._spans = {value: span for value, span in self._spans.items() if is_current(value)}
            self._sweep_at = max(2 * len(self._spans), _MOST_HELD)
        for value in filter(is_current, alive.values()):
            self._spans[value] = spans.get(value, 0) + 1
            if value.stack in self._piles or len(self._piles) < _MOST_PILES:
                self._grow(self._piles.get(value.stack) or self._piles.setdefault(value.stack, _Pile()), value)

    def _inherited_spans(self, calls: Sequence[Value]) -> dict[Value, int]:
        """For each call that builds on earlier steps' graphs, how many steps those span."""
        spans: dict[Value, int] = {}
        # Most steps build on none, and this test runs no Python code for each call.
        if self._spans.keys().isdisjoint(chain.from_iterable(map(attrgetter("inputs"), calls))):
            return spans
        for value in calls:
            for source in value.inputs if value.tracked and value.leaf is None else ():
                span = self._spans.get(source) or spans.get(source, 0)
                if span > spans.get(value, 0) and source.tracked:
                    spans[value] = span
        return spans

    def _grow(self, pile: _Pile, value: Value) -> None:
        # A tensor that was written to since is a later link of a chain, not one more graph.
        pile.held = [*filter(self.context.history.is_current, pile.held[-_MOST_HELD:]), value]
        span, before = self._spans[value], pile.size
        pile.size, pile.is_chain = max(len(pile.held), span), span > 1 and span >= len(pile.held) - 1
        if pile.size <= before and pile.size < _MOST_HELD:
            self._stopped(pile)
        elif pile.size >= 2 and self._is_trained(pile, value):
            self._rose(pile, value)
        pile.clock, pile.seen_step = self.context.history.tick(), value.step

    def _is_trained(self, pile: _Pile, value: Value) -> bool:
        """Whether its parameters were updated since it last grew. If not, it is an episode or an unrolled loop."""
        if pile.leaves is None:
            behind = list(islice(ancestors([value], across_cuts=False), 4000))
            # A list of `w.clone()` holds no more than the copies that were asked for.
            is_copy = not pile.is_chain and all(unaliased(source).leaf or not source.tracked for source in value.inputs)
            is_copy &= value.op.name in {"clone", "cpu", "to"} or value.op.aliases
            pile.leaves = [] if is_copy else [v.leaf for v in behind if v.leaf is not None][:_LEAVES_FOLLOWED]
        return any(leaf.applied is not None and leaf.applied.clock > pile.clock for leaf in pile.leaves)

    def _stopped(self, pile: _Pile) -> None:
        if pile.evidence and (pile.evidence < _NEVER_FORGIVEN or pile.size >= pile.evidence):
            pile.is_bounded, pile.evidence = pile.is_bounded or pile.evidence >= _SUSPICIOUS, 0
            self._piles.withdraw(pile, may_return=True)

    def _rose(self, pile: _Pile, value: Value) -> None:
        pile.evidence += 1
        if pile.evidence >= _SUSPICIOUS and pile.story is None:
            if pile.is_chain or self.context.names.is_held(pile.held[-2]):
                pile.story, pile.name = _tell(value if pile.is_chain else pile.held[-2], pile.is_chain, self.context)
            else:
                # Only a graph holds these, so whatever holds that graph is the cause.
                pile.leaves, pile.evidence = [], 0
        self._piles.review(pile)

    def _judge(self, pile: _Pile) -> Finding | None:
        told = {other.held[-1] for other in self._piles.values() if other.finding is not None and other.is_chain}
        # What is computed from a growing chain grows with it.
        if pile.story is None or (pile.is_chain and not told.isdisjoint(ancestors(pile.held[-1:], across_cuts=False))):
            return None
        held = f"one graph that spans {pile.size} steps" if pile.is_chain else f"the graphs of {pile.size} steps"
        is_sure = pile.evidence >= (_NEVER_FORGIVEN if pile.is_bounded else _AT_EXIT)
        finding = pile.story.finding
        finding.severity, finding.step = "warning" if is_sure else "note", pile.held[-1].step
        finding.message = f"{pile.name} keeps {held} alive, and each step adds to it"
        return finding


def _tell(value: Value, is_chain: bool, context: Context) -> tuple[Story, str]:
    carried = find_carried(None, value, None, value.stack, context, after_failure=False)
    if not is_chain and (carried is None or not carried.keeper.is_store):
        # A hook or a library may have stored it.
        store = find_store(value.stack, context.names.holders(value, after_failure=False))
        carried = Carried(value, store) if store else carried
    story = Story(NAME, "", carried.keeper.syntax if carried else innermost(value.stack), None, "warning")
    if carried is None or not (is_chain or carried.keeper.is_store):
        story.finding.cause = innermost(value.stack).inferred().place
        story.then(innermost(value.stack).inferred(), "something keeps this result together with its graph")
        story.help("where it is stored, store its `.detach()` or `.item()`")
        carried = None
    else:
        carried.is_recurrent = is_chain
        carried.tell(story)
        story.in_every_step()
        backward = next((b.stack for b in reversed(context.history.backwards) if b.accumulates), ())
        suggest_detaching(story, carried, backward)
    fresh = (v for v in ancestors([value], across_cuts=False) if v.step >= value.step - (not is_chain))
    nodes = len({sequence for call in fresh for sequence in range(call.first, call.last)})
    story.note(f"it grows by about {counted(nodes, 'node')} a step, with any saved tensors that backward has not freed")
    return story, quoted(carried.keeper.name if carried else None, "something")


RULE = Rule(
    NAME,
    "the graphs of past steps are kept, and memory grows without bound",
    why="""
        A tensor holds its whole graph. A list of losses, `total += loss`, or a running statistic that is updated
        without `detach()` keeps one more graph in each step, with all the activations that backward did not free.

        It is a warning after 32 updates of steady growth, or after 20 if the run ends there, and a note from 8.

        A validation loop without `no_grad` does the same within one step, if it adds up or collects its results as
        tensors. That is a warning when 20 forward passes are held at once, and then dropped or outdated by an update
        with no backward through any of them.
    """,
    example="""
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        losses = []
        for step in range(40):
            loss = model(torch.randn(8, 2)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
      -     losses.append(loss)
      +     losses.append(loss.detach())
    """,
    leaves_alone="""
        A bounded number of graphs, such as the last or best loss. A graph that grows between updates and is then
        consumed: backprop through time, an episode, an inner loop. Lists of cloned weights. Growth that stops, or is
        released before 100 steps, is withdrawn.
    """,
    cannot_see="""
        A validation loop in a lightly watched step, unless it calls `eval()` or other code that is new. Results in a
        list that is dropped within its step, and never summed or joined as tensors.
    """,
    detector=GraphLeak,
    sensors=("gradients",),
    supersedes=("stale-value",),
    recipe="`gradsan.recipes.RunningBatchNorm` keeps running moments without their graph.",
)
