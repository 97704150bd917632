from gradsan.history.evidence import Culprit, NonFinite, NonFiniteWeights
from gradsan.rules.base import Detector, Rule, handles
from gradsan.rules.shared.graphs import around_call
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import leaves_words, node_words, op_words
from gradsan.source.syntax import innermost

NAME = "nonfinite-gradient"
_ADVICE = {
    "`sqrt`": "keep the argument away from 0: `torch.sqrt(x + 1e-12)`, or `torch.linalg.vector_norm` for a distance",
    "`pow`": "keep the base away from 0, and positive if the exponent is fractional: `x.clamp(min=1e-12) ** p`",
    "`log`": "keep the argument positive: `x.clamp(min=1e-12).log()`, or use `log_softmax` or `logsigmoid`",
    "`acos`": "clamp the argument strictly inside the domain: `x.clamp(-1 + 1e-6, 1 - 1e-6)`",
    "`asin`": "clamp the argument strictly inside the domain: `x.clamp(-1 + 1e-6, 1 - 1e-6)`",
    "`div`": "keep the divisor away from 0: `x / (y + 1e-12)`",
    "`exp`": "subtract the largest value first, clamp the argument, or use `logsumexp` or `softplus`",
    "`softmax`": "mask with a finite number such as `torch.finfo(x.dtype).min`, or leave one entry of each row open",
}
_NOT_FINITE = {"NaN", "Inf", "-Inf"}
_MASK_FIRST = "masking afterwards does not help, since 0 * NaN is NaN: replace the bad inputs before this operation"


def _operation(culprit: Culprit) -> str:
    """The call in the source, and the operation inside it if that is another."""
    inner = node_words(culprit.node)
    name = culprit.maker.op.name if culprit.maker else ""
    return inner if not name or name.startswith("__") or op_words(name) == inner else f"{inner} in {op_words(name)}"


def _at(culprit: Culprit) -> str:
    values = culprit.values
    if values is None:
        return ""
    share = f"{values.count:,} of {values.total:,} elements"
    if values.value in _NOT_FINITE:
        return f", because an input holds {values.value} in {share}"
    return f" {'for' if values.value[0].isalpha() else 'at'} {values.value}, in {share}"


class NonFiniteGradient(Detector):
    @handles(NonFiniteWeights)
    def found_in_weights(self, event: NonFiniteWeights) -> None:
        names, steps = leaves_words(event.leaves, self.context), f"{event.first_step} and {event.last_step}"
        cause = innermost(event.backward.stack).inferred()
        story = Story(NAME, f"{names} became NaN or Inf between steps {steps}", cause, None, "warning")
        story.finding.watch_steps = f"{event.first_step}:{event.last_step}"
        self.context.report(story.then(cause, "probably through a gradient from this pass").finding)

    @handles(NonFinite)
    def traced(self, event: NonFinite) -> None:
        first, backward = event.first, event.backward
        guilty = event.origin if event.origin and event.origin.maker else first
        cause = innermost(guilty.maker.stack if guilty.maker else backward.stack)
        cause = cause.inferred() if event.is_inferred or guilty.maker is None else cause
        kind = "not finite" if event.is_inferred else event.kind
        if guilty is first:
            what = f"the derivative of {_operation(first)} is {kind}{_at(first)}"
        else:
            what = f"{_operation(guilty)} is not finite{_at(guilty)}"
        story = Story(NAME, what, cause, backward.step)
        story.then(cause, "it starts here" if guilty.maker else "this backward meets it, in code that was not seen")
        if guilty is not first and first.maker is not None and first.maker is not guilty.maker:
            story.then(first.maker.stack, f"that makes the derivative of {_operation(first)} {event.kind}")
        story.then(backward.stack if guilty.maker else (), "backward carries it into the gradients")
        applied = event.leaves[0].applied
        if applied is not None and applied.clock > backward.clock:
            story.then(applied.stack, "this writes it into the weights")
        story.note(f"now not finite: {leaves_words(event.leaves, self.context)}")
        if event.is_inferred:
            story.note("this is the likeliest operation: the step was not watched node by node")
        is_handed = guilty.values is not None and guilty.values.value in _NOT_FINITE
        advice = _MASK_FIRST if is_handed else _ADVICE.get(node_words(guilty.node))
        story.help(advice or "keep this operation's inputs in the range where it and its derivative are finite")
        story.finding.graph = around_call(backward.roots, guilty.maker, what, self.context)
        self.context.report(story.finding)


RULE = Rule(
    NAME,
    "a NaN or Inf in a gradient was applied to the weights",
    why="""
        Some operations have a finite value but no finite derivative: `sqrt` at 0, `acos` at 1, `x ** 0.5`. Others are
        given a NaN that is masked later, with `torch.where` or an index. That hides it in forward, but in backward
        0 * NaN is NaN. One such step ruins the weights for good.

        gradsan names the operation that first made the NaN or Inf, and the input values that did it.
    """,
    example="""
        x = torch.zeros(4, requires_grad=True)
        optimizer = torch.optim.SGD([x], lr=0.1)
      - torch.sqrt(x.square().sum()).backward()
      + torch.sqrt(x.square().sum() + 1e-12).backward()
        optimizer.step()
    """,
    leaves_alone="""
        Infinities and NaN in forward that leave the gradients finite, such as attention masks. Gradients that never
        reach the weights, because a GradScaler or your own code skips the step or replaces them.
    """,
    cannot_see="""
        The inside of compiled regions, the input values under checkpointing, and sharded or sparse gradients. Once a
        weight holds NaN, nothing further is reported.
    """,
    detector=NonFiniteGradient,
    sensors=("gradients", "nonfinite"),
)
