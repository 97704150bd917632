from gradsan.findings.model import Finding
from gradsan.history.failures import Failure, Unreached
from gradsan.history.tracing import ancestors
from gradsan.history.values import Value
from gradsan.rules.base import Context, Rule
from gradsan.rules.shared.cuts import cut_words, cuts_before, suggest_joining, switch_of, tell_cut
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import op_words, value_words
from gradsan.source.callees import calls_torch
from gradsan.source.syntax import innermost
from gradsan.torchfacts.errors import ErrorKind
from gradsan.torchfacts.operators import UNSEEN

NAME = "unused-input"
_RAISES = "this asks for its gradient, and raises"
_MOST_INPUTS = 32


def explain(failure: Failure, context: Context) -> list[Finding]:
    if failure.backward is None:
        return []
    findings: dict[object, Finding] = {}
    for unreached in failure.all(Unreached)[:_MOST_INPUTS]:
        finding = _tell(failure, unreached.value, context)
        findings.setdefault((finding.cause.file, finding.cause.line), finding)
    return list(findings.values())


def _tell(failure: Failure, value: Value, context: Context) -> Finding:
    assert failure.backward is not None
    roots, name = failure.backward.roots, value_words(value, context, "an input")
    for cut in cuts_before(roots, context.history):
        if value in ancestors([cut]):
            switch = switch_of(cut)
            message = f"{name} does not reach the output, because {cut_words(cut)}"
            story = Story(NAME, message, switch[0] if switch else cut.stack, failure.step)
            tell_cut(story, cut)
            suggest_joining(story.then(failure.stack, _RAISES, failure.step), cut, context.history)
            return story.finding
    used = list(ancestors(roots))
    in_use = set(used)
    original = next((source for source in ancestors(value.inputs) if source in in_use), None)
    if original is None or value.op is UNSEEN:
        cause = (value.leaf.made_at if value.leaf else ()) or value.stack
        story = Story(NAME, f"{name} has no part in the output", cause, failure.step)
        story.then(cause, "this is made, but the output is not computed from it")
        story.then(failure.stack, _RAISES, failure.step)
        message = "if that is intended, accept None as its gradient"
        if not calls_torch(innermost(failure.stack), "grad"):
            return story.help("leave it out of what this call differentiates by, or use it in the output").finding
        return story.help(message, "set-keyword", failure.stack, name="allow_unused", value="True").finding
    user = min((call for call in used if original in call.inputs), key=lambda call: call.clock, default=None)
    # If others made by the same line are used, the stand-ins are meant, and the use of the original is the slip.
    is_bypassed = user is not None and any(other.stack == value.stack and other.op is value.op for other in used)
    cause = user.stack if user and is_bypassed else value.stack
    is_late = value.leaf is not None and original() is value()
    if is_late:
        message, made = f"{name} requires grad only after the output was computed", "`requires_grad` is set here"
    else:
        message = f"{name} is a stand-in: the output was computed from its original"
        made = f"{op_words(value.op.name)} makes a new tensor, which the output does not use"
    story = Story(NAME, message, cause, failure.step)
    events = [(value, made), *([(user, "the output is computed from the original")] if user else [])]
    for call, label in sorted(events, key=lambda event: event[0].clock):
        story.then(call.stack, label, call.step)
    story.then(failure.stack, _RAISES, failure.step).note("`allow_unused=True` only turns the error into a None")
    if is_late:
        return story.help("set `requires_grad` before the forward pass").finding
    return story.help("compute the output from this very tensor, or differentiate by the original").finding


RULE = Rule(
    NAME,
    "`autograd.grad` is asked about a tensor that the output does not use",
    why="""
        `torch.autograd.grad` raises "appears to not have been used in the graph" when no path leads from an input
        to the output. Usually the input is a stand-in: a slice, clone or cast of the tensor that was really used.
        Or the path is cut, or `requires_grad` was set after the forward pass.

        `allow_unused=True` is right only when the output truly does not depend on that input.
    """,
    example="""
        points = torch.rand(5, 2, requires_grad=True)
        height = points.square().sum()
      - slope = torch.autograd.grad(height, points[:, 0])
      + slope = torch.autograd.grad(height, points)[0][:, 0]
    """,
    leaves_alone="Calls with `allow_unused=True`.",
    cannot_see="Cuts inside TorchScript.",
    errors=(ErrorKind.INPUT_UNUSED,),
    explain=explain,
)
