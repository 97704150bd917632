from gradsan.findings.model import Finding
from gradsan.history.failures import Failure
from gradsan.history.tracing import ancestors
from gradsan.history.values import COMPILED_IN, Backward, Value
from gradsan.rules.base import Context, Rule
from gradsan.rules.shared.story import Story
from gradsan.torchfacts.errors import ErrorKind

NAME = "compile-limit"


def explain(failure: Failure, context: Context) -> list[Finding]:
    if failure.backward is None:
        return []
    earlier = [each for each in context.history.backwards if each.clock < failure.backward.clock]
    if ErrorKind.DONATED_BUFFERS in failure.kinds:
        return [_tell_kept(failure, failure.backward, earlier)]
    return [_tell_twice(failure, earlier)]


def _region_behind(backward: Backward) -> Value | None:
    return next(filter(None, map(COMPILED_IN.on, ancestors(backward.roots, across_cuts=False))), None)


def _tell_kept(failure: Failure, backward: Backward, earlier: list[Backward]) -> Finding:
    message = "this keeps the graph of a compiled region, whose backward was built to overwrite what it saved"
    story = Story(NAME, message, failure.stack, failure.step)
    if first := next((each for each in earlier if not each.retains and _region_behind(each)), None):
        story.then(first.stack, "this keeps no graph, so the region's backward is built to reuse memory", first.step)
    if region := _region_behind(backward):
        story.then(region.stack, "this runs the compiled region", region.step)
    story.then(failure.stack, "this asks to keep the graph, and raises", failure.step)
    story.help("set `torch._functorch.config.donated_buffer = False` before compiling, which takes more memory")
    return story.help("or call the model that is not compiled, in the steps that keep the graph").finding


def _tell_twice(failure: Failure, earlier: list[Backward]) -> Finding:
    kept = [each for each in reversed(earlier) if each.retains]
    first = next((each for each in kept if _region_behind(each)), kept[0] if kept else None)
    message = "this asks for a graph of a compiled region's gradient, and compiled code has no second derivative"
    story = Story(NAME, message, first.stack if first else failure.stack, failure.step)
    if first is not None:
        if region := _region_behind(first):
            story.then(region.stack, "this runs the compiled region", region.step)
        story.then(first.stack, "this takes its gradient, with `create_graph=True`", first.step)
    story.then(failure.stack, "this differentiates that gradient, and raises", failure.step)
    story.help("for this term, call the model that is not compiled: it shares its parameters with the compiled one")
    return story.help("or take the inner gradient with `torch.func.grad`, inside the compiled function").finding


RULE = Rule(
    NAME,
    "a compiled region refuses what eager code allows",
    why="""
        `torch.compile` builds a region's backward once, as one operation with no derivative of its own. So a gradient
        penalty, or any other second derivative, raises. And if the first backward keeps no graph, it is built to
        overwrite the tensors that forward saved ("donated buffers"), so a later `retain_graph=True` raises.

        Call the model that is not compiled for such terms, or set `torch._functorch.config.donated_buffer = False`.
    """,
    example="""
        model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
        fast = torch.compile(model, backend="aot_eager")
        x = torch.randn(8, 2, requires_grad=True)
      - (slope,) = torch.autograd.grad(fast(x).sum(), x, create_graph=True)
      + (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
    """,
    leaves_alone="`retain_graph=True` from the first backward on, and second derivatives of eager code.",
    cannot_see="Failures of the compiler that have nothing to do with gradients. `--eager` hides this fault.",
    errors=(ErrorKind.DONATED_BUFFERS, ErrorKind.COMPILED_TWICE),
    explain=explain,
)
