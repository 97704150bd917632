from gradsan.history.evidence import Birth, Culprit, NonFinite, NonFiniteWeights
from gradsan.rules.base import Detector, Rule, handles
from gradsan.rules.shared.graphs import around_call
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import leaves_words, node_words, op_words
from gradsan.source.syntax import innermost
from gradsan.torchfacts.operators import UNSEEN

NAME = "nonfinite-gradient"
_ONE_VALUE = "the spread of one value is NaN: leave such batches out, as with `drop_last=True`, or pass `correction=0`"
_ADVICE = {
    "`var`": _ONE_VALUE,
    "`mean`": "the mean of no values is NaN: skip an empty selection",
    "`sqrt`": "keep the argument away from 0: `torch.sqrt(x + 1e-12)`, or `torch.linalg.vector_norm` for a distance",
    "`pow`": "keep the base away from 0, and positive if the exponent is fractional: `x.clamp(min=1e-12) ** p`",
    "`log`": "keep the argument positive: `x.clamp(min=1e-12).log()`, or use `log_softmax` or `logsigmoid`",
    "`acos`": "clamp the argument strictly inside the domain: `x.clamp(-1 + 1e-6, 1 - 1e-6)`",
    "`asin`": "clamp the argument strictly inside the domain: `x.clamp(-1 + 1e-6, 1 - 1e-6)`",
    "`div`": "keep the divisor away from 0: `x / (y + 1e-12)`",
    "`exp`": "subtract the largest value first, clamp the argument, or use `logsumexp` or `softplus`",
    "`softmax`": "mask with a finite number such as `torch.finfo(x.dtype).min`, or leave one entry of each row open",
}
_CHECK_DATA = "keep it out of this input: `torch.isfinite(x).all()` finds the batch, and `nan_to_num` replaces it"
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
    if culprit.was_handed:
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
        first, backward, birth = event.first, event.backward, event.birth
        guilty = event.origin if event.origin and event.origin.maker else first
        is_born_outside = birth is not None and not birth.is_data
        story = _start_outside(birth, guilty, event) if birth and is_born_outside else _start_in_graph(guilty, event)
        if guilty is not first and first.maker is not None and first.maker is not guilty.maker:
            story.then(first.maker.stack, f"that makes the derivative of {_operation(first)} {event.kind}")
        story.then(backward.stack if guilty.maker else (), "backward carries it into the gradients")
        applied = event.leaves[0].applied
        if applied is not None and applied.clock > backward.clock:
            story.then(applied.stack, "this writes it into the weights")
        story.note(f"now not finite: {leaves_words(event.leaves, self.context)}")
        story.finding.graph = around_call(backward.roots, guilty.maker, story.finding.message, self.context)
        self.context.report(story.finding)


def _advice(operation: str, *, is_value: bool) -> str:
    """`is_value` if the operation's result is not finite, and not just its derivative."""
    if is_value and operation == "`std`":
        return _ONE_VALUE
    return _ADVICE.get(operation, "keep this operation's inputs in the range where it and its derivative are finite")


def _start_outside(birth: Birth, entry: Culprit, event: NonFinite) -> Story:
    operation, cause = op_words(birth.call.op.name), innermost(birth.call.stack)
    cause, probably = (cause.inferred(), "probably ") if birth.is_inferred else (cause, "")
    story = Story(NAME, f"{operation} {probably}gives {birth.kind}, which reaches the loss", cause, event.backward.step)
    story.then(cause, f"it {probably}starts here, outside the graph")
    story.then(entry.maker.stack if entry.maker else (), f"{_operation(entry)} is handed it")
    return story.help(_advice(operation.replace("_`", "`"), is_value=True))


def _start_in_graph(guilty: Culprit, event: NonFinite) -> Story:
    cause = innermost(guilty.maker.stack if guilty.maker else event.backward.stack)
    cause = cause.inferred() if event.is_inferred or guilty.maker is None else cause
    is_value = guilty is not event.first
    if event.is_inferred:
        what, label = f"a gradient is not finite, probably that of {_operation(guilty)}", "it probably starts here"
    elif guilty is event.first:
        what, label = f"the derivative of {_operation(guilty)} is {event.kind}{_at(guilty)}", "it starts here"
    else:
        what, label = f"{_operation(guilty)} is not finite{_at(guilty)}", "it starts here"
    story = Story(NAME, what, cause, event.backward.step)
    if event.birth is not None and event.birth.call.op is not UNSEEN:
        story.then(event.birth.call.stack, "this holds NaN already")
    if guilty.maker is None:
        story.then(cause, "this backward meets it, in code that was not seen")
    else:
        story.then(cause, "this is handed it, and saves it for backward" if guilty.was_handed else label)
    if event.is_inferred:
        story.note("this is the likeliest operation: the step was not watched node by node")
    if guilty.was_handed:
        return story.help(_MASK_FIRST if event.is_loss_finite else _CHECK_DATA)
    return story.help(_advice(node_words(guilty.node), is_value=is_value))


RULE = Rule(
    NAME,
    "a NaN or Inf in a gradient was applied to the weights",
    why="""
        Some operations have a finite value but no finite derivative: `sqrt` at 0, `acos` at 1, `x ** 0.5`. Others are
        given a NaN that is masked later, with `torch.where` or an index. That hides it in forward, but in backward
        0 * NaN is NaN. One such step ruins the weights for good.

        gradsan names the operation that first made the NaN or Inf, and the input values that did it. If that
        operation has no graph, as when advantages are normalised, it is named too. In a lightly watched step some of
        this is inferred, and the finding says so.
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
