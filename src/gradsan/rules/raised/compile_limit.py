from gradsan.findings.model import Finding
from gradsan.history.failures import Failure
from gradsan.rules.base import Context, Rule
from gradsan.rules.shared.story import Story
from gradsan.source.syntax import innermost
from gradsan.torchfacts.errors import ErrorKind

NAME = "compile-limit"


def explain(failure: Failure, context: Context) -> list[Finding]:
    if ErrorKind.DONATED_BUFFERS in failure.kinds:
        story = Story(
            NAME, "a compiled backward reuses its buffers, so its graph cannot be kept", failure.stack, failure.step
        )
        story.then(innermost(failure.stack), "this asks to keep the graph, and raises", failure.step)
        return [story.help("set `torch._functorch.config.donated_buffer = False` before compiling").finding]
    story = Story(NAME, "compiled code cannot be differentiated twice", failure.stack, failure.step)
    story.then(failure.stack, "this differentiates it again, and raises", failure.step)
    return [story.help("call the model that is not compiled for this term").finding]


RULE = Rule(
    NAME,
    "a compiled graph refuses what eager code allows",
    why="""
        `torch.compile` builds a backward once, and it has no backward of its own.
    """,
    example="""
        model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
        fast = torch.compile(model, backend="aot_eager")
        x = torch.randn(8, 2, requires_grad=True)
      - (slope,) = torch.autograd.grad(fast(x).sum(), x, create_graph=True)
      + (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
    """,
    leaves_alone="A second backward that PyTorch accepts.",
    cannot_see="Errors of the compiler itself, which have nothing to do with gradients.",
    errors=(ErrorKind.DONATED_BUFFERS, ErrorKind.COMPILED_TWICE),
    explain=explain,
)
