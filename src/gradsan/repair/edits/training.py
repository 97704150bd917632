"""Edits of the training loop and of what the optimizer sees."""

import ast

import libcst as cst

from gradsan.repair.edits import breaks, layout, names
from gradsan.repair.edits import expressions as ex
from gradsan.repair.edits.request import Request
from gradsan.repair.tree import Splice, Tree, expect, require
from gradsan.source.paths import dotted

_IN_PLACE = {cst.Add: "+=", cst.Subtract: "-="}


def zero_grad(request: Request) -> list[Splice]:
    """Clear the gradients of the optimizer that steps at the second place: before the first, or `after` it."""
    tree, step = request.tree, expect(request.second, cst.Call)
    optimizer = expect(ex.receiver(tree, step), cst.BaseExpression)
    # In `scaler.step(optimizer)`, the receiver is known by the other calls that a GradScaler needs.
    methods = (each for word in ("scale", "update") for each in tree.file.spelled(word))
    called = (each for each in methods if getattr(tree.file.parents[each], "func", None) is each)
    if any(isinstance(each, ast.Attribute) and dotted(each.value) == tree.code(optimizer) for each in called):
        optimizer = next(iter(ex.positional(step)), optimizer)
    require(ex.called(step) == "step" and isinstance(optimizer, ex.REFERENCES), "not an optimizer's step")
    _require_same_meaning(tree, optimizer, request.node)
    return [layout.insert(tree, request.node, f"{tree.code(optimizer)}.zero_grad()", after="after" in request.options)]


def clear_after_step(request: Request) -> list[Splice]:
    """Move the `zero_grad()` at the first place behind the step at the second, which may be in another block."""
    tree, clear = request.tree, request.call
    require(ex.called(clear) == "zero_grad" and isinstance(tree.parent(clear), cst.Expr), "not a plain zero_grad")
    require(ex.called(request.second) == "step", "not an optimizer's step")
    _require_same_meaning(tree, clear, request.second)
    statement = layout.whole(tree, clear)
    require(len(layout.siblings(tree, statement)) > 1, "the block would be empty")
    return layout.move(tree, statement, layout.whole(tree, request.second), after=True)


def _require_same_meaning(tree: Tree, code: cst.CSTNode, there: cst.CSTNode) -> None:
    here, scope = tree.scope(code), tree.scope(there)
    if here is scope:
        return
    used = names.used(tree, code)
    if "self" in used:
        require(tree.scope(here) is tree.scope(scope) is not tree.module, "`self` is another object there")
    local = {name for each in (here, scope) if each is not tree.module for name in names.bound(tree, each)}
    require((used - {"self"}).isdisjoint(local), "the names mean something else there")


def wrap_container(request: Request) -> list[Splice]:
    tree, literal = request.tree, request.expression
    require(isinstance(literal, cst.List | cst.ListComp | cst.Dict | cst.DictComp), "not a plain list or dict")
    package = next((name for name, meaning in names.imports(tree).items() if meaning == "torch.nn"), None)
    torch, needed = ("", []) if package else names.torch_name(tree)
    opening = f"{package or f'{torch}.nn'}.{request.option('kind')}("
    return [*needed, tree.before(literal, opening), tree.after(literal, ")")]


def in_place(request: Request) -> list[Splice]:
    """`w = w - step` as `w -= step`, and a bare `w.sub(step)` as `w.sub_(step)`."""
    tree, value, statement = request.tree, request.expression, request.tree.statement(request.node)
    if isinstance(statement, cst.Expr) and statement.value is value:
        method = expect(expect(value, cst.Call).func, cst.Attribute).attr
        return [tree.after(method, "_")]
    assignment, operation = expect(statement, cst.Assign), expect(value, cst.BinaryOperation)
    require(len(assignment.targets) == 1 and assignment.value is operation, "not a plain assignment")
    target, operator = tree.code(assignment.targets[0].target), _IN_PLACE.get(type(operation.operator))
    require(operator and tree.code(operation.left) in (target, f"{target}.data"), "another name is assigned")
    start, right = tree.start(assignment), operation.right
    kept = breaks.between(tree, assignment, start, tree.start(right))
    opening = f"{'(' * len(operation.lpar)}{kept}"
    return [Splice(start, tree.start(right), f"{tree.code(operation.left)} {operator} {opening.removeprefix(' ')}")]
