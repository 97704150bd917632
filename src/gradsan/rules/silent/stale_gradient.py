from collections import Counter
from dataclasses import dataclass, field

from gradsan.findings.model import Finding
from gradsan.history.events import Applied, Backward
from gradsan.history.stacks import Stack
from gradsan.history.values import Leaf, Optimizer
from gradsan.rules.base import Context, Rule, Tracker
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import leaves_words
from gradsan.source.flow import split_at_common_function
from gradsan.source.syntax import innermost

NAME = "stale-gradient"
_PATIENCE = 3
# Below this share, lost passes are skipped steps or the remainder of an epoch.
_LOST_SHARE = 0.4
_NEVER_STEPPED = 50
_MOST_WAITING = 64
_CLEAR = "clear the gradients"


@dataclass
class _Losses:
    """What became of the passes from one place."""

    passes: int = 0
    lost: int = 0
    steps: set[int] = field(default_factory=set)
    latest: Backward | None = None
    finding: Finding | None = None


class StaleGradient(Tracker):
    events = (Applied,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._first_seen: dict[Stack, int] = {}
        self._repeats: Counter[object] = Counter()
        self._counted_at: dict[object, int] = {}
        self._waiting: list[Backward] = []
        self._losses: dict[Stack, _Losses] = {}
        self._suspicious_at = -10

    @property
    def is_suspicious(self) -> bool:
        return self._suspicious_at >= self.context.history.step - 2

    def resumed(self) -> None:
        self._waiting.clear()

    def backward_ended(self, backward: Backward) -> None:
        self._settle()
        if backward.accumulates and backward.reached:
            self._first_seen.setdefault(backward.stack, backward.clock)
            self._waiting = [*self._waiting[-_MOST_WAITING:], backward]

    def observed(self, event: object) -> None:
        if not isinstance(event, Applied):
            return
        if not event.leaves:
            # The pass was meant for this optimizer but did not reach it, which is a matter for `gradient-cut`.
            self._waiting = [backward for backward in self._waiting if backward.cleared_at]
        twice = [leaf for leaf in event.leaves if len(leaf.contributions) > 1 and _is_reapplied(leaf, event)]
        if twice:
            if self._is_repeated(("twice", event.by), twice[0].contributions[-1]):
                self.context.report(_tell_twice(twice, event, self.context))
            return
        for leaf in event.leaves if isinstance(event.by, Optimizer) else ():
            if len(leaf.contributions) > 1 and self._check_leftover(leaf, event):
                return

    def _is_repeated(self, key: object, backward: Backward) -> bool:
        """True once, when the same thing has happened in enough passes."""
        if self._counted_at.get(key) == backward.clock or self._repeats[key] >= _PATIENCE:
            return False
        self._counted_at[key], self._suspicious_at = backward.clock, backward.step
        self._repeats[key] += 1
        return self._repeats[key] == _PATIENCE

    def _check_leftover(self, leaf: Leaf, applied: Applied) -> bool:
        """Whether it applies, with a pass of its own, what an earlier one left while serving another optimizer."""
        own = leaf.contributions[-1]
        for other in leaf.contributions[:-1]:
            served = [by for by, clock in other.applied_by.items() if by is not applied.by and clock < own.clock]
            server = next((by for by in served if isinstance(by, Optimizer) and by not in leaf.optimizers), None)
            if server is None or other.stack == own.stack:
                continue
            if self._is_repeated(("leftover", applied.by), own):
                signs = (
                    self._first_seen.get(own.stack, 0) < self._first_seen.get(other.stack, 0),
                    all(applied.by in each.optimizers or not each.optimizers for each in own.reached),
                    _lies_after(applied.leaves, server, other),
                )
                first = next(each for each in leaf.contributions if each.clock > other.applied_by[server])
                self.context.report(_tell_leftover(applied, first, other, server, sum(signs) >= 2, self.context))
            return True
        return False

    def _settle(self) -> None:
        """Judge the earlier passes. One that is not used by now, and is off all trained leaves, never will be."""
        waiting, self._waiting = self._waiting, []
        for backward in waiting:
            is_lost = not backward.is_used and bool(backward.cleared_at)
            if is_lost:
                trained = [leaf for leaf in backward.reached if leaf.optimizers or leaf.applied]
                if not trained:
                    continue
                is_lost = not any(backward in leaf.contributions for leaf in trained)
            if backward.is_used or is_lost:
                self._count(backward, is_lost)
            else:
                self._waiting.append(backward)

    def _count(self, backward: Backward, is_lost: bool) -> None:
        losses = self._losses.get(backward.stack) or self._losses.setdefault(backward.stack, _Losses())
        losses.passes += 1
        if is_lost:
            losses.lost, losses.latest = losses.lost + 1, backward
            if len(losses.steps) < _PATIENCE:
                losses.steps.add(backward.step)
        is_often = losses.lost >= _LOST_SHARE * losses.passes
        if losses.finding is not None and losses.lost < _LOST_SHARE / 2 * losses.passes:
            self.context.withdraw(losses.finding)
            losses.finding = None
        elif losses.finding is None and is_lost and is_often:
            self._suspicious_at = backward.step
            if len(losses.steps) >= _PATIENCE or (losses.lost >= _NEVER_STEPPED and _is_never_stepped(backward)):
                self._report_lost(losses)

    def _report_lost(self, losses: _Losses) -> None:
        assert losses.latest is not None
        losses.finding = _tell_lost(losses.latest, losses, self.context)
        self.context.report(losses.finding)

    def finish(self) -> None:
        self._settle()
        for losses in self._losses.values():
            if (
                losses.finding is None
                and losses.lost >= _PATIENCE
                and losses.latest
                and _is_never_stepped(losses.latest)
            ):
                self._report_lost(losses)


def _is_reapplied(leaf: Leaf, applied: Applied) -> bool:
    first, last = leaf.contributions[0], leaf.contributions[-1]
    # A hand-written update applies a pass to one leaf at a time, so the pass's own record is not enough.
    was_applied = leaf.applied is not None and first.clock < leaf.applied.clock < last.clock
    return was_applied and first.applied_by.get(applied.by, 0) > 0


def _is_never_stepped(backward: Backward) -> bool:
    return not any(leaf.applied or leaf.written_clock for leaf in backward.reached)


def _lies_after(leaves: list[Leaf], server: Optimizer, backward: Backward) -> bool:
    """Whether a pass only went through these leaves on its way to the server's, as through a critic."""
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


def _tell_lost(backward: Backward, losses: _Losses, context: Context) -> Finding:
    clear = innermost(backward.cleared_at)
    message = f"this clears gradients that nothing has used: {losses.lost} of {losses.passes} backward passes were lost"
    story = Story(NAME, message, clear, backward.step, "warning")
    story.then(backward.stack, "this computes the gradients").then(clear, "this clears them before any update")
    applied = next((leaf.applied for leaf in backward.reached if leaf.applied), None)
    update = next((u for u in reversed(context.history.updates) if u.optimizer in backward.reached[0].optimizers), None)
    step = applied or update
    if step is None:
        story.note(f"nothing has updated {leaves_words(backward.reached, context)}")
        return story.help("call the optimizer's `step()` after backward").finding
    story.help("clear them once for each update, after it", "clear-after-step", clear, step.stack, goal=_CLEAR)
    return story.help("clear them once for each update, before its first backward", goal=_CLEAR).finding


_EXAMPLE = """
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(5):{}
        model(torch.randn(8, 2)).square().mean().backward()
        optimizer.step()
"""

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
    faulty=_EXAMPLE.format(""),
    repaired=_EXAMPLE.format("\n        optimizer.zero_grad()"),
    leaves_alone="""
        Several passes before one update. Gradients that are read and then cleared: attacks, sharpness probes, hooks,
        steps that a scaler skips. Gradients that you scale by hand to carry them over. Pile-up on tensors that nothing
        updates. Lost passes that are under 40% of those from their line. Shared parameters that several losses feed
        in one round get a note.
    """,
    cannot_see="Reads and updates inside compiled code. Two `step()` calls with no backward between them.",
    tracker=StaleGradient,
)
