"""Optimizers that get gradients but do not step, and those that step but get no gradient."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradsan.common.units import counted
from gradsan.findings.model import Finding, Severity
from gradsan.history.evidence import GradientsCleared
from gradsan.history.log import History
from gradsan.history.tracing import passes_in
from gradsan.history.values import Applied, Backward, Leaf, Optimizer, Stack
from gradsan.rules.base import Context, Detector, handles
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import leaves_words
from gradsan.rules.suspects import Checksums, Suspect, Suspects
from gradsan.source.cells import running_cell

NAME = "not-optimized"
AT_EXIT = 3
# Passes without a step: during a run, and at its end if they may be one long accumulation.
_PATIENCE, _PILED_UP = 30, 20
# An optimizer has stopped once it has waited this many times longer than ever before.
_OVERDUE = 4


@dataclass(eq=False)
class _Waiting(Suspect):
    """An optimizer. The evidence is the passes that have reached its parameters since it last stepped."""

    optimizer: Optimizer
    first: Backward
    # The most passes that one of its steps has waited for, and the lines that those steps applied.
    longest: int = 0
    served_by: set[Stack] = field(default_factory=set)
    # The last pass of each line that no other optimizer has applied, and how many of those there were.
    unused: dict[Stack, Backward] = field(default_factory=dict)
    counts: Counter[Stack] = field(default_factory=Counter)
    # Its gradients were cleared, or another optimizer has stepped, so this is no single long accumulation.
    is_passed_over: bool = False
    checksums: Checksums = field(default_factory=Checksums)

    @property
    def own(self) -> Backward | None:
        """A pass that can only have been meant for this optimizer."""
        return next((self.unused[stack] for stack, count in self.counts.items() if count >= AT_EXIT), None)

    def is_ripe(self, *, at_exit: bool) -> bool:
        least = (AT_EXIT if self.is_passed_over else _PILED_UP) if at_exit else _PATIENCE
        if self.optimizer.has_stepped:
            wasted = max((self.counts[stack] for stack in self.served_by), default=0)
            return (at_exit or self.is_passed_over) and wasted >= max(least, _PILED_UP, _OVERDUE * self.longest)
        return self.evidence >= least and (at_exit or (self.is_passed_over and self.own is not None))


class UnsteppedOptimizers(Detector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._waiting = Suspects[_Waiting](self, self._judge_waiting)
        self._previous: list[_Waiting] = []

    def resumed(self) -> None:
        for waiting in self._waiting.values():
            if waiting.optimizer.stepped_clock > waiting.first.clock:
                self._start_over(waiting)

    def _start_over(self, waiting: _Waiting) -> None:
        self._waiting.withdraw(waiting, may_return=True)
        waiting.longest, waiting.evidence = max(waiting.longest, waiting.evidence), 0
        waiting.unused, waiting.counts, waiting.checksums = {}, Counter(), Checksums()
        waiting.is_passed_over = False

    @handles(Backward)
    def count_pass(self, backward: Backward) -> None:
        # By now it is known whether an update applied the pass before.
        for waiting in self._previous:
            self._waiting.review(waiting)
        self._previous = []
        for optimizer in {each for leaf in backward.reached for each in leaf.optimizers}:
            if optimizer not in self._waiting:
                self._forget_dead()
            waiting = self._waiting.setdefault(optimizer, _Waiting(optimizer, backward))
            waiting.first = waiting.first if waiting.evidence else backward
            waiting.evidence += 1
            waiting.unused[backward.stack] = backward
            waiting.counts[backward.stack] += 1
            if waiting.evidence == max(2, waiting.longest + 1):
                waiting.checksums.add(optimizer.leaves[:4] + optimizer.leaves[-4:], self.context.live)
            if waiting.counts[backward.stack] > max(waiting.longest, 1):
                waiting.seen_step = backward.step
            self._previous.append(waiting)

    def _forget_dead(self) -> None:
        for waiting in [each for each in self._waiting.values() if not each.evidence and not each.optimizer.live()]:
            del self._waiting[waiting.optimizer]

    @handles(GradientsCleared)
    def count_clearing(self, event: GradientsCleared) -> None:
        for waiting in self._previous:
            waiting.is_passed_over |= waiting.optimizer in event.leaf.optimizers

    @handles(Applied)
    def count_update(self, event: Applied) -> None:
        stacks = {backward.stack for backward in passes_in(event.leaves)}
        for waiting in self._waiting.values():
            if waiting.optimizer is event.by:
                waiting.served_by |= stacks
                self._start_over(waiting)
            elif waiting.evidence:
                waiting.is_passed_over = True
                for stack in stacks:
                    del waiting.counts[stack]

    def finish(self) -> None:
        self.resumed()

    def _judge_waiting(self, waiting: _Waiting) -> Finding | None:
        optimizer, history, since = waiting.optimizer, self.context.history, waiting.first.clock
        fed = [leaf for leaf in optimizer.leaves if leaf.grad_clock >= since]
        is_used = any(max(x.applied.clock if x.applied else 0, x.written_clock, x.read_clock) > since for x in fed)
        if not fed or is_used or waiting.checksums.may_have_changed(self.context.live):
            return None
        if history.has_crashed and not waiting.is_passed_over:
            return None
        # In a notebook, it may belong to an experiment that earlier cells have left behind.
        began = first_use(history.backwards[-1], history)
        if running_cell(optimizer.made_at) and not any(leaf.grad_clock > began for leaf in fed):
            return None
        return (_tell_stopped if optimizer.has_stepped else _tell_unstepped)(waiting, fed, self.context)


def first_use(backward: Backward, history: History) -> int:
    """When training began, as far as known. In a notebook it begins again with each cell."""
    cell = running_cell(backward.stack)
    passes = (each for each in history.backwards if running_cell(each.stack) == cell)
    earlier = next((each for each in passes if each is not backward), None)
    return earlier.clock if earlier else backward.clock


def _tell_unstepped(waiting: _Waiting, leaves: list[Leaf], context: Context) -> Finding:
    optimizer, own = waiting.optimizer, waiting.own
    message = f"gradients reach {leaves_words(leaves, context)}, but their optimizer never steps"
    severity: Severity = "note" if own is None and any(leaf.is_given for leaf in leaves) else "warning"
    story = Story(NAME, message, own.stack if own else optimizer.made_at, None, severity)
    story.then(optimizer.made_at, f"this {optimizer.name} holds them")
    story.then((own or waiting.first).stack, "this gives them gradients, which nothing applies")
    return story.help("call that optimizer's `step()` after this backward").finding


def _tell_stopped(waiting: _Waiting, leaves: list[Leaf], context: Context) -> Finding:
    optimizer, stack = waiting.optimizer, max(waiting.served_by, key=waiting.counts.__getitem__)
    message = f"gradients still reach {leaves_words(leaves, context)}, but their optimizer has stopped stepping"
    story = Story(NAME, message, optimizer.stepped_at, optimizer.stepped_step, "warning")
    story.then(optimizer.stepped_at, "this ran for the last time", optimizer.stepped_step)
    story.then(stack, f"this has run at least {counted(waiting.counts[stack], 'time')} since, to no effect")
    story.help("check the condition under which `step()` is called")
    return story.help("if they are meant to stay as they are now, leave out this backward too").finding


def has_nothing_to_train(optimizer: Optimizer, trained_instead: Sequence[Leaf], context: Context) -> bool:
    """Whether its parameters are frozen or belong to another model. If they run, a cut is to blame instead."""
    if not optimizer.has_stepped or any(x.grad_clock or x.applied or x.written_clock for x in optimizer.leaves):
        return False
    trainable = set(filter(context.live.is_trainable, optimizer.leaves))
    uses = [call for call in context.history.calls() if any(source.leaf in trainable for source in call.inputs)]
    shapes = Counter(leaf.description for leaf in trained_instead)
    if shapes and shapes <= Counter(leaf.description for leaf in trainable):
        return not any(call.tracked and call.clock > optimizer.made_clock for call in uses)
    return not context.history.has_trained and not any(call.step == context.history.step - 1 for call in uses)


def tell_nothing_to_train(optimizer: Optimizer, fed: Sequence[Leaf], backward: Backward, context: Context) -> Finding:
    held, effect = leaves_words(optimizer.leaves, context), "" if context.history.has_trained else "no weight moves: "
    if any(map(context.live.is_trainable, optimizer.leaves)):
        message = f"{effect}the optimizer holds other parameters than those that get gradients"
        story = Story(NAME, message, optimizer.made_at, backward.step, "warning")
        story.then(optimizer.made_at, f"this takes {held}")
        story.help("build the optimizer from the parameters of the model that runs")
    else:
        frozen_by = next((leaf.frozen_by for leaf in optimizer.leaves if leaf.frozen_by), None)
        frozen_at = frozen_by.stack if frozen_by else ()
        events = [(optimizer.made_at, f"this takes {held}"), (frozen_at, "this freezes them")]
        if frozen_by is None or frozen_by.clock < optimizer.made_clock:
            events.reverse()
        message = f"{effect}every parameter of the optimizer is frozen"
        story = Story(NAME, message, events[1][0], backward.step, "warning").then(*events[0]).then(*events[1])
        story.help("leave the parameters that are to be trained unfrozen, and give those to the optimizer")
    story.then(backward.stack, f"this gives gradients only to {leaves_words(fed, context)}")
    return story.then(optimizer.stepped_at, "so this changes nothing").finding


def twin_of(optimizer: Optimizer, backward: Backward) -> Optimizer | None:
    """An older optimizer with the very same parameters, if the pass also reaches fresh ones that have none."""
    twins = [each for each in optimizer.leaves[0].optimizers if each.made_clock < optimizer.made_clock]
    twin = next((each for each in twins if each.leaves == optimizer.leaves), None)
    if twin is None or twin.stepped_clock < optimizer.made_clock:
        return None
    return (
        twin
        if any(x.is_parameter and not (x.optimizers or x.is_given or x.applied) for x in backward.reached)
        else None
    )


def tell_twins(
    optimizer: Optimizer, twin: Optimizer, fed: Sequence[Leaf], backward: Backward, context: Context
) -> Finding:
    names = leaves_words(fed, context)
    message = f"two optimizers hold the same parameters, and none holds {names}"
    story = Story(NAME, message, optimizer.made_at, backward.step, "warning")
    story.then(twin.made_at, f"this takes {leaves_words(twin.leaves, context)}")
    story.then(optimizer.made_at, "this takes them again")
    story.then(backward.stack, f"this gives gradients to {names}, which nothing applies")
    return story.help("give one of the two optimizers those parameters instead").finding
