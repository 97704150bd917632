"""Edits that part a value from its graph."""

import ast

import libcst as cst

from gradsan.repair.edits import expressions as ex
from gradsan.repair.edits import layout, names
from gradsan.repair.edits.request import Request
from gradsan.repair.tree import Span, Splice, Tree, expect, require
from gradsan.source.syntax import called_name
from gradsan.torchfacts.operators import name_set

_STORING = name_set("append appendleft extend add insert put setdefault update register_buffer setattr")
_GRAPH_FREE = name_set("detach item tolist numpy float int len")
_COLLECTIONS = (cst.BaseComp, cst.Set, cst.Lambda)


def detach(request: Request) -> list[Splice]:
    tree, name = request.tree, request.options.get("name")
    values = _stored(request)
    if name:
        found = [tree.concrete(mention) for value in values for mention in names.mentions(tree, value, name)]
        values = [expect(mention, cst.BaseExpression) for mention in found]
        values = [value for value in values if not _is_graph_free(ex.next_in_chain(tree, value))]
    splices = []
    for value in values:
        if request.options.get("tuple") == "1" and not isinstance(value, cst.Tuple | cst.List):
            splices.append(tree.replace(value, _detached(request, tree.code(value))))
            continue
        for item in ex.items(value):
            require(not isinstance(item, _COLLECTIONS), "not a tensor")
            if not ex.is_constant(item) and not _is_graph_free(item):
                splices += ex.append(tree, item, ".detach()")
    return splices


def detach_operand(request: Request) -> list[Splice]:
    return ex.append_to_operand(request, "detach")


def detach_after(request: Request) -> list[Splice]:
    statement = request.tree.statement(request.node)
    require(isinstance(statement, cst.Assign | cst.AnnAssign | cst.AugAssign | cst.Expr), "nothing runs after it")
    return [layout.insert(request.tree, statement, _rebinding(request), after=True)]


def reset_after(request: Request) -> list[Splice]:
    """Start a sum again, after its last use in the block of the statement at the place."""
    tree, name = request.tree, request.option("name")
    statement = layout.whole(tree, request.node)
    block = layout.siblings(tree, statement)
    require(name in names.bound(tree, tree.scope(request.node)), "not a local variable")
    uses = names.mentions(tree, Span(tree.start(statement), tree.end(block[-1])), name)
    last = next(each for each in tree.outwards(uses[-1]) if each in block) if uses else statement
    return [layout.insert(tree, last, f"{name} = 0", after=True)]


def detach_before(request: Request) -> list[Splice]:
    tree, name, lines = request.tree, request.option("name"), [_rebinding(request)]
    statement = layout.whole(tree, request.node)
    if _may_be_none(tree, name, statement):
        lines = [f"if {name} is not None:", layout.indent_step(tree, statement) + lines[0]]
    return [layout.insert(tree, request.node, *lines)]


def _rebinding(request: Request) -> str:
    tree, name = request.tree, request.option("name")
    scope = tree.scope(request.node)
    target = ast.parse(name, mode="eval").body
    for each in map(ast.unparse, target.elts) if isinstance(target, ast.Tuple) else [name]:
        require(names.mentions(tree, scope, each), "the function does not use that name")
        require(not each.isidentifier() or each in names.bound(tree, scope), "not a local variable")
    return f"{name} = {_detached(request, name)}"


def _detached(request: Request, code: str) -> str:
    return f"tuple(t.detach() for t in {code})" if request.options.get("tuple") == "1" else f"{code}.detach()"


def _is_graph_free(node: cst.BaseExpression | None) -> bool:
    if isinstance(node, cst.Attribute):
        return node.attr.value in ("shape", "dtype", "device")
    # The builtin float gives a number, but the method of that name keeps the graph.
    is_cast = isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute) and ex.called(node) == "float"
    return node is not None and ex.called(node) in _GRAPH_FREE and not is_cast


def _stored(request: Request) -> list[cst.BaseExpression]:
    """What the statement at the place stores, or else the expression there."""
    tree, statement = request.tree, request.tree.statement(request.node)
    if isinstance(statement, cst.AugAssign) and request.node in (statement, statement.target):
        return [statement.value]
    value = request.expression
    require(not names.is_target(tree, value), "one of several targets")
    if isinstance(statement, cst.Assign) and statement.value is value:
        unpacks = isinstance(statement.targets[0].target, cst.Tuple | cst.List)
        is_tuple = isinstance(value, cst.Tuple | cst.List) or request.options.get("tuple") == "1"
        require(is_tuple or not unpacks, "the value is not one tensor")
    if ex.is_in_place(value) and ex.receiver(tree, value) is not None and isinstance(statement, cst.Expr):
        chain = ex.in_place_chain(tree, expect(value, cst.Call))
        if request.options.get("name"):
            return [argument.value for link in chain for argument in link.args]
        return [argument for link in chain for argument in _tensor_arguments(link, alone=len(chain) == 1)]
    if not isinstance(tree.parent(value), cst.Expr):
        return [value]
    call = expect(value, cst.Call)
    require(request.options.get("name") or ex.called(call) in _STORING, "unknown what the call stores")
    values = [argument.value for argument in call.args if not argument.star]
    if ex.called(call) in ("extend", "update") and request.options.get("tuple") != "1":
        require(all(ex.items(each) != [each] for each in ex.positional(call)), "a collection, not a tensor")
    return values if request.options.get("name") or ex.called(call) == "update" else ex.positional(call)[-1:]


def _tensor_arguments(call: cst.Call, *, alone: bool) -> list[cst.BaseExpression]:
    """The arguments that bring values in. Rates and decay factors are mostly Python numbers."""
    name, arguments = ex.called(call), ex.positional(call)
    if name.startswith(("index_", "scatter", "masked_")):
        return arguments[-1:]
    if name in ("mul_", "div_") and not alone:
        return []
    return arguments[: 2 if name in ("addcmul_", "addcdiv_", "addmm_", "addmv_") else 1]


def _may_be_none(tree: Tree, name: str, statement: ast.stmt) -> bool:
    region, attribute = tree.scope(statement) if name.isidentifier() else tree.module, name.rpartition(".")[2]
    # An attribute may also be set in the body of its class, or be a buffer.
    in_class = [each for each in names.mentions(tree, region, attribute) if isinstance(tree.scope(each), ast.ClassDef)]
    for mention in names.mentions(tree, region, name) + in_class:
        if names.is_target(tree, mention) and _holds_none(_given(tree, mention)):
            return True
    buffers = (call.args for call in tree.inside(region, ast.Call) if called_name(call) == "register_buffer")
    return name != attribute and any(
        len(args) > 1 and getattr(args[0], "value", None) == attribute and _holds_none(args[1]) for args in buffers
    )


def _given(tree: Tree, target: ast.AST) -> ast.expr | None:
    """What is assigned, or a parameter's default."""
    parent = tree.file.parents[target]
    if isinstance(parent, ast.arguments):
        defaults = dict(zip([*parent.posonlyargs, *parent.args][::-1], parent.defaults[::-1], strict=False))
        return (defaults | dict(zip(parent.kwonlyargs, parent.kw_defaults, strict=True))).get(expect(target, ast.arg))
    around = tree.enclosing(target, ast.stmt)
    return around.value if isinstance(around, ast.Assign | ast.AnnAssign) else None


def _holds_none(value: ast.expr | None) -> bool:
    if isinstance(value, ast.Tuple | ast.List):
        return any(map(_holds_none, value.elts))
    return isinstance(value, ast.Constant) and value.value is None
