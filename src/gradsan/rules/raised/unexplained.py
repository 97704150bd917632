from gradsan.findings.model import Finding
from gradsan.history.failures import Failure
from gradsan.rules.base import Context, Rule
from gradsan.rules.shared.story import TRY_EAGER, Story
from gradsan.source.syntax import innermost
from gradsan.torchfacts.errors import ErrorKind

NAME = "unexplained"


def explain(failure: Failure, context: Context) -> list[Finding]:
    said = failure.message.strip().split("\n")[0][:200]
    if failure.is_compiling:
        region = innermost(failure.stack).inferred()
        story = Story(NAME, f"autograd raised an error while this was compiled: {said}", region, failure.step)
        return [story.then(region, "the cause lies in this compiled region").note(TRY_EAGER).finding]
    cause = failure.raised_at or failure.stack
    story = Story(NAME, f"autograd raised an error that no rule explains: {said}", cause, failure.step)
    return [story.then(cause, f"this raises {failure.type_name}; the cause may lie earlier").finding]


RULE = Rule(
    NAME,
    "autograd raised an error that no rule explains",
    why="""
        An error came from autograd, or from code that backward ran, and no rule found its cause. The place shown
        is where it was raised. It is reported so that such a run never looks clean.
    """,
    example="""
      - (torch.ones(3, requires_grad=True) * 2).backward(torch.ones(4))
      + (torch.ones(3, requires_grad=True) * 2).backward(torch.ones(3))
    """,
    leaves_alone="Errors that have nothing to do with autograd, such as shapes that do not match in forward.",
    cannot_see="The cause.",
    errors=(ErrorKind.UNFIT_START, ErrorKind.NEEDS_DETACH, ErrorKind.NO_DERIVATIVE, ErrorKind.DTYPE_WITHOUT_GRAD),
    explain=explain,
)
