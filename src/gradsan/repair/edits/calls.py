"""Edits of one call: its keywords, its name, or what it wraps."""

import libcst as cst

from gradsan.repair.edits import breaks, names, rebinding
from gradsan.repair.edits import expressions as ex
from gradsan.repair.edits.request import Request
from gradsan.repair.tree import Splice, Tree, expect, require
from gradsan.torchfacts.operators import name_set

_CONSTRUCTORS = name_set("tensor Tensor as_tensor FloatTensor DoubleTensor")
_WRAPPERS = _CONSTRUCTORS | {"Variable", "Parameter", "float"}
_CUTTING_METHODS = ("detach", "item")
# Where a keyword would come if it were passed by position.
_POSITIONS = {
    "backward": {"retain_graph": 1, "create_graph": 2},
    "torch.autograd.backward": {"retain_graph": 2, "create_graph": 3},
    "torch.autograd.grad": {"retain_graph": 3, "create_graph": 4, "allow_unused": 6},
}


def set_keyword(request: Request) -> list[Splice]:
    tree, name, value, call = request.tree, request.option("name"), request.option("value"), _call(request)
    if argument := _argument(tree, call, name):
        return [tree.replace(argument.value, value)]
    require(not any(argument.star == "**" for argument in call.args), "the keyword may be among those unpacked")
    return ex.add_argument(tree, call, f"{name}={value}")


def drop_keyword(request: Request) -> list[Splice]:
    call = _call(request)
    argument = expect(_argument(request.tree, call, request.option("name")), cst.Arg)
    require(argument.keyword or argument is call.args[-1], "later arguments would shift")
    return ex.drop_arguments(request.tree, call, [argument])


def replace_name(request: Request) -> list[Splice]:
    tree, old, new, node = request.tree, request.option("old"), request.option("new"), request.node
    candidates = [item.item for item in node.items] if isinstance(node, cst.With) else [request.expression]
    for candidate in candidates:
        function = candidate.func if isinstance(candidate, cst.Call) else candidate
        name = function.attr if isinstance(function, cst.Attribute) else function
        if not ex.is_name(name, old):
            continue
        splices = []
        if new == "no_grad" and isinstance(candidate, cst.Call):
            require(all(ex.is_name(arg.value, "True") for arg in candidate.args), "no_grad takes no condition")
            splices = ex.drop_arguments(tree, candidate, list(candidate.args))
        if name is not function:
            return [tree.replace(name, new), *splices]
        # The old name was imported by itself, and the new one may not be.
        package = names.qualified(tree, name).rpartition(".")[0]
        require(package.partition(".")[0] == "torch", "unknown where the new name lives")
        torch, needed = names.torch_name(tree)
        return [*needed, tree.replace(name, f"{torch}{package.removeprefix('torch')}.{new}"), *splices]
    return []


def stack(request: Request) -> list[Splice]:
    tree, call = request.tree, request.call
    require(ex.called(call) in _CONSTRUCTORS and len(ex.positional(call)) == 1, "not a tensor made from a sequence")
    require(all(ex.is_name(arg.keyword, "requires_grad", "dtype", "device") for arg in call.args[1:]), "other keywords")
    sequence = call.args[0].value
    elements = [sequence.elt] if isinstance(sequence, cst.ListComp) else []
    if isinstance(sequence, cst.List | cst.Tuple):
        elements = [element.value for element in sequence.elements]
    require(not any(ex.is_constant(each) or isinstance(each, cst.BaseList | cst.Tuple) for each in elements), "mixed")
    torch, splices = names.torch_name(tree)
    splices += [tree.replace(call.func, f"{torch}.stack"), *ex.drop_arguments(tree, call, list(call.args[1:]))]
    for element in elements:
        if ex.called(element) == "item" or (isinstance(element, cst.Call) and ex.is_name(element.func, "float")):
            splices += _uncut(tree, element)
    return splices


def remove_cut(request: Request) -> list[Splice]:
    tree, statement = request.tree, request.tree.statement(request.node)
    if isinstance(statement, cst.Assign | cst.AugAssign):
        target = statement.target if isinstance(statement, cst.AugAssign) else statement.targets[0].target
        is_write = isinstance(target, cst.Subscript) and any(map(ex.is_data, tree.within(target, cst.Attribute)))
        if is_write and (request.node in (statement, target) or ex.is_data(request.node)):
            found = filter(ex.is_data, tree.within(statement, cst.Attribute))
            return [ex.drop_tail(tree, each.value, each) for each in found]
    node = request.expression
    require(not names.is_target(tree, node), "assigning to .data is not a cut")
    following = ex.next_in_chain(tree, node)
    while following is not None:
        require(ex.called(following) not in ("numpy", "requires_grad_"), "what follows needs the cut")
        following = ex.next_in_chain(tree, following)
    # The cuts of `a, b = a.detach(), b.detach()` are one finding.
    cuts = [each for each in tree.within(statement, cst.BaseExpression) if _is_detaching(tree, each)]
    kept = {cut: _cut_off(tree, cut) for cut in (node, *cuts)}
    return rebinding.drop_if_idle(tree, node, kept) or _uncut(tree, node)


def make_leaf(request: Request) -> list[Splice]:
    tree, node = request.tree, request.expression
    require(not isinstance(tree.parent(node), cst.Expr), "the value is not kept")
    while isinstance(following := ex.next_in_chain(tree, node), cst.Call) and ex.aliased(tree, following) is node:
        node = following
    inner: cst.BaseExpression | None = node
    while inner is not None and ex.called(inner) != "Parameter":
        if isinstance(inner, cst.BinaryOperation):
            inner = inner.right if ex.called(inner.right) == "Parameter" else inner.left
        else:
            inner = ex.receiver(tree, inner)
    if inner is None:
        require(ex.called(node) != "requires_grad_", "it asks for a gradient already")
        return ex.append(tree, node, ".detach().requires_grad_()")
    parameter = expect(inner, cst.Call)
    require(parameter is not node and ex.positional(parameter), "nothing to move inside")
    data = parameter.args[0].value
    opening, closing = (
        tree.text[tree.start(parameter) : tree.start(data)],
        tree.text[tree.end(data) : tree.end(parameter)],
    )
    code = ex.fitted(tree, tree.code(data), data, parameter)
    return [tree.before(node, opening), tree.replace(parameter, code), tree.after(node, closing)]


def _call(request: Request) -> cst.Call:
    """The call at the place. Of several `with` items, the one that torch provides."""
    if isinstance(request.node, cst.With) and len(request.node.items) > 1:
        calls = [item.item for item in request.node.items if isinstance(item.item, cst.Call)]
        calls = [call for call in calls if names.qualified(request.tree, call.func).startswith("torch.")]
        require(len(calls) == 1, "unclear which item")
        return calls[0]
    return request.call


def _argument(tree: Tree, call: cst.Call, name: str) -> cst.Arg | None:
    position = _POSITIONS.get(names.qualified(tree, call.func) or ex.called(call), {}).get(name)
    if position is not None and position < len(ex.positional(call)):
        return call.args[position]
    return ex.keyword(call, name)


def _is_detaching(tree: Tree, node: cst.BaseExpression) -> bool:
    is_method = isinstance(node, cst.Call) and ex.called(node) == "detach" and ex.receiver(tree, node) is not None
    return is_method or ex.is_data(node)


def _cut_off(tree: Tree, node: cst.BaseExpression) -> cst.BaseExpression:
    """The tensor that goes into a cut."""
    if isinstance(node, cst.Attribute) and ex.is_data(node):
        return node.value
    call = expect(node, cst.Call)
    if (owner := ex.receiver(tree, call)) is not None:
        require(ex.called(call) in _CUTTING_METHODS, "not a cut")
        return owner
    require(ex.called(call) in _WRAPPERS and ex.positional(call), "not a cut")
    value = call.args[0].value
    require(not ex.is_constant(value) and not isinstance(value, cst.BaseList | cst.Tuple), "not a tensor")
    require(not ex.keyword(call, "dtype") and not ex.keyword(call, "device"), "it also converts")
    # `Variable(t.data)` cuts twice.
    if ex.is_data(value):
        return expect(value, cst.Attribute).value
    return (ex.receiver(tree, value) or value) if ex.called(value) in _CUTTING_METHODS else value


def _uncut(tree: Tree, node: cst.BaseExpression) -> list[Splice]:
    """Replace a cut by the tensor that goes into it."""
    value = _cut_off(tree, node)
    if isinstance(node, cst.Attribute) or ex.receiver(tree, node) is not None:
        return [ex.drop_tail(tree, value, node)]
    call = expect(node, cst.Call)
    start, end = tree.bare(call)
    opening = breaks.between(tree, call, start, tree.start(value))
    closing = breaks.between(tree, call, tree.end(value), end - 1)
    if not opening and "#" not in closing:
        return [Splice(start, end, ex.fitted(tree, tree.code(value), value, call))]
    # The call's parentheses stay, to hold its lines together.
    is_apart = "#" in closing or tree.text[tree.line_start(end) : end].strip() == ")"
    return [Splice(start, tree.start(value), f"({opening}"), Splice(tree.end(value), end, f"{closing * is_apart})")]
