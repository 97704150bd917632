from gradsan.findings.model import Finding
from gradsan.history.failures import Failure
from gradsan.history.tracing import ancestors, leaves_behind
from gradsan.history.values import Leaf, Value
from gradsan.rules.base import Context, Rule
from gradsan.rules.raised import checkpoint_mismatch
from gradsan.rules.shared.cuts import REENTRANT, cut_words, cuts_before, suggest_joining, switch_of, tell_cut
from gradsan.rules.shared.graphs import around_cut
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import leaves_words, op_words, value_words
from gradsan.source.syntax import innermost
from gradsan.torchfacts.errors import ErrorKind
from gradsan.torchfacts.operators import COMPARISONS, UNSEEN

NAME = "no-graph"
_NO_CURE = "`requires_grad_()` on the loss only silences the error: no parameter would get a gradient"


def explain(failure: Failure, context: Context) -> list[Finding]:
    backward = failure.backward
    if backward is not None and ErrorKind.INPUT_WITHOUT_GRAD in failure.kinds:
        return [_tell_input(failure, value, context) for value in backward.inputs if not value.tracked][:1]
    roots = [operand.value for operand in failure.operands if not operand.value.tracked][:1]
    if not roots:
        return []
    root = roots[0]
    cuts = [cut for cut in cuts_before(roots, context.history) if cut.op is not UNSEEN]
    frozen = [value.leaf for value in ancestors(roots) if value.leaf is not None and not value.tracked]
    # What this backward used to train, if that is frozen now. A detached target was there all along.
    earlier = (each.reached for each in context.history.backwards if each.stack == failure.stack and each.reached)
    once_fed = [leaf for leaf in next(earlier, ()) if leaf.optimizers]
    if once_fed and set(frozen).issuperset(once_fed):
        return [_tell_frozen(failure, once_fed, context)]
    behind = {cut: leaves_behind(cut) for cut in cuts[:64]}
    trained = [cut for cut, leaves in behind.items() if any(leaf.optimizers for leaf in leaves)]
    if trained or (cuts and not any(leaf.optimizers for leaf in frozen)):
        # A mask is rarely the path that was meant to carry the gradient.
        cut = min(trained or behind, key=lambda cut: cut.op.name in COMPARISONS)
        if cut.op.name == REENTRANT:
            return [checkpoint_mismatch.tell_no_input(cut, behind[cut], failure.stack, "error", context)]
        return [_tell_cut(failure, cut, behind[cut], context)]
    if frozen:
        return [_tell_frozen(failure, frozen, context)]
    return [_tell_constant(failure, root, context)]


def _raises(story: Story, failure: Failure) -> Story:
    label = "backward finds no graph, and raises" if failure.backward else "this needs a graph, and raises"
    return story.then(failure.stack, label, failure.step)


def _tell_cut(failure: Failure, cut: Value, leaves: list[Leaf], context: Context) -> Finding:
    switch = switch_of(cut)
    reason = "grad is switched off here" if switch else cut_words(cut)
    story = Story(NAME, f"the loss has no graph, because {reason}", switch[0] if switch else cut.stack, cut.step)
    tell_cut(story, cut)
    story.finding.graph = around_cut((operand.value for operand in failure.operands), cut, context)
    _raises(story, failure)
    if leaves:
        story.note(f"behind the cut: {leaves_words(leaves, context)}")
    suggest_joining(story.note(_NO_CURE), cut, context.history)
    return story.finding


def _tell_frozen(failure: Failure, frozen: list[Leaf], context: Context) -> Finding:
    meant = [leaf for leaf in frozen if leaf.optimizers] or frozen
    latest = max(meant, key=lambda leaf: leaf.frozen_by.clock if leaf.frozen_by else 0)
    cause = innermost(latest.frozen_at or latest.made_at or failure.stack)
    story = Story(NAME, "the loss has no graph, because every parameter behind it is frozen", cause, failure.step)
    together = [leaf for leaf in meant if leaf.frozen_at[:1] == latest.frozen_at[:1]]
    _raises(story.then(cause, f"this freezes {leaves_words(together, context)}"), failure).note(_NO_CURE)
    return story.help("call `requires_grad_(True)` on the parameters that are to be trained").finding


def _tell_constant(failure: Failure, root: Value, context: Context) -> Finding:
    sources = [value for value in ancestors([root]) if not value.inputs]
    source = max(sources, key=lambda value: (value.op is not UNSEEN, value.clock))
    off = next((value for value in ancestors([root]) if value.grad_off is not None and switch_of(value)), None)
    if off is not None and off is root:
        return _tell_cut(failure, off, [], context)
    cause = innermost(source.stack)
    cause = cause.inferred() if source.op is UNSEEN else cause
    story = Story(NAME, "the loss has no graph, because nothing behind it requires grad", cause, source.step)
    made = "this tensor has no graph" if source.op is UNSEEN else f"{op_words(source.op.name)} makes a constant"
    _raises(story.then(cause, made, source.step), failure).note(_NO_CURE)
    story.help("for an empty batch, skip the step, or take a zero that has a graph, such as `output.sum() * 0`")
    return story.help("to differentiate by an input, call `requires_grad_()` on it before the forward pass").finding


def _tell_input(failure: Failure, value: Value, context: Context) -> Finding:
    name = value_words(value, context, "an input")
    cause = (value.leaf and value.leaf.frozen_at) or value.stack
    story = Story(NAME, f"{name} is differentiated by, but does not require grad", cause, failure.step)
    story.then(cause, "this leaves it without `requires_grad`", value.step)
    story.then(failure.stack, "this asks for its gradient, and raises", failure.step)
    return story.help("call `requires_grad_()` on it before the forward pass, or leave it out of the inputs").finding


RULE = Rule(
    NAME,
    "the loss has no graph",
    why="""
        PyTorch raises "does not require grad and does not have a grad_fn" when no parameter is connected to the
        loss. Something on the way cut the graph: `detach()`, `.data`, `.item()`, NumPy, `torch.tensor(...)`,
        `argmax`, a comparison, or `no_grad`. Or every parameter is frozen. gradsan follows the loss back to the
        cut, and passes over those that only feed logging.

        `loss.requires_grad_()` silences the error, and trains nothing.
    """,
    example="""
        model = nn.Linear(2, 1)
        terms = [model(torch.randn(2)).sum() for _ in range(3)]
      - torch.tensor(terms).sum().backward()
      + torch.stack(terms).sum().backward()
    """,
    leaves_alone="Cuts that the loss does not depend on.",
    cannot_see="What Python and NumPy do with plain numbers. That part of the path is read from the source.",
    errors=(ErrorKind.NO_GRAPH,),
    explain=explain,
    supersedes=("gradient-cut",),
)
