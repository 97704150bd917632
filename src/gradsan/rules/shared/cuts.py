"""What the rules about missing gradients share: finding a cut, and saying how to undo it."""

import ast
from collections.abc import Iterable, Sequence
from itertools import takewhile

from gradsan.history.log import History
from gradsan.history.tracing import ancestors, nearest_cuts
from gradsan.history.values import COMPILED_REGION, Value
from gradsan.rules.shared.callers import function_name, other_callers
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import line_words, op_words
from gradsan.source.callees import calls_torch
from gradsan.source.flow import flows, grad_switch_around, switch_around
from gradsan.source.syntax import Syntax, called_name, innermost
from gradsan.torchfacts.nodes import CHECKPOINT
from gradsan.torchfacts.operators import COMPARISONS, DETACHING, UNSEEN, Role, name_set

GRAD_SWITCHES = frozenset({"no_grad", "inference_mode", "set_grad_enabled"})
REENTRANT = f"{CHECKPOINT}.apply"
COPYING = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "Parameter", "Variable"})
_MOST_SINKS = 400
_CONSTRUCTORS = name_set("tensor Tensor as_tensor FloatTensor DoubleTensor")
# What a cut is called in the user's source. Under any other name, a library makes it.
_WRITTEN_CUTS = COPYING | DETACHING | _CONSTRUCTORS | name_set("item tolist float int")
_CHOOSING = name_set("argmax argmin argsort max min topk sort mode median kthvalue")
_DRAWING = name_set("multinomial bernoulli poisson binomial geometric_")
_CASTS = name_set("long int short byte char bool to type type_as")
_DISCRETE = "a discrete sample has no derivative: use `F.gumbel_softmax`, or weigh its `log_prob` by the loss"
_ANY_COLLECTIVE = "use the collectives of `torch.distributed.nn.functional`, which pass gradients between ranks"
_GATHERING = "gather with `torch.distributed.nn.functional.all_gather`, which sends gradients back to each rank"
_COLLECTIVE_ADVICE = {
    "all_gather": f"{_GATHERING}; or put this rank's own tensor back into its slot of the list",
    "all_gather_into_tensor": _GATHERING,
}


def escapes_into(values: Sequence[Value], history: History, *, anywhere: bool = False) -> list[Value]:
    """The values handed to Python or NumPy that, going by the source, come back in one of `values`.

    They come back as new tensors, or with `anywhere` also as arguments and indices.
    """
    sinks = {value.stack: value for value in values if value.leaf is None and (anywhere or not value.inputs)}
    sinks |= {value.stack: value for value in values if value.op.name in COPYING}
    found: dict[object, list[Value]] = {}
    for escape in history.escapes:
        if escape.step >= history.step - 1 and escape.inputs:
            found.setdefault(escape.stack, []).append(escape)
    nearest = list(sinks.values())[:_MOST_SINKS]
    reaching = (escapes for escapes in found.values() if any(_may_reach(escapes[0], sink) for sink in nearest))
    return [escape for escapes in reaching for escape in escapes]


def _may_reach(escape: Value, sink: Value) -> bool:
    # Where both lie inside one call into a library, the user's source says nothing about them.
    is_in_same_call = sink.stack[-len(escape.stack) :] == escape.stack
    return sink.clock > escape.clock and not is_in_same_call and flows(escape.stack, sink.stack)


def cuts_before(roots: Iterable[Value], history: History, *, anywhere: bool = False) -> list[Value]:
    """The cuts between the roots and what they were computed from, those on first arguments first."""
    roots = list(roots)
    return nearest_cuts([*roots, *escapes_into(list(ancestors(roots)), history, anywhere=anywhere)])


def switch_of(cut: Value) -> tuple[Syntax, Syntax] | None:
    """If grad was off: the block, decorator or call that switched it off, and the line that it covers."""
    if cut.grad_off is None or cut.op.name in DETACHING:
        return None
    around = grad_switch_around(cut.stack, GRAD_SWITCHES)
    if around is None and cut.grad_off and _is_bare_switch(innermost(cut.grad_off)):
        return innermost(cut.grad_off), innermost(cut.stack)
    return around


def _is_bare_switch(syntax: Syntax) -> bool:
    return syntax.node is None or not hasattr(syntax.statement, "body")


def _is_deep_copy(cut: Value) -> bool:
    return called_name(innermost(cut.stack).node) == "deepcopy"


def is_sample(cut: Value) -> bool:
    return cut.grad_off is not None and called_name(innermost(cut.stack).node) == "sample"


def _goes_through_numpy(cut: Value) -> bool:
    """Whether the expression that cuts takes its numbers from NumPy, or hands them to it."""
    syntax = innermost(cut.stack)
    around = takewhile(lambda node: isinstance(node, ast.expr | ast.keyword), syntax.outwards())
    calls = (node for node in (*around, *ast.walk(syntax.node or ast.Pass())) if isinstance(node, ast.Call))
    return any(called_name(call) in {"numpy", "from_numpy"} or syntax.package_of(call) == "numpy" for call in calls)


def cut_words(cut: Value) -> str:
    name = cut.op.name
    if name == REENTRANT:
        return "a reentrant checkpoint builds no graph when none of its inputs requires grad"
    if cut.op is COMPILED_REGION:
        return "the compiler has built no backward for this region"
    if name == "autograd.grad":
        return "without `create_graph=True` these gradients are constants"
    if name.startswith("dist."):
        return f"{op_words(name)} passes values without their graph"
    if _is_deep_copy(cut):
        return "a deep copy has no graph to its original"
    if name in DETACHING:
        return f"{op_words(name)} drops the graph"
    if is_sample(cut):
        return "a sample has no graph"
    if cut.grad_off is not None:
        return "this runs with grad switched off"
    if name in COPYING:
        return f"{op_words(name)} takes the numbers and drops the graph"
    if cut.op.role is Role.ESCAPE:
        return f"{op_words(name)} gives plain numbers, without a graph"
    if name in COMPARISONS:
        return "a comparison has no derivative"
    if cut.op.flat:
        return f"the derivative of {op_words(name)} is zero everywhere"
    return f"{op_words(name)} has no derivative" if cut.op is not UNSEEN else "this has no graph"


def tell_cut(story: Story, cut: Value) -> None:
    switch = switch_of(cut)
    if switch is not None:
        story.then(switch[0], "grad is switched off here").then(switch[1], "so this builds no graph", cut.step)
    else:
        story.then(cut.stack, cut_words(cut), cut.step)


def suggest_joining(story: Story, cut: Value, history: History | None = None) -> None:
    """Say how to undo a cut. Without the `history`, only the source shows who else relies on it."""
    name, switch, syntax = cut.op.name, switch_of(cut), innermost(cut.stack)
    if name == REENTRANT:
        _suggest_non_reentrant(story, syntax)
    elif name == "autograd.grad":
        if calls_torch(syntax, "grad", "jacobian", "hessian", "vjp", "jvp", "vhp", "hvp"):
            story.help("differentiate through the gradients", "set-keyword", syntax, name="create_graph", value="True")
        else:
            story.help("this call takes gradients inside; they need `create_graph=True` in `torch.autograd.grad`")
    elif name.startswith("dist."):
        story.help(_COLLECTIVE_ADVICE.get(name.removeprefix("dist."), _ANY_COLLECTIVE))
    elif switch is not None:
        is_bare = _is_bare_switch(switch[0])
        if is_bare and isinstance(switch[0].scope, ast.FunctionDef) and switch[0].scope is not switch[1].scope:
            story.help("this call lasts beyond its function: switch grad off for a block, with `with torch.no_grad():`")
        if is_bare or not _is_relied_on(story, cut, switch[1], history):
            story.help("leave grad on for what the loss is computed from", "remove-statement", switch[0])
    elif _is_deep_copy(cut):
        story.help("to differentiate through a copy of a model, use `torch.func.functional_call` with cloned weights")
    elif is_sample(cut):
        if history is not None and any(c.op.name in _DRAWING and c.stack == cut.stack for c in history.calls()):
            story.help(_DISCRETE)
        elif not _is_relied_on(story, cut, syntax, history):
            story.help("draw a differentiable sample", "replace-name", cut.stack, old="sample", new="rsample")
    elif name in COPYING or name in DETACHING or cut.op.role is Role.ESCAPE:
        _suggest_keeping_graph(story, cut, syntax, history)
    elif cut.grad_off is not None:
        story.help("this call switches grad off inside: compute the loss from one that leaves it on")
    else:
        story.help(_stand_in_advice(cut))


def _suggest_non_reentrant(story: Story, syntax: Syntax) -> None:
    if calls_torch(syntax, "checkpoint", "checkpoint_sequential"):
        story.help("use the non-reentrant form", "set-keyword", syntax, name="use_reentrant", value="False")
    else:
        story.help("the checkpoint is made inside this call: ask for the non-reentrant form where it is switched on")


def _suggest_keeping_graph(story: Story, cut: Value, syntax: Syntax, history: History | None) -> None:
    if _goes_through_numpy(cut):
        story.help("compute this with PyTorch's operations, or wrap it in a `torch.autograd.Function` with a backward")
    elif isinstance(syntax.node, ast.Call) and called_name(syntax.node) not in _WRITTEN_CUTS | {cut.op.name}:
        story.help("the graph is dropped inside this call: compute the loss from one that keeps it")
    elif not _is_relied_on(story, cut, syntax, history):
        if called_name(syntax.node) in _CONSTRUCTORS and not _copies_one_tensor(cut, syntax):
            story.help("join the tensors with `torch.stack`, which keeps their graphs", "stack", cut.stack)
        story.help("keep the graph: pass on the tensor itself", "remove-cut", cut.stack)


def _copies_one_tensor(cut: Value, syntax: Syntax) -> bool:
    given = syntax.node.args[:1] if isinstance(syntax.node, ast.Call) else []
    is_listed = any(isinstance(each, ast.List | ast.Tuple | ast.ListComp) for each in given)
    return cut.op.role is not Role.ESCAPE and len(cut.inputs) < 2 and not is_listed


def _is_relied_on(story: Story, cut: Value, inside: Syntax, history: History | None) -> bool:
    """Whether the function that cuts has another caller that may need the cut. If so, advise in words."""
    backward = history.backwards[-1].stack if history is not None and history.backwards else ()
    callers = other_callers(inside, cut.stack, backward, history.calls() if history is not None else ())
    for caller, recorded in callers.items():
        outer = [entry for call in recorded[:1] for entry in call.stack if entry not in cut.stack]
        is_off_anyway = switch_around(caller, GRAD_SWITCHES) or grad_switch_around(tuple(outer), GRAD_SWITCHES)
        if not is_off_anyway and (not recorded or any(call.is_cut for call in recorded)):
            also = f"`{function_name(inside)}` is also reached from {line_words(caller, inside)}"
            story.help(f"keep the graph for the loss's call alone: {also}, which may need the cut")
            return True
    return False


def _stand_in_advice(cut: Value) -> str:
    name = cut.op.name
    if cut.op is COMPILED_REGION:
        return (
            "detach what the region writes to buffers; `gradsan run --eager` shows whether eager code has a fault too"
        )
    if name in _CHOOSING:
        return "use a smooth stand-in, such as a softmax over the choices, or a straight-through estimator"
    if name in COMPARISONS:
        return "use a smooth stand-in, such as a sigmoid for a threshold, or a straight-through estimator"
    if name in _DRAWING:
        return _DISCRETE
    if cut.op.flat:
        return "use a smooth stand-in, or a straight-through estimator: `x + (y - x).detach()`"
    if name in _CASTS:
        return "only floating-point tensors carry a gradient: keep this one so, up to the loss"
    return "compute the loss without this operation, or wrap it in a `torch.autograd.Function` with a backward"
