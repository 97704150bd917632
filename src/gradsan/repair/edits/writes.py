"""Edits that send an in-place write to a new tensor."""

import ast

import libcst as cst

from gradsan.repair.edits import breaks, layout, names
from gradsan.repair.edits import expressions as ex
from gradsan.repair.edits.request import Request
from gradsan.repair.tree import Splice, Tree, expect, require
from gradsan.source.syntax import called_name
from gradsan.torchfacts.operators import name_set

# These have no out-of-place twin with the same meaning, so they write to a clone instead.
_NO_TWIN = name_set(
    "copy_ fill_ zero_ fill_diagonal_ normal_ uniform_ bernoulli_ random_ exponential_ geometric_ cauchy_ log_normal_ "
    "apply_ map_"
)
_NOT_VALUES = name_set("requires_grad_ detach_ set_ resize_ resize_as_ share_memory_ rename_")
_CONTAINERS = (ast.List, ast.ListComp, ast.Dict, ast.DictComp)
# Where `inplace` comes among the positional arguments.
_INPLACE_POSITION = {
    name: position
    for position, group in enumerate(
        [
            "ReLU ReLU6 SELU SiLU Mish Hardswish Hardsigmoid",
            "LeakyReLU ELU CELU Dropout Dropout1d Dropout2d Dropout3d AlphaDropout FeatureAlphaDropout "
            "relu relu6 selu silu mish hardswish hardsigmoid",
            "Hardtanh Threshold RReLU leaky_relu elu celu",
            "hardtanh threshold dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout",
            "rrelu",
        ]
    )
    for name in group.split()
}
_PRECEDENCE = {
    operator: level
    for level, group in enumerate(["|", "^", "&", "<< >>", "+ -", "* / // % @", "**"], 1)
    for operator in group.split()
}


def out_of_place(request: Request) -> list[Splice]:
    tree, write = request.tree, _write(request)
    if isinstance(write, cst.AugAssign):
        return _expand(tree, write)
    call = expect(write, cst.Call)
    if out := ex.keyword(call, "out"):
        return _keep_result(tree, call, out.value) + ex.drop_arguments(tree, call, [out])
    if flag := _inplace_flag(call):
        is_constructor = not ex.called(call).islower()
        require(is_constructor or not ex.is_data(_written(tree, call)), "the result would bypass the graph again")
        assignment = [] if is_constructor else _keep_result(tree, call, _written(tree, call))
        return assignment + ex.drop_arguments(tree, call, [flag])
    require(ex.is_in_place(call), "not an in-place call")
    if ex.receiver(tree, call) is not None:
        return _methods(tree, call)
    function = expect(call.func, cst.Attribute)
    require(names.qualified(tree, function.value) in ("torch", "torch.nn.functional"), "no known twin")
    require(ex.called(call) not in _NO_TWIN | _NOT_VALUES and not ex.called(call).startswith("_"), "no twin")
    return [*_keep_result(tree, call, _written(tree, call)), tree.replace(function.attr, ex.called(call)[:-1])]


def clone_before_write(request: Request) -> list[Splice]:
    tree, write = request.tree, _write(request)
    target = _written(tree, write)
    while (base := ex.aliased(tree, target)) is not None:
        if isinstance(target, cst.Subscript) and _is_container_item(tree, target):
            break
        target = base
    statement = tree.statement(write)
    require(isinstance(statement, cst.BaseSmallStatement), "the write is in a block's header")
    is_bare = isinstance(statement, cst.Expr)
    if is_bare and isinstance(write, cst.Call) and ex.receiver(tree, write) is None:
        function = names.qualified(tree, write.func)
        require(function.startswith(("torch.", "numpy.")) and "_foreach" not in function, "unknown what it writes")
    elif is_bare and isinstance(write, cst.Call):
        require(ex.is_in_place(write), "unknown what it writes")
    _check_rebinding(tree, target, statement, must_be_read=is_bare or not isinstance(write, cst.Call))
    return [layout.insert(tree, write, f"{tree.code(target)} = {tree.code(target)}.clone()")]


def _is_container_item(tree: Tree, item: cst.Subscript) -> bool:
    """Whether the subscript picks from a list or dict, which has no clone method."""
    code = tree.code(item.value)
    region = tree.scope(item) if isinstance(item.value, cst.Name) else tree.module
    values = [each.left if isinstance(each, ast.BinOp) else each for each in names.assigned(tree, region, code)]
    is_made = any(isinstance(each, _CONTAINERS) or called_name(each) in ("list", "dict") for each in values)
    return is_made or bool(tree.within(item.slice[0], cst.SimpleString))


def _write(request: Request) -> cst.CSTNode:
    """The augmented assignment, assigned subscript or call at the place."""
    node, statement = request.node, request.tree.statement(request.node)
    if isinstance(statement, cst.AugAssign) and node in (statement, statement.target):
        return statement
    if isinstance(node, cst.Assign) and isinstance(node.targets[0].target, cst.Subscript):
        return node.targets[0].target
    return node if isinstance(node, cst.Subscript) else request.call


def _written(tree: Tree, write: cst.CSTNode) -> cst.BaseExpression:
    if isinstance(write, cst.AugAssign):
        return write.target
    if isinstance(write, cst.Subscript):
        return write
    call = expect(write, cst.Call)
    if out := ex.keyword(call, "out"):
        return out.value
    if ex.is_in_place(call) and (owner := ex.receiver(tree, ex.in_place_chain(tree, call)[0])) is not None:
        return owner
    require(ex.positional(call), "the call has no input")
    return ex.positional(call)[0]


def _inplace_flag(call: cst.Call) -> cst.Arg | None:
    if flag := ex.keyword(call, "inplace"):
        return None if ex.is_name(flag.value, "False") else flag
    last = len(call.args) - 1
    is_flag = _INPLACE_POSITION.get(ex.called(call)) == last and not call.args[last].keyword
    return call.args[last] if is_flag and ex.is_name(call.args[last].value, "True") else None


def _without_data(node: cst.BaseExpression) -> cst.BaseExpression:
    """`x` for `x.data`."""
    return expect(node, cst.Attribute).value if ex.is_data(node) else node


def _expand(tree: Tree, write: cst.AugAssign) -> list[Splice]:
    target, value = _without_data(write.target), write.value
    _check_rebinding(tree, target, write)
    operator = _symbol(write.operator).removesuffix("=")
    require(operator in _PRECEDENCE, "unknown operator")
    if isinstance(value, cst.BinaryOperation):
        binds_tighter = _PRECEDENCE.get(_symbol(value.operator), 0) > _PRECEDENCE[operator]
    else:
        binds_tighter = isinstance(value, cst.UnaryOperation) and not isinstance(value.operator, cst.Not)
    kept = breaks.between(tree, write, tree.end(write.target), tree.start(value))
    head = Splice(tree.end(target), tree.start(value), f" = {tree.code(target)} {operator}{kept or ' '}")
    return [head] if binds_tighter or ex.is_atom(value) else [head, tree.before(value, "("), tree.after(value, ")")]


def _symbol(operator: cst.BaseAugOp | cst.BaseBinaryOp) -> str:
    """Without the line breaks and comments around it."""
    return cst.Module([]).code_for_node(type(operator)()).strip()


def _methods(tree: Tree, call: cst.Call) -> list[Splice]:
    chain, written = ex.in_place_chain(tree, call), _written(tree, call)
    target = _without_data(written)
    splices = _keep_result(tree, chain[-1], target)
    if target is not written:
        splices.append(ex.drop_tail(tree, target, written))
    # Once a variable is rebound, an earlier link that stayed in place would still change its aliases.
    for link in chain if isinstance(target, ex.REFERENCES) else [call]:
        name, method = ex.called(link), expect(link.func, cst.Attribute)
        require(name not in _NOT_VALUES, "the method does not write values")
        if name not in _NO_TWIN:
            splices.append(tree.replace(method.attr, name[:-1]))
        elif len(chain) == 1 and name in ("zero_", "fill_") and _is_plain(tree, link):
            torch, needed = names.torch_name(tree)
            arguments = ", ".join(tree.code(each) for each in [target, *(arg.value for arg in link.args)])
            fresh = tree.replace(link, f"{torch}.{'full' if link.args else 'zeros'}_like({arguments})")
            return [*needed, *_keep_result(tree, link, target), fresh]
        else:
            return [*splices, tree.after(method.value, ".clone()")]
    return splices


def _is_plain(tree: Tree, call: cst.Call) -> bool:
    """Whether it takes only constants, and has no line break to lose."""
    return all(ex.is_constant(argument.value) for argument in call.args) and "\n" not in tree.code(call)


def _keep_result(tree: Tree, call: cst.Call, target: cst.BaseExpression) -> list[Splice]:
    """Assign the result of a bare call to what it wrote. Elsewhere, make sure that nothing counted on the write."""
    statement = tree.statement(call)
    if isinstance(statement, cst.Expr) and statement.value is call:
        _check_rebinding(tree, target, statement)
        return [tree.before(statement, f"{tree.code(target)} = ")]
    while (base := ex.aliased(tree, target)) is not None:
        target = base
    text = tree.code(target)
    if isinstance(statement, cst.Assign) and text in [tree.code(each.target) for each in statement.targets]:
        return []
    require(not isinstance(target, cst.Attribute), "the attribute would miss the write")
    if isinstance(target, cst.Name):
        again = any(tree.start(each) >= tree.end(call) for each in names.mentions(tree, statement, text))
        later = not isinstance(statement, cst.Return) and names.is_read_later(tree, text, statement)
        require(not again and not later, "later code counts on the write")
    return []


def _check_rebinding(tree: Tree, target: cst.BaseExpression, statement: cst.CSTNode, must_be_read: bool = True) -> None:
    """Decline unless assigning to the target has the effect of writing to it."""
    require(isinstance(target, ex.REFERENCES) and not tree.within(target, cst.Call), "cannot be assigned to")
    text, scope = tree.code(target), tree.scope(statement)
    if isinstance(target, cst.Name):
        declared = names.is_declared(tree, text, scope)
        require(scope is tree.module or declared or text in names.bound(tree, scope), "not a local variable")
        # Otherwise the write is there for an alias: the caller's tensor, or an element of what is looped over.
        is_kept = not must_be_read or names.is_read_later(tree, text, statement, elsewhere=True)
        require(is_kept, "the new value would be lost")
    elif isinstance(target, cst.Subscript):
        require(len(target.slice) == 1 and isinstance(target.slice[0].slice, cst.Index), "a slice is written in place")
    else:
        attribute = expect(target, cst.Attribute).attr.value
        is_parameter = "Parameter" in map(called_name, names.assigned(tree, tree.module, text))
        require(not is_parameter, "a module refuses a plain tensor in place of a parameter")
        require(
            attribute not in ("weight", "bias", "T", "mT") or text.startswith(f"self.{attribute}"), "not assignable"
        )
