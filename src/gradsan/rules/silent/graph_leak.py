from dataclasses import dataclass, field
from itertools import islice

from gradsan.findings.model import Finding, Severity
from gradsan.history.events import StepEnded
from gradsan.history.stacks import Stack
from gradsan.history.tracing import ancestors, unaliased
from gradsan.history.values import Leaf, Value
from gradsan.rules.base import Context, Rule, Tracker
from gradsan.rules.shared.carrying import Carried, find_carried, suggest_detaching
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import counted, quoted
from gradsan.source.keepers import find_store
from gradsan.source.syntax import innermost

NAME = "graph-leak"
# How many steps' graphs must be held: to look closer, for a note, for a warning at the end, and for one at once.
_SUSPICIOUS, _NOTED, _AT_EXIT, _ESTABLISHED = 3, 8, 20, 32
# A pile that gets this high is a leak even if each epoch starts it again.
_NEVER_FORGIVEN = 100
_LEAVES_FOLLOWED = 64
_MOST_PILES = 2000
_MOST_HELD = 512


@dataclass
class _Pile:
    """The graphs that the results of one call keep alive."""

    # One result from each step in which one outlived the step.
    held: list[Value] = field(default_factory=list)
    leaves: list[Leaf] | None = None
    # The steps in a row in which it grew while its parameters were updated.
    height: int = 0
    size: int = 0
    clock: int = 0
    is_bounded: bool = False
    is_chain: bool = False
    # Told early, while the history still knows how it began.
    story: Story | None = None
    name: str = ""
    finding: Finding | None = None


class GraphLeak(Tracker):
    events = (StepEnded,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._piles: dict[Stack, _Pile] = {}

    @property
    def is_suspicious(self) -> bool:
        step = self.context.history.step
        growing = (pile for pile in self._piles.values() if pile.height >= 2 and pile.held[-1].step >= step - 2)
        return any(not pile.is_bounded and pile.height < _MOST_HELD for pile in growing)

    def resumed(self) -> None:
        # The piles have grown unseen, so their sizes can no longer be compared.
        self._piles = {place: pile for place, pile in self._piles.items() if pile.is_bounded}

    def observed(self, event: object) -> None:
        if not isinstance(event, StepEnded):
            return
        alive = {v.stack: v for v in event.calls if v() is not None and v.tracked and v.leaf is None and v.inputs}
        chains = _chains(event) if self.context.history.carried_step == event.step else {}
        for stack, value in alive.items():
            if self.context.history.values.get(id(value())) is not value:
                continue
            value.mark().chain = chains.get(value, 0) + 1
            if stack in self._piles or len(self._piles) < _MOST_PILES:
                self._grow(self._piles.get(stack) or self._piles.setdefault(stack, _Pile()), value)

    def _grow(self, pile: _Pile, value: Value) -> None:
        values = self.context.history.values
        # A tensor that was written to since is a later link of a chain, not one more graph.
        pile.held = [old for old in pile.held[-_MOST_HELD:] if values.get(id(old())) is old]
        pile.held.append(value)
        chain = value.mark().chain
        size = max(len(pile.held), chain)
        before, pile.size, pile.is_chain = pile.size, size, chain > 1 and chain >= len(pile.held) - 1
        if size <= before and size < _MOST_HELD:
            self._stopped(pile)
        elif size >= 2 and self._is_trained(pile, value):
            pile.height += 1
            self._rose(pile, value)
        pile.clock = self.context.history.tick()

    def _is_trained(self, pile: _Pile, value: Value) -> bool:
        """A graph that grows between updates is an episode or an unrolled loop, which one backward will consume."""
        if pile.leaves is None:
            behind = list(islice(ancestors([value], across_cuts=False), 4000))
            # A list of `w.clone()` holds no more than the copies that were asked for.
            is_copy = not pile.is_chain and all(unaliased(source).leaf or not source.tracked for source in value.inputs)
            is_copy &= value.op.name in {"clone", "cpu", "to"} or value.op.aliases
            pile.leaves = [] if is_copy else [v.leaf for v in behind if v.leaf is not None][:_LEAVES_FOLLOWED]
        return any(leaf.applied is not None and leaf.applied.clock > pile.clock for leaf in pile.leaves)

    def _stopped(self, pile: _Pile) -> None:
        if pile.height >= _NEVER_FORGIVEN and pile.size < pile.height:
            return
        pile.is_bounded |= pile.height >= _SUSPICIOUS
        pile.height = 0
        if pile.finding is not None:
            self.context.withdraw(pile.finding)
            pile.finding = None

    def _rose(self, pile: _Pile, value: Value) -> None:
        if pile.height >= _SUSPICIOUS and pile.story is None and pile.leaves:
            if pile.is_chain or self.context.names.is_held(pile.held[-2]):
                pile.story, pile.name = _tell(value if pile.is_chain else pile.held[-2], pile.is_chain, self.context)
            else:
                # Only a graph holds these, so whatever holds that graph is the cause.
                pile.leaves, pile.height = [], 0
        if pile.finding is None and pile.height >= (_NEVER_FORGIVEN if pile.is_bounded else _ESTABLISHED):
            self._report(pile, "warning")

    def _report(self, pile: _Pile, severity: Severity) -> None:
        told = [other.held[-1] for other in self._piles.values() if other.finding is not None and other.is_chain]
        newest = pile.held[-1]
        # What is computed from a growing chain grows with it.
        if pile.story is None or (pile.is_chain and not set(told).isdisjoint(ancestors([newest], across_cuts=False))):
            return
        held = f"one graph that spans {pile.size} steps" if pile.is_chain else f"the graphs of {pile.size} steps"
        pile.finding = finding = pile.story.finding
        finding.severity, finding.step = severity, newest.step
        finding.message = f"{pile.name} keeps {held} alive, and each step adds to it"
        self.context.report(finding)

    def finish(self) -> None:
        for pile in self._piles.values():
            if pile.finding is None and pile.height >= _NOTED:
                self._report(pile, "warning" if pile.height >= _AT_EXIT and not pile.is_bounded else "note")


def _chains(event: StepEnded) -> dict[Value, int]:
    """For each call of a step that builds on earlier steps' graphs, how many steps those span."""
    chains: dict[Value, int] = {}
    for value in event.calls:
        if value.tracked and value.leaf is None:
            for source in value.inputs:
                length = source.marks.chain if source.marks and source.marks.chain else chains.get(source, 0)
                if length > chains.get(value, 0) and source.tracked:
                    chains[value] = length
    return chains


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


_EXAMPLE = """
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for step in range(40):
        loss = model(torch.randn(8, 2)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append({})
"""

RULE = Rule(
    NAME,
    "the graphs of past steps are kept, and memory grows without bound",
    why="""
        A tensor holds its whole graph. A list of losses, `total += loss`, or a running statistic that is updated
        without `detach()` keeps one more graph in each step, with all the activations that backward did not free.

        It is a warning after 32 updates of steady growth, or after 20 if the run ends there, and a note from 8.
    """,
    faulty=_EXAMPLE.format("loss"),
    repaired=_EXAMPLE.format("loss.detach()"),
    leaves_alone="""
        A bounded number of graphs, such as the last or best loss. A graph that grows between updates and is then
        consumed: backprop through time, an episode, an inner loop. Lists of cloned weights. Growth that stops, or is
        released before 100 steps, is withdrawn.
    """,
    cannot_see="Graphs of parameters that are not being updated, as in an evaluation loop without `no_grad`.",
    tracker=GraphLeak,
    recipe="`gradsan.recipes.RunningBatchNorm` keeps running moments without their graph.",
)
