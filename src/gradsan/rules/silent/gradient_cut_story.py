"""A suspected cut, and its story: the parameters that it starves, or the term that it leaves without a graph."""

from dataclasses import dataclass, field

from gradsan.findings.model import Finding, Severity
from gradsan.history.values import Backward, Leaf, Stack, Value
from gradsan.rules.base import Context
from gradsan.rules.raised import checkpoint_mismatch
from gradsan.rules.shared.cuts import REENTRANT, cut_words, suggest_joining, switch_of, tell_cut
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import leaves_words
from gradsan.rules.silent.gradient_cut_notes import NAME
from gradsan.rules.silent.gradient_cut_terms import DeadTerm
from gradsan.rules.suspects import Checksums, Suspect
from gradsan.source.syntax import Syntax
from gradsan.torchfacts.operators import DETACHING

AT_EXIT = 3
# Steps that parameters must go without a gradient if they have had one before: during a run, and at its end.
_LATE_PATIENCE, _LATE_AT_EXIT = 20, 10


@dataclass(eq=False)
class Cut(Suspect):
    """A cut. The evidence is the steps in which parameters behind it got no gradient, or a loss term no graph."""

    patience, patience_at_exit = 5, AT_EXIT
    cut: Value
    cause: Syntax
    backward: Backward
    # The parameters behind it that have had no gradient after the clock `since`, or only zeros.
    starved: list[Leaf] = field(default_factory=list)
    checksums: Checksums = field(default_factory=Checksums)
    starved_steps: set[int] = field(default_factory=set)
    term: DeadTerm | None = None
    dead_passes: int = 0
    # The calls of backward that it stands in the way of.
    passes: set[Stack] = field(default_factory=set)
    since: int = 0
    # The step in which the cut appeared, if the parameters had gradients until then.
    late_step: int | None = None

    def is_ripe(self, *, at_exit: bool) -> bool:
        if self.late_step is None or self.term is not None:
            return super().is_ripe(at_exit=at_exit)
        return self.evidence >= (_LATE_AT_EXIT if at_exit else _LATE_PATIENCE)


def tell_starved(suspect: Cut, context: Context) -> Finding:
    cut, leaves, backward = suspect.cut, list(suspect.starved), suspect.backward
    if cut.op.name == REENTRANT:
        return checkpoint_mismatch.tell_no_input(cut, leaves, backward.stack, "warning", context)
    # That is a common way to hold a pretrained part still.
    is_held = (cut.op.name in DETACHING or switch_of(cut)) and all(leaf.is_given for leaf in leaves)
    is_deliberate = is_held if suspect.late_step is None else switch_of(cut)
    severity: Severity = "note" if is_deliberate and context.history.has_trained else "warning"
    when = "" if suspect.late_step is None else f" from step {suspect.late_step} on"
    reason = "grad is switched off" if switch_of(cut) else cut_words(cut)
    message = f"no gradient reaches {leaves_words(leaves, context)}{when}, because {reason}"
    story = Story(NAME, message, suspect.cause, backward.step, severity)
    them, they_are = ("it", "it is") if len(leaves) == 1 else ("them", "they are")
    story.then(leaves[0].optimizers[-1].made_at, f"the optimizer is meant to train {them}")
    tell_cut(story, cut)
    story.then(backward.stack, f"the loss depends on {them} only across that cut")
    story.in_every_step()
    suggest_joining(story, cut, context.history)
    return story.help(f"if {they_are} meant to stay as {they_are}, call `requires_grad_(False)` on {them}").finding


def tell_term(suspect: Cut, dead: DeadTerm, context: Context) -> Finding:
    cut, is_whole = dead.cut, dead.added is None
    reason = "grad is switched off" if switch_of(cut) else cut_words(cut)
    what = "the loss trains nothing" if is_whole else "a term of the loss changes no gradient"
    story = Story(NAME, f"{what}, because {reason}", suspect.cause, suspect.backward.step, "warning")
    tell_cut(story, cut)
    if dead.term.leaf is not None and dead.term is not cut:
        story.then(dead.term.stack, "this makes a new leaf, which silences the error but restores no graph")
    if dead.added is not None:
        story.then(dead.added.stack, "so this adds a constant")
    story.then(suspect.backward.stack, "backward stops there" if is_whole else "backward never sees the term")
    story.in_every_step()
    story.note(f"behind the cut: {leaves_words([*suspect.starved] or dead.leaves, context)}")
    suggest_joining(story, cut, context.history)
    return story.finding
