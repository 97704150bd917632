import ast

from gradsan.findings.model import Finding
from gradsan.history.derivatives import Excuse, FunctionChecked, Mistake
from gradsan.rules.base import Context, Detector, Rule, handles
from gradsan.rules.shared.story import Story
from gradsan.source.flow import own_nodes
from gradsan.source.syntax import Syntax, definition_of, innermost, syntax_of

NAME = "wrong-backward"
_EXCUSES: dict[Excuse, str] = {
    "random": "gives another result on each call, so its backward cannot be checked",
    "identity": "passes values through or clamps them, and its backward is not the derivative of that",
    "steps": "is flat or has steps in forward, so its backward is taken for a surrogate gradient",
    "straight-through": "lets the gradient through where that is not the derivative of its forward",
    "reshapes-gradient": "has a backward that is not linear in the incoming gradient, as when it clips",
    "kink-or-noise": "is at a kink, or too coarse numerically, so its backward could not be confirmed",
}
_OVERWRITES = "overwrites its incoming gradient, which other nodes may share"


class WrongBackward(Detector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # The severity at which each Function was reported.
        self._told: dict[object, str] = {}

    @handles(FunctionChecked)
    def checked(self, event: FunctionChecked) -> None:
        comparison, key = event.comparison, event.function.backward
        if comparison.mistakes and self._told.get(key) != "warning":
            finding = _tell_mistakes(event)
        elif key not in self._told and (comparison.excuse or comparison.overwrites_incoming):
            message = f"`{event.function.name}` {_EXCUSES[comparison.excuse] if comparison.excuse else _OVERWRITES}"
            finding = Story(NAME, message, _cause(event), event.step, "note").finding
        else:
            return
        self._told[key] = finding.severity
        self.context.report(finding)


def _cause(event: FunctionChecked) -> Syntax:
    if event.function.backward is None:
        return innermost(event.applied_at)
    if event.returned_at is not None:
        ran = syntax_of(event.returned_at)
        if isinstance(ran.statement, ast.Return) or ran.file is None:
            return ran.whole_statement()
    definition = definition_of(event.function.backward)
    returns = [node for node in own_nodes(definition.node) if isinstance(node, ast.Return)] if definition.node else []
    if not returns:
        return definition
    last = definition.at(max(returns, key=lambda node: node.lineno))
    return last if len(returns) == 1 else last.inferred()


def describe(mistake: Mistake, names: tuple[str, ...]) -> tuple[str, str]:
    """What backward does, and what to do about it."""
    name = names[mistake.input]
    gradient = f"returns a gradient for {name} that"
    match mistake.kind:
        case "sign":
            return f"{gradient} has the wrong sign", f"negate the gradient for {name}"
        case "factor":
            factor = f"{mistake.factor:.{6 if abs(mistake.factor - 1) < 0.01 else 3}g}"
            return f"{gradient} is {factor} times the true one", f"look for a constant: divide it by {factor}"
        case "swapped":
            assert mistake.other is not None
            first, second = (names[index] for index in sorted((mistake.input, mistake.other)))
            advice = "return the gradients in the order of forward's arguments"
            return f"returns the gradients for {first} and {second} in swapped order", advice
        case "ignores-incoming":
            advice = "multiply by the incoming gradient, or weights and loss scaling after this Function have no effect"
            return f"{gradient} ignores the incoming gradient", advice
        case "missing-sum":
            return f"{gradient} is not summed over a broadcast", f"sum over each dimension that {name} is broadcast to"
        case "none" | "zeros":
            value = "None" if mistake.kind == "none" else "zeros"
            advice = f"return the gradient for {name}; if it is meant to get none, pass it detached"
            return f"returns {value} for {name}, which requires grad and affects the output", advice
        case "differs":
            advice = "derive it again from forward, and confirm it with `gradsan.check`"
            error = f"{mistake.error:.0%}" if mistake.error >= 0.01 else f"{100 * mistake.error:.1g}%"
            return f"{gradient} is off by about {error}", advice
        case "straight-through":
            advice = "a surrogate gradient cannot pass this check; if none is meant, derive it again from forward"
            return f"lets the gradient through to {name} where that is not the derivative of forward", advice
        case "nonfinite":
            advice = "look for a division by zero, a root or a logarithm at zero, or one in a branch of `torch.where`"
            return f"{gradient} holds NaN or infinity", advice
        case "unconfirmed":
            advice = "forward is too coarse or too rough here: let it run in float64, or try other inputs"
            return f"{gradient} finite differences can neither confirm nor refute", advice


def _tell_mistakes(event: FunctionChecked) -> Finding:
    comparison, cause = event.comparison, _cause(event)
    (what, advice), *others = dict.fromkeys(describe(each, event.input_names) for each in comparison.mistakes)
    story = Story(NAME, f"the backward of `{event.function.name}` {what}", cause, event.step, "warning")
    story.then(event.applied_at, "it is applied here")
    if comparison.mistakes[0].kind == "ignores-incoming":
        story.then(cause, "this stays the same when the incoming gradient changes")
    else:
        story.then(cause, f"this disagrees with finite differences of forward, taken in {comparison.precision}")
    for also, _ in others:
        story.note(f"it also {also}")
    if comparison.overwrites_incoming:
        story.note(f"it also {_OVERWRITES}")
    if comparison.mistakes[0].kind == "ignores-incoming":
        return story.help(advice, "times-incoming", cause).finding
    return story.help(advice).finding


RULE = Rule(
    NAME,
    "a custom Function's backward is not the derivative of its forward",
    why="""
        PyTorch takes whatever a `backward` returns, as long as the shapes fit. With `--check-functions`, gradsan
        copies the arguments and incoming gradients of the first three applications of each of your Functions at each
        call site. After the backward pass it calls the Function again on those copies, and compares its gradients
        with finite differences along random directions, in float64 where the Function accepts that.

        A difference above 5% (10% without float64) is a warning, which names the input and the mistake: a sign, a
        constant factor, swapped order, an ignored incoming gradient, a missing sum over a broadcast, or None or
        zeros for an input that matters. Random state, `.grad` and output stay as they were.
    """,
    example="""
        class Cube(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x**3

            @staticmethod
            def backward(ctx, grad):
                (x,) = ctx.saved_tensors
      -         return grad * x**2
      +         return grad * 3 * x**2

        Cube.apply(torch.randn(8, requires_grad=True)).mean().backward()
    """,
    leaves_alone="""
        These get at most one note for each Function: a forward that is an identity or a clamp (gradient reversal,
        scaling, clipping), has steps (quantisers, spikes) or is random; a straight-through backward, or one that is
        not linear in the incoming gradient; inputs at a kink; arithmetic too coarse to test; and a backward that
        overwrites its incoming gradient. Symmetric matrices, rotations, probabilities and unit vectors are only
        moved in ways that keep them so.
    """,
    cannot_see="""
        Anything without `--check-functions`. Functions of installed packages, unless you `--include` them, and those
        under `torch.compile` or `torch.func`. Second derivatives, errors below the tolerance, errors that only later
        inputs bring out, and the gradients of single elements that are exactly zero.

        A Function is not called again, and the summary says so, if its code communicates or may change state outside
        itself, or if it takes arguments other than dense tensors, plain values and containers of them. State that a
        compiled extension keeps is not noticed.
    """,
    detector=WrongBackward,
    sensors=("function_checks",),
    opt_in="check_functions",
    recipe="`gradsan.recipes.hawkes_log_likelihood` has an analytic backward that passes `gradcheck`.",
)
