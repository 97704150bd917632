"""Tells where a NaN or Inf in a gradient began."""

from gradsan.history.evidence import Birth, Culprit, NonFinite
from gradsan.history.values import COMPILED_REGION, Value
from gradsan.rules.shared.story import TRY_EAGER, Story
from gradsan.rules.shared.words import node_words, op_words
from gradsan.source.syntax import innermost
from gradsan.torchfacts.operators import UNSEEN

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
CHECK_DATA = "keep it out of this input: `torch.isfinite(x).all()` finds the batch, and `nan_to_num` replaces it"
_MASK_FIRST = "masking afterwards does not help, since 0 * NaN is NaN: replace the bad inputs before this operation"


def _operation(culprit: Culprit) -> str:
    """The call in the source, and the operation inside it if that is another."""
    inner = node_words(culprit.node)
    name = culprit.maker.op.name if culprit.maker else ""
    if name == COMPILED_REGION.name:
        return "a compiled region"
    return inner if not name or name.startswith("__") or op_words(name) == inner else f"{inner} in {op_words(name)}"


def _at(culprit: Culprit) -> str:
    values = culprit.values
    if values is None:
        return ""
    count = "some" if values.count is None else f"{values.count:,}"
    share = f"{count} of {values.total:,} elements"
    if culprit.was_handed:
        return f", because an input holds {values.value} in {share}"
    return f" {'for' if values.value[0].isalpha() else 'at'} {values.value}, in {share}"


def guilty_in(event: NonFinite) -> Culprit:
    return event.origin if event.origin and event.origin.maker else event.first


def start_story(rule: str, event: NonFinite) -> Story:
    """Up to the backward that carries it into the gradients."""
    first, birth, guilty = event.first, event.birth, guilty_in(event)
    if guilty.maker is not None and guilty.maker.op is COMPILED_REGION:
        story = _start_in_region(rule, guilty.maker, event)
    elif birth is not None and not birth.is_data:
        story = _start_outside(rule, birth, guilty, event)
    else:
        story = _start_in_graph(rule, guilty, event)
    if guilty is not first and first.maker is not None and first.maker is not guilty.maker:
        story.then(first.maker.stack, f"that makes the derivative of {_operation(first)} {event.kind}")
    return story.then(event.backward.stack if guilty.maker else (), "backward carries it into the gradients")


def advice_for(operation: str, *, is_value: bool) -> str:
    """`is_value` if the operation's result is not finite, and not just its derivative."""
    if is_value and operation == "`std`":
        return _ONE_VALUE
    return _ADVICE.get(operation, "keep this operation's inputs in the range where it and its derivative are finite")


def _start_in_region(rule: str, region: Value, event: NonFinite) -> Story:
    cause = innermost(region.stack).inferred()
    story = Story(
        rule, "a gradient is not finite, and that probably starts in a compiled region", cause, event.backward.step
    )
    story.then(cause, "this runs the region").note(TRY_EAGER)
    return story.help("look there for a `sqrt`, a `log`, a division or a softmax over a masked row")


def _start_outside(rule: str, birth: Birth, entry: Culprit, event: NonFinite) -> Story:
    operation, cause = op_words(birth.call.op.name), innermost(birth.call.stack)
    cause, probably = (cause.inferred(), "probably ") if birth.is_inferred else (cause, "")
    story = Story(rule, f"{operation} {probably}gives {birth.kind}, which reaches the loss", cause, event.backward.step)
    story.then(cause, f"it {probably}starts here, outside the graph")
    story.then(entry.maker.stack if entry.maker else (), f"{_operation(entry)} is handed it")
    return story.help(advice_for(operation.replace("_`", "`"), is_value=True))


def _start_in_graph(rule: str, guilty: Culprit, event: NonFinite) -> Story:
    cause = innermost(guilty.maker.stack if guilty.maker else event.backward.stack)
    cause = cause.inferred() if event.is_inferred or guilty.maker is None else cause
    is_value = guilty is not event.first
    if event.is_inferred:
        what, label = f"a gradient is not finite, probably that of {_operation(guilty)}", "it probably starts here"
    elif guilty is event.first:
        what, label = f"the derivative of {_operation(guilty)} is {event.kind}{_at(guilty)}", "it starts here"
    else:
        what, label = f"{_operation(guilty)} is not finite{_at(guilty)}", "it starts here"
    story = Story(rule, what, cause, event.backward.step)
    if event.birth is not None and event.birth.call.op is not UNSEEN:
        story.then(event.birth.call.stack, "this holds NaN already")
    if guilty.maker is None:
        story.then(cause, "this backward meets it, in code that was not seen")
    else:
        story.then(cause, "this is handed it, and saves it for backward" if guilty.was_handed else label)
    if event.is_inferred:
        story.note("this is the likeliest operation: the step was not watched node by node")
    if guilty.was_handed:
        return story.help(_MASK_FIRST if event.is_loss_finite else CHECK_DATA)
    return story.help(advice_for(node_words(guilty.node), is_value=is_value))
