import ast

from gradsan.findings.model import Finding
from gradsan.history.failures import Failure
from gradsan.history.tracing import ancestors
from gradsan.history.values import Value
from gradsan.rules.base import Context, Rule
from gradsan.rules.shared.callers import own_site
from gradsan.rules.shared.carrying import find_carried, suggest_detaching
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import op_words, quoted, value_name
from gradsan.source.keepers import find_store
from gradsan.source.syntax import Syntax, innermost, short_text
from gradsan.torchfacts.errors import ErrorKind
from gradsan.torchfacts.operators import UNSEEN

NAME = "non-leaf"
# What cannot be done, and what the failing line does.
_REFUSALS = {
    ErrorKind.NON_LEAF_OPTIMIZED: ("cannot be optimized", "the optimizer takes only leaves, and raises"),
    ErrorKind.NON_LEAF_COPIED: ("cannot be deep-copied", "this copies it, and raises"),
    ErrorKind.NON_LEAF_FLAGGED: ("cannot have `requires_grad` changed", "this sets the flag, and raises"),
    ErrorKind.NON_LEAF_GRAD_READ: ("has no `.grad`", "this reads its `.grad` and gets None"),
    ErrorKind.NON_LEAF_SENT: ("cannot leave this process", "this sends it, and raises"),
}


def explain(failure: Failure, context: Context) -> list[Finding]:
    kind = next(kind for kind in _REFUSALS if kind in failure.kinds)
    consequence, raising = _REFUSALS[kind]
    findings: dict[object, Finding] = {}
    refused = [operand.value for operand in failure.operands if operand.kind in {"non-leaf", "invalid view"}]
    for value in refused:
        if value.op is UNSEEN:
            return [_tell_unseen(value, failure, consequence, raising, context)]
        carried = find_carried(None, value, None, failure.stack, context) if kind is ErrorKind.NON_LEAF_COPIED else None
        carried = carried if carried and carried.keeper.is_store else None
        cause = carried.keeper.syntax if carried else innermost(value.stack)
        name = carried.words if carried else _words(value, failure, context)
        message = f"{name} is the result of an operation, not a leaf, so it {consequence}"
        story = Story(NAME, message, cause, failure.step)
        if carried:
            carried.tell(story)
            suggest_detaching(story, carried)
        else:
            leaf = next((source.leaf for source in ancestors(value.inputs) if source.leaf and source.tracked), None)
            if leaf is not None and innermost(leaf.made_at).place.line != cause.place.line:
                story.then(leaf.made_at, "this is the leaf, where the gradient ends up")
            story.then(cause, f"{op_words(value.op.name)} makes a new tensor from it, with a graph", value.step)
            wants_leaf = kind in {ErrorKind.NON_LEAF_OPTIMIZED, ErrorKind.NON_LEAF_GRAD_READ}
            _suggest_cutting(story, value, wants_leaf, own_site(value, failure.stack, context.history, refused))
            if kind is ErrorKind.NON_LEAF_GRAD_READ:
                story.help("to look at an intermediate gradient, call `retain_grad()` on it before backward")
        story.then(failure.stack, raising, failure.step)
        findings.setdefault(cause.place, story.finding)
    return list(findings.values())


def _tell_unseen(value: Value, failure: Failure, consequence: str, raising: str, context: Context) -> Finding:
    """It was made in a light step, or before watching began. The line that fails may not hold the tensor itself."""
    holders = [name.removesuffix("[]") for name in context.names.holders(value, after_failure=True)]
    store = find_store(failure.stack, holders)
    made = store.syntax if store else None
    name = quoted(store.name if store else next(iter(holders), None), _words(value, failure, context))
    cause = (made or innermost(failure.stack)).inferred()
    story = Story(NAME, f"{name} is the result of an operation, not a leaf, so it {consequence}", cause, failure.step)
    story.then(cause if made else (), "this keeps it together with its graph").then(
        failure.stack, raising, failure.step
    )
    if ErrorKind.NON_LEAF_OPTIMIZED in failure.kinds or ErrorKind.NON_LEAF_GRAD_READ in failure.kinds:
        return story.help(f"make {name} a leaf, with `.detach().requires_grad_()` after its last operation").finding
    return story.help(f"replace {name} by its `.detach()` first").finding


def _words(value: Value, failure: Failure, context: Context) -> str:
    name, read = value_name(value, context), innermost(failure.stack).node
    if name is None and isinstance(read, ast.Attribute):
        name = short_text(read.value)
    return quoted(name, "this tensor")


def _suggest_cutting(story: Story, value: Value, wants_leaf: bool, site: Syntax | None) -> None:
    """`site` gives this tensor alone, so that other callers of a helper keep their graphs."""
    if wants_leaf and any(each.leaf and each.leaf.optimizers for each in ancestors(value.inputs, across_cuts=False)):
        story.help("a new leaf here would cut off the parameters behind it; if that is meant, `.detach()` a copy")
    elif site is None:
        story.help("call `.detach().requires_grad_()` on it" if wants_leaf else "call `.detach()` on it first")
    elif wants_leaf:
        story.help("make the leaf last", "make-leaf", site)
    else:
        story.help("drop its graph", "detach", site)


RULE = Rule(
    NAME,
    "the result of an operation is used where a leaf is needed",
    why="""
        Any operation on a tensor that requires grad gives a non-leaf, even `.to(device)`, `.double()` or `* 0.01`.
        A non-leaf cannot be optimized or deep-copied, its `requires_grad` cannot be changed, and its `.grad` stays
        None.

        Make the leaf last, after casts and scaling. Store activations detached.
    """,
    example="""
      - weight = torch.randn(3, requires_grad=True) * 0.01
      + weight = (torch.randn(3) * 0.01).requires_grad_()
        optimizer = torch.optim.SGD([weight], lr=0.1)
    """,
    leaves_alone="Reading the None `.grad` of a non-leaf, unless the program then fails on it.",
    cannot_see="Where a tensor was made, if that was before watching began.",
    errors=tuple(_REFUSALS),
    explain=explain,
)
