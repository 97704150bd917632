import ast
import math

from gradsan.common.units import counted
from gradsan.findings.model import Finding
from gradsan.history.failures import Failure, Shapes
from gradsan.history.tracing import ancestors
from gradsan.history.values import Value
from gradsan.rules.base import Context, Rule
from gradsan.rules.raised.non_scalar_loss_terms import Terms, is_layer_output, unreducing_option
from gradsan.rules.shared.callers import other_callers, sites_of
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import quoted, value_words
from gradsan.source.callees import calls_named, calls_torch
from gradsan.source.flow import latest_assignment
from gradsan.source.syntax import Syntax, called_name, frames_of, innermost, short_text
from gradsan.torchfacts.errors import ErrorKind
from gradsan.torchfacts.operators import UNSEEN

NAME = "non-scalar-loss"
_REDUCE = "with `.mean()`, or with `.sum()`, whose gradient grows with the number of values"


def explain(failure: Failure, context: Context) -> list[Finding]:
    shapes = next((each.known for each in failure.all(Shapes)), {})
    root = next((each.value for each in failure.operands if math.prod(shapes.get(each.value, ())) != 1), None)
    call = innermost(failure.stack)
    written = _differentiated(call)
    name = quoted(short_text(written)) if isinstance(written, ast.Name | ast.Attribute) else "the loss"
    size = f"{counted(math.prod(shapes[root]), 'value')}, of shape {list(shapes[root])}" if root else "several values"
    story = Story(NAME, f"{name} holds {size}, and backward needs a single one", call, failure.step)
    if root is not None and 0 in shapes[root]:
        story.help("skip the step when the batch is empty, or take the `.sum()`, which is 0 then")
    elif root is None or root.op is UNSEEN:
        _tell_from_source(story, call, written)
    else:
        _tell_term(story, failure, root, Terms(shapes, frames_of(failure.stack)), context)
    return [story.then(call, "this is given no gradient to start from, and raises", failure.step).finding]


def _differentiated(call: Syntax) -> ast.expr | None:
    """`loss` in `loss.backward()`, `torch.autograd.grad(loss, x)` and `accelerator.backward(loss)`."""
    node = call.node
    if not isinstance(node, ast.Call) or called_name(node) not in {"backward", "manual_backward", "grad"}:
        return None
    if node.args:
        return node.args[0]
    return call.keyword("outputs") or call.keyword("tensors") or getattr(node.func, "value", None)


def _tell_from_source(story: Story, call: Syntax, written: ast.expr | None) -> None:
    """The step was watched lightly."""
    assigned = latest_assignment(call, short_text(written))
    if assigned is not None:
        story.finding.cause = assigned.inferred().place
        story.then(assigned.inferred(), "this leaves it unreduced")
    story.help(f"reduce it {_REDUCE}")


def _tell_term(story: Story, failure: Failure, root: Value, terms: Terms, context: Context) -> None:
    term, call = terms.unreduced(root), innermost(failure.stack)
    option = unreducing_option(term, terms.near)
    is_by_parameters = any(each.value.leaf is not None and each.value.leaf.is_parameter for each in failure.operands)
    if calls_torch(call, "grad") and option is None and not is_by_parameters:
        _tell_derivative(story, root, call)
        return
    site = innermost(term.stack)
    others = other_callers(site, term.stack, failure.stack, context.history.calls())
    if others or is_layer_output(term):
        # The function is right to give a value for each sample. Its caller has to reduce them.
        outer = [each for each in frames_of(term.stack) if each.scope in {near.scope for near in terms.near}]
        site = outer[0] if outer else sites_of(term, context.history)[-1]
    is_removable = option is not None and not others and _serves_only(option, term, root, context)
    story.finding.cause = (option if option is not None and is_removable else site).place
    if option is not None and option.place != site.place:
        story.then(option, "this is told not to reduce")
    shape = f", of shape {list(terms.shapes[term])}" if term in terms.shapes else ""
    story.then(site, f"this gives several values{shape}", term.step)
    if (spread := terms.spread) is not None:
        story.then(spread.stack, "this adds the other terms to each of them", spread.step)
    if scalar := terms.reduced_too_early(term):
        what = value_words(scalar, context, "the term")
        story.note(f"{what} is a single value already, so this does not weigh its samples one by one")
    if option is not None and is_removable:
        story.help("let it take the mean", "drop-keyword", option, name="reduction")
        story.rival("or take the `.sum()`, whose gradient grows with the number of values")
    elif not term.tracked:
        story.help("start the sum from a single 0")
    else:
        story.help(f"reduce {'that term' if terms.spread else 'it'} {_REDUCE}")


def _serves_only(option: Syntax, term: Value, root: Value, context: Context) -> bool:
    """Whether nothing else needs the values one by one, such as another use of the same loss module."""
    history, site = context.history, innermost(term.stack)
    if option.keyword("reduction") is None:
        return False
    if option.place != site.place and len(calls_named(called_name(site.node), [site, option])) > 1:
        return False
    in_loss = set(ancestors([root]))
    return all(call in in_loss for call in (*history.calls(), *history.escapes) if term in call.inputs)


def _tell_derivative(story: Story, root: Value, call: Syntax) -> None:
    """A derivative by the inputs is wanted for each sample, so the outputs are right as they are."""
    story.then(root.stack, "this gives a value for each sample", root.step)
    message = "start from a gradient of ones, which gives each sample its own derivative if samples do not mix"
    outputs = _differentiated(call)
    if isinstance(outputs, ast.Name | ast.Attribute) and isinstance(call.node, ast.Call) and len(call.node.args) < 3:
        ones = f"{ast.unparse(outputs)}.new_ones({ast.unparse(outputs)}.shape)"
        story.help(message, "set-keyword", call, name="grad_outputs", value=ones)
    else:
        story.help(f"{message}: differentiate the `.sum()`")


RULE = Rule(
    NAME,
    "backward starts from several values",
    why="""
        `backward()` and `autograd.grad` need a single number, or else a gradient to start from. PyTorch raises "grad
        can be implicitly created only for scalar outputs". Usually a loss was left with one value for each sample, by
        `reduction="none"` or a missing `.mean()`. Added to a reduced loss, such a term makes the whole sum a vector.
        With batches of one, the fault stays hidden.

        Reduce the term itself. A `.sum()` over the total would count the reduced terms once for each sample.
    """,
    example="""
        model = nn.Linear(2, 1)
        error = model(torch.randn(8, 2)) - 1
      - loss = error.square()
      + loss = error.square().mean()
        loss.backward()
    """,
    leaves_alone="A backward that is given its gradient, and a tensor with one element, whatever its shape.",
    cannot_see="""
        The shapes of tensors that no longer exist, which are inferred from their operations. Where several terms may
        be unreduced, the line that adds them is named.
    """,
    errors=(ErrorKind.NON_SCALAR_LOSS,),
    explain=explain,
    sensors=("losses",),
)
