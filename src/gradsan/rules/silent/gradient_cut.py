import ast
from collections import Counter
from dataclasses import dataclass, field

from gradsan.findings.model import Finding, Severity
from gradsan.history.events import Applied, Backward
from gradsan.history.stacks import Stack
from gradsan.history.tracing import ancestors, depth_first
from gradsan.history.values import Leaf, Optimizer, Value
from gradsan.rules.base import Context, Rule, Tracker
from gradsan.rules.raised import checkpoint_mismatch
from gradsan.rules.shared.cuts import REENTRANT, cut_words, escapes_into, suggest_joining, switch_of, tell_cut
from gradsan.rules.shared.graphs import around_cut
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import leaves_words
from gradsan.rules.silent import gradient_cut_notes
from gradsan.rules.silent.gradient_cut_terms import DeadTerm, dead_terms
from gradsan.source.syntax import Syntax, innermost
from gradsan.torchfacts.operators import COMPARISONS, DETACHING, Role

NAME = gradient_cut_notes.NAME
_PATIENCE, _AT_EXIT = 5, 3
# Tracing a loss takes about as long as computing it, so after its first passes only some are traced.
_FIRST_PASSES, _REST = 6, 50
_FINGERPRINTS = 4


@dataclass
class _Suspect:
    """A cut, and the evidence against it so far."""

    cut: Value
    cause: Syntax
    backward: Backward
    # The parameters behind it that have never had a gradient, or only zeros.
    starved: dict[Leaf, None] = field(default_factory=dict)
    fingerprints: dict[Leaf, float | None] = field(default_factory=dict)
    starved_steps: set[int] = field(default_factory=set)
    term: DeadTerm | None = None
    dead_passes: int = 0
    is_judged: bool = False
    finding: Finding | None = None


class GradientCut(Tracker):
    events = (Applied,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._passes: Counter[Stack] = Counter()
        # For each place that calls backward: the clock of its last pass, and the step of the last one traced.
        self._previous: dict[Stack, int] = {}
        self._traced: dict[Stack, int] = {}
        self._previous_pass = 0
        self._suspects: dict[tuple[str, int], _Suspect] = {}
        self._optimizer_steps: Counter[Optimizer] = Counter()
        self._notes: dict[int, Finding] = {}

    @property
    def is_suspicious(self) -> bool:
        step = self.context.history.step
        return any(not each.is_judged and each.backward.step >= step - 2 for each in self._suspects.values())

    def resumed(self) -> None:
        self._passes = Counter(dict.fromkeys(self._passes, 2))

    def backward_ended(self, backward: Backward) -> None:
        if not backward.accumulates:
            return
        place = backward.stack
        self._passes[place] += 1
        is_due = self._passes[place] <= _FIRST_PASSES or backward.step >= self._traced[place] + _REST
        if is_due or (
            self._suspects
            and any(
                s.term and not s.is_judged and s.backward.clock == self._previous[place]
                for s in self._suspects.values()
            )
        ):
            self._traced[place] = backward.step
            self._trace(backward, self._previous.get(place))
        self._previous[place] = self._previous_pass = backward.clock

    def _trace(self, backward: Backward, previous: int | None) -> None:
        history = self.context.history
        behind = _behind(backward.roots, previous)
        behind += _behind(escapes_into(behind, history, anywhere=True), previous)
        cuts = _leaves_by_cut([value for value in dict.fromkeys(behind) if value.is_cut and _counts(value, previous)])
        # With `inputs=`, a pass may leave out parameters that its graph does reach.
        fed = {value.leaf for value in ancestors(backward.roots, across_cuts=False)} if cuts else set()
        for cut, leaves in cuts.items():
            starved = [
                leaf for leaf in leaves if leaf.optimizers and leaf not in fed and (cut.op.flat or not leaf.fed_clock)
            ]
            suspect = self._suspect(cut, backward) if starved else None
            for leaf in starved if suspect and not suspect.is_judged else ():
                assert suspect is not None
                if leaf not in suspect.starved and not any(leaf in other.starved for other in self._suspects.values()):
                    suspect.starved[leaf] = None
                    if len(suspect.fingerprints) < _FINGERPRINTS and not cut.op.flat:
                        suspect.fingerprints[leaf] = self.context.live.fingerprint(leaf)
        for term in {_cause(t.cut).place: t for t in dead_terms(backward, self._previous_pass, history)}.values():
            suspect = self._suspect(term.cut, backward)
            suspect.term, suspect.dead_passes = term, suspect.dead_passes + 1
            if suspect.dead_passes >= _PATIENCE:
                self._judge(suspect)
        if self._passes[backward.stack] == 2:
            if note := gradient_cut_notes.partial_cut(cuts, backward):
                self._notes.setdefault(*note)
            if ignored := gradient_cut_notes.batch_ignored(backward, behind):
                self._notes.setdefault(0, ignored)

    def _suspect(self, cut: Value, backward: Backward) -> _Suspect:
        cause = _cause(cut)
        suspect = self._suspects.setdefault((cause.place.file, cause.place.line), _Suspect(cut, cause, backward))
        suspect.backward = backward
        return suspect

    def observed(self, event: object) -> None:
        if not isinstance(event, Applied) or not isinstance(event.by, Optimizer):
            return
        if len(self._optimizer_steps) < 64:
            self._optimizer_steps[event.by] += 1
        for suspect in self._suspects.values():
            if not any(event.by in leaf.optimizers for leaf in suspect.starved):
                continue
            if suspect.is_judged and suspect.cut.op.flat:
                continue
            suspect.starved = {leaf: None for leaf in suspect.starved if self._is_starved(leaf, suspect.cut)}
            if not suspect.starved and suspect.finding is not None and suspect.term is None:
                self.context.withdraw(suspect.finding)
                suspect.finding = None
            elif suspect.starved and not suspect.is_judged:
                suspect.starved_steps.add(event.step)
                if len(suspect.starved_steps) >= _PATIENCE:
                    self._judge(suspect)

    def _is_starved(self, leaf: Leaf, cut: Value) -> bool:
        live = self.context.live
        if cut.op.flat:
            return live.is_trainable(leaf) and not live.gradient_size(leaf)
        return not (leaf.fed_clock or leaf.applied or leaf.written_clock) and live.is_trainable(leaf)

    def _judge(self, suspect: _Suspect) -> None:
        if suspect.is_judged:
            return
        suspect.is_judged = True
        live = self.context.live
        if any(before is None or before != live.fingerprint(leaf) for leaf, before in suspect.fingerprints.items()):
            suspect.starved = {}
        if suspect.term is not None and suspect.dead_passes >= _AT_EXIT:
            suspect.finding = _tell_term(suspect, suspect.term, self.context)
        elif suspect.starved:
            suspect.term, suspect.finding = None, _tell_starved(suspect, self.context)
        if suspect.finding is not None:
            cut = suspect.term.cut if suspect.term else suspect.cut
            suspect.finding.graph = around_cut(suspect.backward.roots, cut, self.context)
            self.context.report(suspect.finding)

    def finish(self) -> None:
        for suspect in self._suspects.values():
            if max(len(suspect.starved_steps), suspect.dead_passes) >= _AT_EXIT:
                self._judge(suspect)

    def remark(self) -> None:
        explained = {leaf for suspect in self._suspects.values() for leaf in suspect.starved}
        held = (leaf for each, steps in self._optimizer_steps.items() if steps >= _AT_EXIT for leaf in each.leaves)
        idle = [leaf for leaf in dict.fromkeys(held) if not (leaf.fed_clock or leaf.applied or leaf.written_clock)]
        idle = [leaf for leaf in idle if leaf not in explained and self.context.live.is_trainable(leaf)]
        if idle and self._passes:
            self._notes[-1] = gradient_cut_notes.idle(idle, self.context.history.calls(), self.context)
        if self._notes:
            self.context.report(self._notes[min(self._notes)])


def _behind(roots: tuple[Value, ...] | list[Value], previous: int | None) -> list[Value]:
    """Like `ancestors`, but not through the making of parameters that were there before this round."""

    def is_followed(value: Value) -> bool:
        return value.leaf is None or not value.leaf.is_parameter or (previous is not None and value.clock > previous)

    reached = depth_first(roots, lambda value: value.inputs if is_followed(value) else ())
    return [value for value in reached if is_followed(value) or not value.inputs]


def _counts(cut: Value, previous: int | None) -> bool:
    """Features that were computed once under `no_grad` are data, not a cut."""
    is_new = previous is not None and cut.clock > previous
    return is_new or (cut.grad_off is None and cut.op.role is not Role.WRITE)


def _leaves_by_cut(cuts: list[Value]) -> dict[Value, list[Leaf]]:
    """Each leaf goes to the first cut that lies directly in front of it. A mask is rarely meant to carry gradients."""
    seen: set[Value] = set()
    found: dict[Value, list[Leaf]] = {}
    for cut in sorted(cuts, key=lambda cut: cut.op.name in COMPARISONS):
        pending = [source for source in cut.inputs if source.tracked]
        found[cut] = leaves = []
        while pending:
            value = pending.pop()
            if value.leaf is not None:
                leaves.append(value.leaf)
            elif value not in seen and not value.is_cut:
                seen.add(value)
                pending += [source for source in value.inputs if source.tracked]
    return found


def _cause(cut: Value) -> Syntax:
    switch = switch_of(cut)
    if switch is None:
        return innermost(cut.stack)
    return switch[1] if isinstance(switch[0].statement, ast.With) else switch[0]


def _tell_starved(suspect: _Suspect, context: Context) -> Finding:
    cut, leaves, backward = suspect.cut, list(suspect.starved), suspect.backward
    if cut.op.name == REENTRANT:
        return checkpoint_mismatch.tell_no_input(cut, leaves, backward.stack, "warning", context)
    # That is a common way to hold a pretrained part still.
    is_deliberate = (cut.op.name in DETACHING or switch_of(cut)) and all(leaf.is_given for leaf in leaves)
    severity: Severity = "note" if is_deliberate else "warning"
    reason = "grad is switched off" if switch_of(cut) else cut_words(cut)
    message = f"no gradient reaches {leaves_words(leaves, context)}, because {reason}"
    story = Story(NAME, message, suspect.cause, backward.step, severity)
    them, they_are = ("it", "it is") if len(leaves) == 1 else ("them", "they are")
    story.then(leaves[0].optimizers[-1].born, f"the optimizer is meant to train {them}")
    tell_cut(story, cut)
    story.then(backward.stack, f"the loss depends on {them} only across that cut")
    story.in_every_step()
    suggest_joining(story, cut)
    return story.help(f"if {they_are} meant to stay as {they_are}, call `requires_grad_(False)` on {them}").finding


def _tell_term(suspect: _Suspect, dead: DeadTerm, context: Context) -> Finding:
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
    suggest_joining(story, cut)
    return story.finding


_EXAMPLE = """
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(5):
        penalty = torch.{}([p.norm() for p in model.parameters()]).sum()
        loss = model(torch.randn(8, 2)).square().mean() + 0.1 * penalty
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""

RULE = Rule(
    NAME,
    "a parameter or a loss term is cut off from backward",
    why="""
        `detach()`, `.data`, `.item()`, NumPy, `torch.tensor(...)`, `no_grad` and `argmax` pass values on without a
        graph, and the derivatives of `round` and `sign` are zero everywhere. If the rest of the loss still has a
        graph, or `loss.requires_grad_()` was used as a cure, PyTorch does not raise. A cut alone is no evidence.
        gradsan warns when one of these has held for 5 steps, or for 3 if the run ends there:

        - A parameter in an optimizer affects the loss, but only across a cut, and nothing else changes it.
        - A term computed from parameters has no graph and is only added to the loss, so it changes no gradient.
        - The loss is itself a new leaf.
    """,
    faulty=_EXAMPLE.format("tensor"),
    repaired=_EXAMPLE.format("stack"),
    leaves_alone="""
        Detached targets, factors and inputs of a live term. Straight-through estimators. Frozen parameters, moving
        averages and gradients assigned by hand. These get one note at most: idle parameters, loaded ones behind
        `detach()` or `no_grad`, a cut whose parameters still get gradients by another path, and a prediction that
        does not depend on the batch.
    """,
    cannot_see="Cuts inside compiled code. A cut that appears after its parameters have had gradients.",
    tracker=GradientCut,
    recipe="`gradsan.recipes.search` trains a discrete choice of layers, with gradients that reach it.",
)
