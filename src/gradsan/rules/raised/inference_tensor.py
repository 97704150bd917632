from gradsan.findings.model import Finding
from gradsan.history.failures import Failure
from gradsan.history.tracing import unaliased
from gradsan.rules.base import Context, Rule
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import value_words
from gradsan.source.flow import grad_switch_around
from gradsan.source.syntax import innermost
from gradsan.torchfacts.errors import ErrorKind
from gradsan.torchfacts.operators import UNSEEN

NAME = "inference-tensor"
_USES = {ErrorKind.INFERENCE_SAVED: "saved for backward", ErrorKind.INFERENCE_FLAGGED: "told to require grad"}


def explain(failure: Failure, context: Context) -> list[Finding]:
    made = [unaliased(operand.value) for operand in failure.operands if operand.kind == "inference tensor"]
    if not made:
        return []
    value = made[0]
    use = next((words for kind, words in _USES.items() if kind in failure.kinds), "written")
    cause = innermost(value.stack)
    cause = cause.inferred() if value.op is UNSEEN else cause
    name = value_words(value, context)
    story = Story(NAME, f"{name} is made in inference mode, and later {use} outside it", cause, value.step)
    switch = grad_switch_around(value.stack, {"inference_mode"})
    if switch is not None:
        story.then(switch[0], "inference mode is entered here")
        story.help("`no_grad` makes ordinary tensors", "replace-name", switch[0], old="inference_mode", new="no_grad")
    if value.op is not UNSEEN:
        story.then(cause, "this makes an inference tensor", value.step)
    raising = f"here it would be {use}, so PyTorch raises"
    story.then(cause if value.op is UNSEEN else failure.stack, raising, failure.step)
    if switch is None:
        story.help("if a trainer validates in inference mode, switch that off: `inference_mode=False` in Lightning")
    return [story.help("`.clone()` it outside inference mode, or make it beforehand").finding]


RULE = Rule(
    NAME,
    "a tensor made in inference mode is used in training",
    why="""
        Tensors made under `torch.inference_mode()` have no version counter. Outside that mode they cannot be saved
        for backward or written in place. This bites when validation fills a cache or a running total that training
        uses afterwards.

        Use `torch.no_grad()` there, or clone the tensor outside inference mode.
    """,
    example="""
      - with torch.inference_mode():
      + with torch.no_grad():
            table = torch.rand(3)
        (torch.ones(3, requires_grad=True) * table).sum().backward()
    """,
    leaves_alone="Inference tensors that are only read, by operations that save nothing.",
    cannot_see="Where a tensor was made, if that was in a light step.",
    errors=(ErrorKind.INFERENCE_TENSOR,),
    explain=explain,
)
