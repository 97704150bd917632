"""Reading and rewriting expressions: method chains, operands and arguments."""

import libcst as cst

from gradsan.repair.edits import breaks
from gradsan.repair.edits.names import qualified
from gradsan.repair.edits.request import Request
from gradsan.repair.tree import Span, Splice, Tree, expect, require
from gradsan.torchfacts.operators import name_set

REFERENCES = (cst.Name, cst.Attribute, cst.Subscript)
_PRIMARIES = (*REFERENCES, cst.Call)
# Methods and attributes whose result may share the receiver's memory.
_ALIASING = name_set(
    "detach data cpu cuda to float double half bfloat16 type type_as contiguous numpy view view_as reshape reshape_as "
    "flatten unflatten ravel squeeze unsqueeze transpose permute movedim swapaxes t T mT expand expand_as narrow "
    "select diagonal real"
)


def called(node: cst.CSTNode) -> str:
    """The last part of the name that a call calls, or nothing."""
    function = node.func if isinstance(node, cst.Call) else None
    if isinstance(function, cst.Attribute):
        return function.attr.value
    return function.value if isinstance(function, cst.Name) else ""


def receiver(tree: Tree, node: cst.CSTNode) -> cst.BaseExpression | None:
    """`x` in `x.f()`, unless it is a module."""
    if isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute) and not qualified(tree, node.func):
        return node.func.value
    return None


def next_in_chain(tree: Tree, node: cst.CSTNode) -> cst.BaseExpression | None:
    """`x.f()`, `x.a` or `x[i]`, given its `x`."""
    parent = tree.parent(node)
    if not isinstance(parent, cst.Attribute | cst.Subscript) or parent.value is not node:
        return None
    call = tree.parent(parent)
    return call if isinstance(parent, cst.Attribute) and isinstance(call, cst.Call) else parent


def aliased(tree: Tree, node: cst.CSTNode) -> cst.BaseExpression | None:
    """The expression of which this one is a view or an item."""
    if isinstance(node, cst.Subscript):
        return node.value
    if isinstance(node, cst.Attribute):
        base = node.value if node.attr.value in _ALIASING else None
    else:
        base = receiver(tree, node) if called(node) in _ALIASING else None
    # `self.data` and `self.flatten(x)` are the object's own.
    return None if is_name(base, "self", "ctx") else base


def is_in_place(node: cst.CSTNode | None) -> bool:
    return node is not None and called(node).endswith("_") and not called(node).endswith("__")


def in_place_chain(tree: Tree, call: cst.Call) -> list[cst.Call]:
    """The unbroken run of in-place methods that the call is part of, first to last."""
    while is_in_place(following := next_in_chain(tree, call)):
        call = expect(following, cst.Call)
    chain = [call]
    while is_in_place(previous := receiver(tree, chain[0])):
        chain.insert(0, expect(previous, cst.Call))
    return chain


def is_constant(node: cst.CSTNode) -> bool:
    if isinstance(node, cst.UnaryOperation):
        return is_constant(node.expression)
    return isinstance(node, cst.BaseNumber | cst.BaseString) or is_name(node, "None", "True", "False")


def is_name(node: cst.CSTNode | None, *names: str) -> bool:
    return isinstance(node, cst.Name) and node.value in names


def is_data(node: cst.CSTNode) -> bool:
    """Whether it is a tensor's `.data`. But `self.data` is the tensor itself."""
    return isinstance(node, cst.Attribute) and node.attr.value == "data" and not is_name(node.value, "self")


def is_atom(node: cst.BaseExpression) -> bool:
    """Whether the expression binds tighter than any operator."""
    return bool(node.lpar) or isinstance(node, (*_PRIMARIES, cst.BaseNumber, cst.BaseList))


def append(tree: Tree, node: cst.BaseExpression, suffix: str) -> list[Splice]:
    """Call a method on the expression."""
    require(not is_constant(node), "a constant is not a tensor")
    return [tree.after(node, suffix)] if is_atom(node) else [tree.before(node, "("), tree.after(node, ")" + suffix)]


def fitted(tree: Tree, code: str, value: cst.BaseExpression, place: cst.BaseExpression) -> str:
    """`code`, the text of `value`, in parentheses if it needs them to stand where `place` does."""
    loose = (cst.Expr, cst.Assign, cst.AnnAssign, cst.AugAssign, cst.Return, cst.Arg, cst.Element, cst.ListComp)
    stands_alone = isinstance(tree.parent(place), loose) and "\n" not in code
    return code if value.lpar or stands_alone or (is_atom(value) and "\n" not in code) else f"({code})"


def positional(call: cst.Call) -> list[cst.BaseExpression]:
    require(not any(argument.star == "*" for argument in call.args), "the arguments cannot be counted")
    return [argument.value for argument in call.args if not argument.keyword and not argument.star]


def keyword(call: cst.Call, name: str) -> cst.Arg | None:
    return next((argument for argument in call.args if is_name(argument.keyword, name)), None)


def add_argument(tree: Tree, call: cst.Call, text: str) -> list[Splice]:
    if not call.args:
        return [Splice(tree.end(call.whitespace_before_args), tree.end(call.whitespace_before_args), text)]
    last = call.args[-1]
    if isinstance(last.value, cst.GeneratorExp) and not last.value.lpar:
        return [tree.before(last.value, "("), tree.after(last.value, f"), {text}")]
    margin = tree.text[tree.line_start(tree.start(last)) : tree.start(last)]
    line_end = tree.line_end(tree.end(last.value))
    if margin.isspace() and isinstance(last.comma, cst.Comma) and tree.end(call) > line_end:
        return [Splice(line_end, line_end, f"{margin}{text},\n")]
    return [tree.after(last.value, f", {text}")]


def drop_arguments(tree: Tree, call: cst.Call, dropped: list[cst.Arg]) -> list[Splice]:
    """Remove arguments that follow each other."""
    spans = [Span(tree.start(argument), tree.end(argument.value)) for argument in call.args]
    indices = [index for index, argument in enumerate(call.args) if argument in dropped]
    return [breaks.drop_entries(tree, call, spans, indices[0], indices[-1])] if indices else []


def drop_tail(tree: Tree, owner: cst.BaseExpression, node: cst.BaseExpression) -> Splice:
    """Leave only `owner` of an attribute or method call on it."""
    return breaks.erase(tree, node, tree.end(owner), tree.bare(node).end)


def append_to_operand(request: Request, method: str) -> list[Splice]:
    """Call a method on the operand that the option `text`, or else `index`, picks."""
    tree = request.tree
    operands = _operands(tree, request.node if isinstance(request.node, cst.AugAssign) else request.expression)
    text = request.options.get("text", "")
    chosen = [item for operand in operands for item in items(operand) if _is_view_of(tree, item, text)]
    if not chosen:
        chosen = operands[request.number("index") :][:1]
    require(chosen, "no such operand")
    for operand in chosen:
        written = operand is getattr(tree.parent(operand), "target", None) or is_in_place(next_in_chain(tree, operand))
        require(not written, "the write would go to the copy")
        require(called(operand) != method, "done already")
    return [splice for operand in chosen for splice in append(tree, operand, f".{method}()")]


def items(node: cst.BaseExpression) -> list[cst.BaseExpression]:
    """The values in a literal tuple, list or dict; for anything else, itself."""
    if not isinstance(node, cst.Tuple | cst.List | cst.Dict):
        return [node]
    plain = [element for element in node.elements if isinstance(element, cst.Element | cst.DictElement)]
    return [item for element in plain for item in items(element.value)]


def _operands(tree: Tree, node: cst.CSTNode) -> list[cst.BaseExpression]:
    if isinstance(node, cst.BinaryOperation):
        return [node.left, node.right]
    if isinstance(node, cst.AugAssign):
        return [node.target, node.value]
    if isinstance(node, cst.Subscript):
        indices = [element.slice.value for element in node.slice if isinstance(element.slice, cst.Index)]
        return [node.value, *(index for index in indices if isinstance(index, _PRIMARIES) and not is_constant(index))]
    call = expect(node, cst.Call)
    owner = receiver(tree, call)
    # `self.layer(x)` and `Function.apply(x)` look like methods of a tensor, and are not.
    first = [] if owner is None or is_name(owner, "self", "cls", "ctx") or called(call) == "apply" else [owner]
    values = [argument.value for argument in call.args if not argument.star]
    return first + [value for value in values if isinstance(value, _PRIMARIES) and not is_constant(value)]


def _is_view_of(tree: Tree, node: cst.BaseExpression | None, text: str) -> bool:
    while node is not None and tree.code(node) != text:
        node = aliased(tree, node)
    return node is not None
