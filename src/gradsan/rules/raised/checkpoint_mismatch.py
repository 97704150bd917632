from gradsan.findings.model import Finding, Severity
from gradsan.history.evidence import FailedCheckpoint, Recomputed
from gradsan.history.failures import Failure
from gradsan.history.values import Leaf, Stack, Value
from gradsan.rules.base import Context, Detector, Rule, handles
from gradsan.rules.shared.cuts import REENTRANT, cut_words, suggest_joining
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import leaves_words
from gradsan.source.syntax import innermost
from gradsan.torchfacts.errors import ErrorKind
from gradsan.torchfacts.nodes import CHECKPOINT

NAME = "checkpoint-mismatch"
SAME_BOTH_TIMES = (
    "make the function depend on its arguments alone: no caches, counters, loop variables or own generators"
)


def explain(failure: Failure, context: Context) -> list[Finding]:
    for failed in failure.all(FailedCheckpoint)[-1:]:
        message = "a checkpointed function does something else when it is run again"
        story = Story(NAME, message, failed.stack, failure.step)
        story.then(failed.stack, "this runs it once now, and again during backward")
        story.then(failure.stack, "the second run saves other tensors than the first, so PyTorch raises", failure.step)
        if (shapes := failure.kinds.get(ErrorKind.TWO_SHAPES)) and shapes[0] != shapes[1]:
            story.note(f"one had shape {shapes[0]} at first, and {shapes[1]} the second time")
        return [story.help(SAME_BOTH_TIMES).finding]
    makers = context.history.makers(failure.backward)
    calls = [makers.get(node.sequence) for node in failure.graph if node.name.startswith(CHECKPOINT)]
    call = next((call for call in calls if call is not None and call.op.name == REENTRANT), None)
    if call is None:
        return []
    no_output = ErrorKind.CHECKPOINT_WITHOUT_OUTPUT in failure.kinds
    problem = "returns nothing that requires grad" if no_output else "cannot serve `autograd.grad` or `inputs=`"
    story = Story(NAME, f"a reentrant checkpoint {problem}", call.stack, failure.step)
    story.then(call.stack, "this checkpoint runs a backward of its own")
    story.then(failure.stack, "this reaches it, and raises")
    suggest_joining(story, call)
    return [story.finding]


def tell_no_input(cut: Value, leaves: list[Leaf], backward: Stack, severity: Severity, context: Context) -> Finding:
    message = f"a reentrant checkpoint drops the gradients of {leaves_words(leaves, context)}"
    story = Story(NAME, message, cut.stack, cut.step, severity)
    story.then(cut.stack, cut_words(cut)).then(backward, "this backward reaches nothing inside it")
    suggest_joining(story, cut)
    return story.finding


class Recomputations(Detector):
    @handles(Recomputed)
    def recomputed(self, event: Recomputed) -> None:
        message = "a checkpointed function gives other values when it is run again, so its gradients are wrong"
        story = Story(NAME, message, event.checkpoint, event.step)
        story.then(event.checkpoint, "this runs it once now, and again during backward")
        if event.backward is not None:
            story.then(event.backward.stack, "this differentiates the second run, without an error")
        story.note(f"a {event.description} tensor differs by {event.difference:.0%} between the two runs")
        if getattr(innermost(event.checkpoint).keyword("preserve_rng_state"), "value", None) is False:
            advice = "draw the same random numbers in both runs"
            story.help(advice, "drop-keyword", event.checkpoint, name="preserve_rng_state")
        self.context.report(story.help(SAME_BOTH_TIMES).finding)


RULE = Rule(
    NAME,
    "activation checkpointing raises, drops or changes gradients",
    why="""
        `torch.utils.checkpoint` runs a function twice: in forward, and again in backward. Both runs must do the
        same. A cache that grows, a counter or a changed flag makes them differ. PyTorch raises if the shapes
        differ, and says nothing if only the values do.

        The reentrant form (`use_reentrant=True`) has more limits. It builds no graph when none of its inputs
        requires grad, as after a frozen embedding, and it cannot serve `autograd.grad`.
    """,
    example="""
        from torch.utils.checkpoint import checkpoint

        block = nn.Linear(2, 2)
      - checkpoint(block, torch.randn(3, 2), use_reentrant=True).sum().backward()
      + checkpoint(block, torch.randn(3, 2), use_reentrant=False).sum().backward()
    """,
    leaves_alone="Dropout inside a checkpoint, whose random state PyTorch restores.",
    cannot_see="""
        Which piece of state made the two runs differ: the `checkpoint` call is named. Values are compared on a sample,
        in the first 4 steps of each call and then in every 100th, and must differ by 3%.
    """,
    errors=(ErrorKind.CHECKPOINT, ErrorKind.CHECKPOINT_WITHOUT_OUTPUT),
    explain=explain,
    detector=Recomputations,
    sensors=("checkpoints",),
)
