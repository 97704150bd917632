import ast
import math
import re
from collections.abc import Callable
from types import CodeType

from gradsan.findings.model import Finding
from gradsan.history.failures import Failure, Function
from gradsan.rules.base import Context, Rule
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.writing import refused_write
from gradsan.source.flow import own_nodes
from gradsan.source.syntax import Syntax, called_name, definition_of, innermost
from gradsan.torchfacts.errors import ErrorKind

NAME = "function-contract"
_IN_FORWARD = (ErrorKind.FUNCTION_MARKED_DIRTY, ErrorKind.FUNCTION_SAVED_WRONGLY, ErrorKind.FUNCTION_WITHOUT_FORWARD)
_IN_BACKWARD = (ErrorKind.FUNCTION_RETURNED, ErrorKind.DIFFERENTIATED_TWICE, ErrorKind.FUNCTION_WITHOUT_BACKWARD)


def explain(failure: Failure, context: Context) -> list[Finding]:
    if ErrorKind.DIFFERENTIATED_TWICE in failure.kinds:
        return _tell_once(failure)
    if named := failure.kinds.get(ErrorKind.FUNCTION_RETURNED):
        function = next((n.function for n in failure.graph if n.function and n.function.name == named[0]), None)
        return [_tell_returned(failure, function)] if function else []
    if failure.function is None and ErrorKind.FUNCTION_RETURNED_NO_TENSOR in failure.kinds:
        return [_tell_returned(failure, function) for function in failure.all(Function)[:1]]
    function = failure.function
    if function is None:
        return []
    if failure.backward is not None:
        return [_tell_backward(failure, function)]
    is_about_forward = not failure.kinds.keys().isdisjoint((*_IN_FORWARD, ErrorKind.REFUSED_IN_PLACE))
    is_about_leaf = ErrorKind.LEAF_WRITTEN in failure.kinds and refused_write(failure, context)
    return [_tell_forward(failure, function)] if is_about_forward and not is_about_leaf else []


def _find(codes: list[CodeType], wanted: Callable[[ast.AST], bool], failure: Failure) -> Syntax:
    """The last wanted node of these methods, or else their `def`."""
    definitions = [definition_of(code) for code in codes]
    nodes = ((each, node) for each in definitions if each.node for node in own_nodes(each.node))
    found = [each.at(node) for each, node in nodes if isinstance(node, ast.expr | ast.stmt) and wanted(node)]
    return found[-1] if found else definitions[0] if definitions else innermost(failure.stack)


def _call_to(name: str) -> Callable[[ast.AST], bool]:
    return lambda node: isinstance(node, ast.Call) and called_name(node) == name


def _story(failure: Failure, function: Function, message: str, cause: Syntax, label: str) -> Story:
    # The user cannot mend an installed Function, only how it is used.
    where = cause if function.is_user or not failure.stack else innermost(failure.stack)
    story = Story(NAME, f"`{function.name}` {message}", where, failure.step)
    if failure.backward is None:
        return story.then(failure.stack, "it is applied here").then(cause, label)
    return story.then(failure.stack, "this backward runs it").then(cause, label)


def _tell_forward(failure: Failure, function: Function) -> Finding:
    if ErrorKind.FUNCTION_SAVED_WRONGLY in failure.kinds:
        cause = _find(function.forwards, _call_to("save_for_backward"), failure)
        position = failure.kinds.get(ErrorKind.ARGUMENT_POSITION)
        if position is None:
            story = _story(failure, function, "saves a tensor that it may not", cause, _first_line(failure))
            return story.help("save and return a view of it, as in `x.view_as(x)`").finding
        label = f"argument {int(position[0]) + 1} is no tensor"
        story = _story(failure, function, "saves something that is no tensor", cause, label)
        return story.help("keep it as an attribute of `ctx`", "ctx-attribute", cause, index=position[0]).finding
    if ErrorKind.FUNCTION_MARKED_DIRTY in failure.kinds or ErrorKind.REFUSED_IN_PLACE in failure.kinds:
        cause = _find(function.forwards, _call_to("mark_dirty"), failure)
        label = "this declares a write in place; each such input must really be written, and be returned"
        story = _story(failure, function, "marks an input as dirty wrongly", cause, label)
        story.help("if forward leaves its inputs as they were, do not mark them", "remove-statement", cause)
        return story.finding
    cause = _find(function.forwards, lambda _: False, failure)
    story = _story(failure, function, "does not follow the Function protocol", cause, _first_line(failure))
    return story.help("define `forward` and `backward` as static methods, and call `apply` on the class").finding


def _tell_returned(failure: Failure, function: Function) -> Finding:
    cause = _find([function.backward] if function.backward else [], lambda node: isinstance(node, ast.Return), failure)
    if shape := failure.kinds.get(ErrorKind.GRADIENT_SHAPE):
        index, got, wanted = int(shape[0]), shape[1], shape[2]
        name = _parameter(function, index)
        label = f"the gradient for {f'`{name}`' if name else f'input {index + 1}'} has shape {got}, not {wanted}"
        story = _story(failure, function, "returns a gradient of the wrong shape", cause, label)
        if _size(got) == _size(wanted):
            message = "give it the input's shape"
            story.help(message, "reshape-gradient", cause, index=str(index), like=name, how="reshape")
        else:
            message = "sum it over the dimensions that forward broadcast; or check the order of the gradients"
            story.help(message, "reshape-gradient", cause, index=str(index), like=name, how="sum_to_size")
        return story.finding
    if count := failure.kinds.get(ErrorKind.GRADIENT_COUNT):
        label = f"this gives {count[1]}, and forward took {count[0]} arguments"
        story = _story(failure, function, "returns the wrong number of gradients", cause, label)
        story.help("return one for each argument, None where there is none", "return-none", cause, count=count[0])
        return story.finding
    story = _story(failure, function, "returns a gradient that does not fit its input", cause, _first_line(failure))
    story.help("return one tensor for each argument of forward, in order, and None for what is no tensor")
    return story.finding


def _size(shape: str) -> int:
    return math.prod(map(int, re.findall(r"\d+", shape)))


def _parameter(function: Function, index: int) -> str | None:
    code = function.forwards[0]
    # With `setup_context`, forward takes no ctx.
    names = code.co_varnames[len(function.forwards) == 1 : code.co_argcount]
    return names[index] if index < len(names) else None


def _tell_backward(failure: Failure, function: Function) -> Finding:
    if function.backward is None:
        cause = _find(function.forwards, lambda _: False, failure)
        story = _story(failure, function, "has no backward", cause, "this forward has no `backward` beside it")
        return story.help("add a static `backward(ctx, grad)`, or use plain operations instead of a Function").finding
    inside = next((entry for entry in failure.raised_at if entry.code is function.backward), None)
    cause = innermost((inside,)) if inside else definition_of(function.backward)
    story = _story(failure, function, "fails in its backward", cause, f"{failure.type_name}: {_first_line(failure)}")
    story.help("backward takes one gradient for each output of forward, and finds in `ctx` only what forward put there")
    return story.finding


def _tell_once(failure: Failure) -> list[Finding]:
    functions = {node.function.name: node.function for node in failure.graph if node.function}
    for function in [*functions.values(), *failure.all(Function)]:
        definition = definition_of(function.backward) if function.backward else None
        decorators = getattr(definition and definition.node, "decorator_list", ())
        marker = next((node for node in decorators if called_name(node) == "once_differentiable"), None)
        if definition is not None and marker is not None:
            cause, message = definition.at(marker), "is differentiated twice, but allows only once"
            story = _story(failure, function, message, cause, "this forbids a second derivative")
            story.help("if its backward uses only differentiable operations, allow it", "remove-statement", cause)
            return [story.finding]
    return []


def _first_line(failure: Failure) -> str:
    return failure.message.strip().split("\n")[0].split(". ")[0][:160]


RULE = Rule(
    NAME,
    "a custom autograd Function breaks the protocol",
    why="""
        PyTorch checks a `torch.autograd.Function` after its methods have returned, so the traceback shows none of
        its lines. The rules:

        - `backward` takes one gradient for each output. It returns one for each argument of `forward`, in that
          argument's shape, and None for what is no tensor.
        - `save_for_backward` takes tensors only. Other things go on `ctx`.
        - `mark_dirty` is only for inputs that forward really writes, and it must return them.
        - `once_differentiable` forbids second derivatives, such as gradient penalties.
    """,
    example="""
        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, factor):
                ctx.factor = factor
                return x * factor

            @staticmethod
            def backward(ctx, grad):
      -         return grad * ctx.factor
      +         return grad * ctx.factor, None

        Scale.apply(torch.ones(2, requires_grad=True), 3.0).sum().backward()
    """,
    leaves_alone="Functions that follow the protocol, whatever they compute.",
    cannot_see="Functions written in C++. Of several `return` statements, the last is named.",
    errors=(*_IN_FORWARD, *_IN_BACKWARD),
    explain=explain,
    recipe="`gradsan.recipes.hawkes_log_likelihood` is a custom Function with an analytic backward.",
)
