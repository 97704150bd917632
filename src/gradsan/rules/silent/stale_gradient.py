from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial

from gradsan.findings.model import Finding
from gradsan.history.evidence import GradientsCleared, GradientsRead
from gradsan.history.tracing import passes_in
from gradsan.history.values import Applied, Backward, Leaf, Optimizer, Stack
from gradsan.rules.base import Context, Detector, Rule, handles
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import leaves_words
from gradsan.rules.silent.not_optimized_steps import twin_of
from gradsan.rules.suspects import Suspect, Suspects
from gradsan.source.flow import split_at_common_function
from gradsan.source.syntax import innermost

NAME = "stale-gradient"
_PATIENCE = 3
# Below this share, lost passes are skipped steps or the remainder of an epoch.
_LOST_SHARE = 0.4
# Steps in a row with lost passes that count whatever the share, as when the fault begins late.
_LONG_STREAK = 10
_MOST_WAITING, _MOST_FATES = 64, 2048
_CLEAR = "clear the gradients"


@dataclass
class _Fate:
    """What became of the gradients of one pass."""

    is_used: bool = False
    # Where they were first cleared, by the optimizer of the cleared leaves.
    cleared_at: dict[Optimizer | None, Stack] = field(default_factory=dict)
    # The `by` of each update that applied them, with the last such update's clock.
    applied_by: dict[object, int] = field(default_factory=dict)


@dataclass(eq=False)
class _Mixed(Suspect):
    """An optimizer or a hand-written line that applies old gradients together with new ones."""

    patience = _PATIENCE
    tell: Callable[[], Finding]
    counted: Backward | None = None


@dataclass(eq=False)
class _Lost(Suspect):
    """A call of backward. The evidence is the number of its passes that were cleared unused."""

    latest: Backward
    # What cleared the latest one, and the optimizer of the leaves that it cleared.
    cleared_at: Stack = ()
    owner: Optimizer | None = None
    passes: int = 0
    steps: set[int] = field(default_factory=set)
    # Since two passes in a row were used: how many there were, how many were lost, and each step's first lost one.
    recent: int = 0
    recent_lost: int = 0
    streak: list[Backward] = field(default_factory=list)
    was_used: bool = False

    @property
    def is_frequent(self) -> bool:
        return self.evidence >= _LOST_SHARE * self.passes

    def is_ripe(self, *, at_exit: bool) -> bool:
        is_enough = (self.is_frequent and len(self.steps) >= _PATIENCE) or len(self.streak) >= _LONG_STREAK
        if at_exit or not is_enough:
            return False
        # Where an optimizer does not step, its clearing is not at fault: that is a matter for `not-optimized`.
        held = {leaf.optimizers[-1] for leaf in self.latest.reached if leaf.optimizers}
        return all(optimizer.stepped_clock > self.streak[0].clock for optimizer in held)


class StaleGradient(Detector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._mixed = Suspects[_Mixed](self, lambda mixed: mixed.tell())
        self._lost = Suspects[_Lost](self, _tell_lost)
        # By the pass's clock, for the latest ones.
        self._fates: dict[int, _Fate] = {}
        self._first_seen: dict[Stack, int] = {}
        self._waiting: list[Backward] = []
        # The optimizer that last stepped with no new gradient to apply.
        self._starved: Optimizer | None = None

    def _fate(self, backward: Backward) -> _Fate:
        if len(self._fates) > _MOST_FATES:
            self._fates = dict(list(self._fates.items())[_MOST_FATES // 2 :])
        return self._fates.get(backward.clock) or self._fates.setdefault(backward.clock, _Fate())

    def resumed(self) -> None:
        self._waiting.clear()

    @handles(Backward)
    def backward_ended(self, backward: Backward) -> None:
        self.finish()
        if backward.accumulates and backward.reached:
            self._first_seen.setdefault(backward.stack, backward.clock)
            self._waiting = [*self._waiting[-_MOST_WAITING:], backward]

    @handles(GradientsRead)
    def read(self, event: GradientsRead) -> None:
        for fate in map(self._fate, event.passes):
            fate.is_used = True

    @handles(GradientsCleared)
    def cleared(self, event: GradientsCleared) -> None:
        for fate in map(self._fate, event.passes):
            if not fate.is_used and event.stack:
                fate.cleared_at.setdefault(next(reversed(event.leaf.optimizers), None), event.stack)

    @handles(Applied)
    def applied(self, event: Applied) -> None:
        if not event.leaves:
            # The pass was meant for this optimizer but did not reach it, which is a matter for `gradient-cut`.
            self._waiting = [backward for backward in self._waiting if self._fate(backward).cleared_at]
        passes = passes_in(event.leaves)
        if not passes and isinstance(event.by, Optimizer):
            self._starved = event.by
        if len(passes) > 1:
            self._check_sums([leaf for leaf in event.leaves if len(leaf.contributions) > 1], event)
        for fate in map(self._fate, passes):
            fate.is_used, fate.applied_by[event.by] = True, event.clock

    def _check_sums(self, leaves: list[Leaf], applied: Applied) -> None:
        if twice := [leaf for leaf in leaves if self._is_reapplied(leaf, applied)]:
            if isinstance(applied.by, Optimizer) and twin_of(applied.by, twice[0].contributions[-1]):
                return
            tell = partial(_tell_twice, twice, applied, self.context)
            self._count(("twice", applied.by), twice[0].contributions[-1], tell)
        elif isinstance(applied.by, Optimizer):
            any(self._check_leftover(leaf, applied) for leaf in leaves)

    def _is_reapplied(self, leaf: Leaf, applied: Applied) -> bool:
        first, last = leaf.contributions[0], leaf.contributions[-1]
        # A hand-written update applies a pass to one leaf at a time, so the pass's own fate is not enough.
        was_applied = leaf.applied is not None and first.clock < leaf.applied.clock < last.clock
        return was_applied and applied.by in self._fate(first).applied_by

    def _count(self, key: Hashable, backward: Backward, tell: Callable[[], Finding]) -> None:
        mixed = self._mixed.setdefault(key, _Mixed(tell))
        if mixed.counted is not backward:
            mixed.tell, mixed.counted, mixed.seen_step = tell, backward, backward.step
            mixed.evidence += 1
            self._mixed.review(mixed)

    def _check_leftover(self, leaf: Leaf, applied: Applied) -> bool:
        """Whether it applies, with a pass of its own, what an earlier one left while serving another optimizer."""
        own = leaf.contributions[-1]
        for other in leaf.contributions[:-1]:
            served = [by for by, at in self._fate(other).applied_by.items() if by is not applied.by and at < own.clock]
            server = next((by for by in served if isinstance(by, Optimizer) and by not in leaf.optimizers), None)
            if server is not None and other.stack != own.stack:
                self._count(("leftover", applied.by), own, partial(self._judge_leftover, leaf, applied, other, server))
                return True
        return False

    def _judge_leftover(self, leaf: Leaf, applied: Applied, other: Backward, server: Optimizer) -> Finding:
        own = leaf.contributions[-1]
        signs = (
            self._first_seen.get(own.stack, 0) < self._first_seen.get(other.stack, 0),
            all(applied.by in each.optimizers or not each.optimizers for each in own.reached),
            _lies_after(applied.leaves, server, other),
        )
        # Losses that share a trunk on purpose do not run through each other's heads. Adversaries do.
        is_adversary = any(server in each.optimizers and applied.by not in each.optimizers for each in own.reached)
        since = self._fate(other).applied_by[server]
        later = (each for each in leaf.contributions if each.clock > since)
        first = next((each for each in later if server not in self._fate(each).applied_by), own)
        return _tell_leftover(applied, first, other, server, is_adversary or sum(signs) >= 2, self.context)

    def finish(self) -> None:
        """Settle the earlier passes. One that is not used by now, and is off all trained leaves, never will be."""
        waiting, self._waiting = self._waiting, []
        for backward in waiting:
            fate = self._fate(backward)
            trained = [] if fate.is_used else [leaf for leaf in backward.reached if leaf.optimizers or leaf.applied]
            if fate.is_used:
                self._settle(backward)
            elif not fate.cleared_at or backward in passes_in(trained):
                self._waiting.append(backward)
            elif trained:
                # In a GAN, the critic's optimizer rightly clears what the generator's loss has left on it.
                owner = self._starved if self._starved in fate.cleared_at else next(iter(fate.cleared_at))
                self._settle(backward, fate.cleared_at[owner], owner)

    def _settle(self, backward: Backward, lost_at: Stack = (), owner: Optimizer | None = None) -> None:
        lost = self._lost.get(backward.stack) or self._lost.setdefault(backward.stack, _Lost(backward))
        lost.passes, lost.recent = lost.passes + 1, lost.recent + 1
        if lost_at:
            lost.evidence, lost.recent_lost = lost.evidence + 1, lost.recent_lost + 1
            lost.latest, lost.cleared_at, lost.owner, lost.seen_step = backward, lost_at, owner, backward.step
            if len(lost.steps) < _PATIENCE:
                lost.steps.add(backward.step)
            if len(lost.streak) < _LONG_STREAK and not (lost.streak and lost.streak[-1].step == backward.step):
                lost.streak.append(backward)
            self._lost.review(lost)
        elif lost.was_used:
            lost.recent, lost.recent_lost, lost.streak = 0, 0, []
            if lost.is_judged and lost.evidence < _LOST_SHARE / 2 * lost.passes:
                self._lost.withdraw(lost, may_return=True)
        lost.was_used = not lost_at


def _lies_after(leaves: Sequence[Leaf], server: Optimizer, backward: Backward) -> bool:
    """Whether a pass only went through these leaves to reach those of `server`, as through a GAN's critic."""
    ours = set(leaves)
    order = [leaf in ours for leaf in backward.reached if leaf in ours or server in leaf.optimizers]
    return bool(order) and order[0] and not order[-1]


def _suggest_clearing(story: Story, applied: Applied, backward: Backward, *, after_update: bool) -> None:
    steps, backwards = split_at_common_function(applied.stack, backward.stack)
    if steps and backwards:
        if after_update:
            story.help("clear them after each update", "zero-grad", steps[0], steps[0], goal=_CLEAR, after="1")
        story.help("clear them before this backward", "zero-grad", backwards[-1], steps[-1], goal=_CLEAR)
    story.help("clear them before the first backward of each step", goal=_CLEAR)


def _tell_twice(leaves: list[Leaf], applied: Applied, context: Context) -> Finding:
    backward, names = leaves[0].contributions[-1], leaves_words(leaves, context)
    message = f"the gradients of {names} are never cleared, so each update applies the old ones again"
    story = Story(NAME, message, backward.stack, backward.step, "warning")
    earlier = leaves[0].applied or applied
    story.then(earlier.stack, "this applies the gradients, and leaves them in `.grad`", earlier.step)
    story.then(backward.stack, "this adds to them", backward.step)
    story.then(applied.stack, "this applies the sum", applied.step)
    if not isinstance(applied.by, Optimizer):
        story.help("after the update, set `.grad = None` on each parameter that it changes")
    elif len(leaves) == len(applied.leaves):
        _suggest_clearing(story, applied, backward, after_update=True)
    else:
        story.help("clear these gradients too: `module.zero_grad()` reaches only that module's parameters")
    return story.finding


def _tell_leftover(
    applied: Applied, own: Backward, other: Backward, server: Optimizer, is_fault: bool, context: Context
) -> Finding:
    names = leaves_words([leaf for leaf in applied.leaves if other in leaf.contributions], context)
    message = f"the update of {names} also applies what another optimizer's loss left in `.grad`"
    story = Story(NAME, message, own.stack, own.step, "warning" if is_fault else "note")
    story.then(other.stack, f"this pass is for another {server.name}, but adds to these gradients too", other.step)
    story.then(own.stack, "this adds to them, with nothing cleared in between", own.step)
    story.then(applied.stack, "this applies the sum", applied.step)
    _suggest_clearing(story, applied, own, after_update=False)
    return story.finding


def _tell_lost(lost: _Lost) -> Finding:
    backward, clear = lost.latest, innermost(lost.cleared_at)
    share = f"{lost.evidence} of {lost.passes}" if lost.is_frequent else f"{lost.recent_lost} of the last {lost.recent}"
    message = f"this clears gradients that nothing has used: {share} backward passes were lost"
    story = Story(NAME, message, clear, backward.step, "warning")
    story.then(backward.stack, "this computes the gradients").then(clear, "this clears them before any update")
    by_hand = (leaf.applied.stack for leaf in backward.reached if leaf.applied)
    step = lost.owner.stepped_at if lost.owner else next(by_hand, ())
    story.help("clear them once for each update, after it", "clear-after-step", clear, step, goal=_CLEAR)
    return story.help("clear them once for each update, before its first backward", goal=_CLEAR).finding


RULE = Rule(
    NAME,
    "gradients are applied twice, or cleared before anything used them",
    why="""
        Backward adds to `.grad`. gradsan follows each pass's share of each `.grad`, and warns when one of these has
        happened three times:

        - An update applies a share that the same optimizer, or the same hand-written line, has applied before.
        - A whole pass is cleared before anything read or applied it, as with `zero_grad()` inside an accumulation loop.
        - An optimizer with a loss of its own also applies what another optimizer's loss left behind, as a generator's
          loss does on the critic.
    """,
    example="""
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(5):
      +     optimizer.zero_grad()
            model(torch.randn(8, 2)).square().mean().backward()
            optimizer.step()
    """,
    leaves_alone="""
        Several passes before one update. Gradients that are read and then cleared: attacks, sharpness probes, hooks,
        steps that a scaler skips. Gradients that you scale by hand to carry them over. Pile-up on tensors that nothing
        updates. Lost passes that are under 40% of those from their line, for fewer than 10 steps in a row. Shared
        parameters that several losses feed in one round get a note.
    """,
    cannot_see="""
        Clearing inside a compiled graph, which is inferred. Two `step()` calls with no backward between them. A sum of
        gradients that you keep yourself and never reset, which looks just like momentum.
    """,
    detector=StaleGradient,
    sensors=("gradients", "step_signatures"),
)
