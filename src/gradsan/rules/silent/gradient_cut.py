import ast
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from gradsan.findings.model import Finding
from gradsan.history.tracing import ancestors, depth_first
from gradsan.history.values import Applied, Backward, Leaf, Optimizer, Stack, Value
from gradsan.rules.base import Context, Detector, Rule, handles
from gradsan.rules.raised import checkpoint_mismatch
from gradsan.rules.shared.cuts import escapes_into, switch_of
from gradsan.rules.shared.graphs import around_cut
from gradsan.rules.silent import gradient_cut_notes
from gradsan.rules.silent.gradient_cut_samples import JudgedSample, judged_sample, tell_sample
from gradsan.rules.silent.gradient_cut_story import AT_EXIT, Cut, tell_starved, tell_term
from gradsan.rules.silent.gradient_cut_terms import dead_terms
from gradsan.rules.suspects import Suspect, Suspects
from gradsan.source.syntax import Syntax, innermost
from gradsan.torchfacts.operators import COMPARISONS, Role

NAME = gradient_cut_notes.NAME
# Tracing a loss takes about as long as computing it, so after its first passes only some are traced.
_FIRST_PASSES, _REST = 6, 50
# A graph of a new size is traced too, but some programs make one in each step.
_MOST_SIZES = 16


@dataclass(eq=False)
class _Sample(Suspect):
    """A sample. The evidence is the steps in which a loss that judges it has trained the sampler."""

    patience, patience_at_exit = 5, AT_EXIT
    latest: JudgedSample
    backward: Backward
    is_judge_trained: bool = False


class GradientCut(Detector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._passes: Counter[Stack] = Counter()
        # For each call of backward: the clock of its last pass, and the step of the last one traced.
        self._previous: dict[Stack, int] = {}
        self._traced: dict[Stack, int] = {}
        self._previous_pass = 0
        self._suspects = Suspects[Cut](self, self._judge)
        self._samples = Suspects[_Sample](self, self._judge_sample)
        # For each call of backward: the sizes of its graphs, and the leaves that its largest one reached.
        self._sizes: dict[Stack, set[tuple[int, int]]] = {}
        self._reached: dict[Stack, Sequence[Leaf]] = {}
        self._previous_sequence = 0
        # The calls of backward since the last updates, latest last.
        self._round: dict[Stack, None] = {}
        self._is_round_over = False
        self._optimizer_steps: Counter[Optimizer] = Counter()
        self._seen_clocks: dict[Optimizer, int] = {}
        self._notes: dict[int, Finding] = {}

    def resumed(self) -> None:
        self._passes = Counter(dict.fromkeys(self._passes, 2))

    @handles(Backward)
    def backward_ended(self, backward: Backward) -> None:
        if not backward.accumulates:
            return
        stack, previous = backward.stack, self._previous.get(backward.stack)
        self._passes[stack] += 1
        earlier = () if self._is_round_over else (each for each in self._round if each != stack)
        self._round, self._is_round_over = dict.fromkeys([*earlier, stack]), False
        sizes = self._sizes.setdefault(stack, set())
        size = backward.sequence - self._previous_sequence, len(backward.reached)
        if size not in sizes and len(sizes) < _MOST_SIZES:
            sizes.add(size)
            self._passes[stack] = min(self._passes[stack], _FIRST_PASSES)
        if len(backward.reached) >= len(self._reached.get(stack, ())):
            self._reached[stack] = backward.reached
        is_due = self._passes[stack] <= _FIRST_PASSES or backward.step >= self._traced[stack] + _REST
        terms = [each.backward.clock for each in self._suspects.values() if each.term and not each.is_judged]
        samples = [each.backward.clock for each in self._samples.values() if not each.is_judged]
        if is_due or previous in terms + samples:
            self._traced[stack] = backward.step
            self._trace(backward, previous)
        self._previous[stack] = self._previous_pass = backward.clock
        self._previous_sequence = backward.sequence

    def _trace(self, backward: Backward, previous: int | None) -> None:
        history = self.context.history
        behind = _behind(backward.roots, previous)
        behind += _behind(escapes_into(behind, history, anywhere=True), previous)
        cuts = _leaves_by_cut([value for value in dict.fromkeys(behind) if value.is_cut and _counts(value, previous)])
        # With `inputs=`, a pass may leave out parameters that its graph does reach.
        fed = {value.leaf for value in ancestors(backward.roots, across_cuts=False)} if cuts else set()
        for cut, leaves in cuts.items():
            self._starve(cut, [leaf for leaf in leaves if leaf.optimizers and leaf not in fed], backward)
        if sample := judged_sample(backward, cuts, behind):
            judged = self._samples.setdefault(sample.cut.stack, _Sample(sample, backward))
            judged.latest, judged.backward, judged.seen_step = sample, backward, backward.step
        for term in {_cause(t.cut).place: t for t in dead_terms(backward, self._previous_pass, history)}.values():
            suspect = self._suspect(term.cut, backward)
            suspect.term, suspect.dead_passes = term, suspect.dead_passes + 1
            self._review(suspect)
        if self._passes[backward.stack] == 2:
            if note := gradient_cut_notes.partial_cut(cuts, backward):
                self._notes.setdefault(*note)
            if ignored := gradient_cut_notes.batch_ignored(backward, behind):
                self._notes.setdefault(0, ignored)

    def _starve(self, cut: Value, leaves: list[Leaf], backward: Backward) -> None:
        """This pass depends on the leaves only across the cut."""
        starved = [leaf for leaf in leaves if cut.op.flat or not leaf.grad_clock]
        once_fed = set(self._reached[backward.stack]) if leaves and not starved else ()
        late = [leaf for leaf in leaves if leaf in once_fed]
        if (starved or late) and not (suspect := self._suspect(cut, backward)).is_judged:
            if late and not suspect.starved:
                suspect.since, suspect.late_step = backward.clock, backward.step
            suspect.passes.add(backward.stack)
            taken = {x for other in self._suspects.values() if backward.stack in other.passes for x in other.starved}
            new = [leaf for leaf in dict.fromkeys(starved or late) if leaf not in taken]
            suspect.starved += new
            checked = [] if cut.op.flat or late else [leaf for leaf in new if not leaf.may_get_zeros]
            suspect.checksums.add(checked, self.context.live)

    def _suspect(self, cut: Value, backward: Backward) -> Cut:
        cause = _cause(cut)
        suspect = self._suspects.setdefault((cause.place.file, cause.place.line), Cut(cut, cause, backward))
        suspect.backward, suspect.seen_step = backward, backward.step
        # The history forgets the inputs of an old call.
        suspect.cut = suspect.cut if suspect.cut.inputs or suspect.cut.stack != cut.stack else cut
        return suspect

    def _review(self, suspect: Cut) -> None:
        suspect.evidence = max(len(suspect.starved_steps), suspect.dead_passes)
        self._suspects.review(suspect)

    @handles(Applied)
    def applied(self, event: Applied) -> None:
        if not isinstance(event.by, Optimizer):
            return
        if len(self._optimizer_steps) < 64:
            self._optimizer_steps[event.by] += 1
            self._seen_clocks[event.by] = event.clock
        for sample in self._samples.values():
            trained = {leaf for leaf in event.leaves if sample.backward in leaf.contributions}
            sample.is_judge_trained |= not trained.isdisjoint(sample.latest.judge)
            sample.evidence += not trained.isdisjoint(sample.latest.sampler)
            self._samples.review(sample)
        self._is_round_over = True
        # A GAN's critic rightly detaches the generator. What counts is the last pass before the generator's own step.
        order = {stack: at for at, stack in enumerate(self._round, 1)}
        ranks = {
            suspect: max((order.get(stack, 0) for stack in suspect.passes), default=0)
            for suspect in self._suspects.values()
        }
        blamed: set[Leaf] = set()
        for suspect in sorted(ranks, key=ranks.__getitem__, reverse=True):
            is_settled = suspect.is_judged and suspect.cut.op.flat
            if is_settled or not any(event.by in leaf.optimizers for leaf in suspect.starved):
                continue
            suspect.starved = self._still_starved(suspect)
            if not suspect.starved and suspect.term is None:
                self._suspects.withdraw(suspect)
                # A cut that comes and goes is a schedule.
                suspect.is_judged |= suspect.late_step is not None
            elif ranks[suspect] and not suspect.is_judged and not blamed.issuperset(suspect.starved):
                suspect.starved_steps.add(event.step)
                suspect.seen_step = suspect.seen_step if suspect.late_step is None else event.step
                self._review(suspect)
            blamed.update(suspect.starved)

    def _still_starved(self, suspect: Cut) -> list[Leaf]:
        live = self.context.live
        leaves = list(filter(live.is_trainable, suspect.starved))
        if suspect.cut.op.flat:
            return [leaf for leaf, size in zip(leaves, live.gradient_sizes(leaves), strict=True) if not size]
        if suspect.late_step is not None:
            return [leaf for leaf in leaves if max(leaf.grad_clock, leaf.written_clock) < suspect.since]
        stepped = [x for x in leaves if x.may_get_zeros and x.applied and not (x.grad_clock or x.written_clock)]
        zeros = {leaf for leaf, size in zip(stepped, live.gradient_sizes(stepped), strict=True) if not size}
        return [leaf for leaf in leaves if leaf in zeros or _is_untouched(leaf)]

    def _judge_sample(self, sample: _Sample) -> Finding | None:
        return None if sample.is_judge_trained else tell_sample(sample.latest, sample.backward, self.context)

    def _judge(self, suspect: Cut) -> Finding | None:
        if suspect.checksums.may_have_changed(self.context.live):
            suspect.starved = []
        if suspect.term is not None and suspect.dead_passes >= AT_EXIT:
            cut, finding = suspect.term.cut, tell_term(suspect, suspect.term, self.context)
        elif suspect.starved:
            suspect.term, cut, finding = None, suspect.cut, tell_starved(suspect, self.context)
        else:
            return None
        finding.graph = around_cut(suspect.backward.roots, cut, self.context)
        return finding

    def remark(self) -> None:
        explained = {leaf for suspect in self._suspects.values() for leaf in suspect.starved}
        held = (leaf for each, steps in self._optimizer_steps.items() if steps >= AT_EXIT for leaf in each.leaves)
        idle = list(filter(_is_untouched, dict.fromkeys(held)))
        idle = [leaf for leaf in idle if leaf not in explained and self.context.live.is_trainable(leaf)]
        if idle and self._passes:
            # What comes after the last pass only reports on the run.
            calls = (call for call in self.context.history.calls() if call.clock < self._previous_pass)
            self._notes[-1] = gradient_cut_notes.idle(idle, calls, self.context)
        for optimizer, clock in self._seen_clocks.items():
            if frozen := gradient_cut_notes.frozen_late(optimizer, clock, self.context):
                self._notes.setdefault(4, frozen)
        if self._notes:
            self.context.report(self._notes[min(self._notes)])


def _is_untouched(leaf: Leaf) -> bool:
    return not (leaf.grad_clock or leaf.applied or leaf.written_clock)


def _behind(roots: Sequence[Value], previous: int | None) -> list[Value]:
    """Like `ancestors`, but not through the making of parameters that were there before this round."""

    def is_followed(value: Value) -> bool:
        return value.leaf is None or not value.leaf.is_parameter or (previous is not None and value.clock > previous)

    reached = depth_first(roots, lambda value: value.inputs if is_followed(value) else ())
    return [value for value in reached if is_followed(value) or not value.inputs]


def _counts(cut: Value, previous: int | None) -> bool:
    """Whether a cut may be a fault. Features that were computed once under `no_grad` are data."""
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
        - A term is a critic's verdict on a `sample()`, and the pass trains the sampler but not the critic.

        Parameters that the same backward has fed before get 20 steps, or 10 if the run ends there.
    """,
    example="""
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(5):
      -     penalty = torch.tensor([p.norm() for p in model.parameters()]).sum()
      +     penalty = torch.stack([p.norm() for p in model.parameters()]).sum()
            loss = model(torch.randn(8, 2)).square().mean() + 0.1 * penalty
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    """,
    leaves_alone="""
        Detached targets, factors and inputs of a live term. Straight-through estimators. Frozen parameters, moving
        averages and gradients assigned by hand. Score-function estimators, tests of a distribution's support, and cuts
        that come and go. These get one note at most: idle parameters, loaded ones behind `detach()` or `no_grad`, a
        `no_grad` or a freeze that begins late, a cut whose parameters still get gradients by another path, and a
        prediction that does not depend on the batch.
    """,
    cannot_see="Cuts inside TorchScript and C++ extensions.",
    detector=GradientCut,
    sensors=("gradients", "origins", "step_signatures"),
    also_reports=(checkpoint_mismatch.NAME,),
    supersedes=("not-optimized",),
    recipe="`gradsan.recipes.search` trains a discrete choice of layers, with gradients that reach it.",
)
