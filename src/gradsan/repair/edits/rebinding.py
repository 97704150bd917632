"""Drops the assignment that an edit would leave as `h = h`."""

import ast
from collections.abc import Mapping

import libcst as cst

from gradsan.repair.edits import blocks, layout
from gradsan.repair.edits import expressions as ex
from gradsan.repair.tree import Span, Splice, Tree, expect
from gradsan.source.syntax import called_name
from gradsan.torchfacts.operators import name_set

_PURE = name_set("range len enumerate isinstance hasattr is_tensor")


def drop_if_idle(
    tree: Tree, node: cst.BaseExpression, kept: Mapping[cst.BaseExpression, cst.BaseExpression]
) -> list[Splice]:
    """The edit for an assignment that would do nothing with `kept[node]` in the place of `node`. Else an empty list.

    Other pairs of the assignment go too, if `kept` leaves them idle.
    """
    statement = tree.statement(node)
    if not isinstance(statement, cst.Assign | cst.AnnAssign) or statement.value is None:
        return []
    # In a class's body, `h = h` makes an attribute.
    if isinstance(tree.scope(statement), ast.ClassDef):
        return []
    value = statement.value
    targets = [each.target for each in statement.targets] if isinstance(statement, cst.Assign) else [statement.target]
    is_chained = len(targets) > 1
    pairs = [(target, value) for target in targets] if is_chained else _pairs(targets[0], value)
    abstract = [(tree.abstract(target), tree.abstract(given)) for target, given in pairs]
    change = {tree.abstract(old): tree.abstract(new) for old, new in kept.items()}
    written = [target for target, _ in abstract]
    is_idle = [_gives_back(target, given, change) and _stays_put(target, written) for target, given in abstract]
    if not any(idle and tree.contains(given, node) for idle, (_, given) in zip(is_idle, pairs, strict=True)):
        return []
    left = [pair for idle, pair in zip(is_idle, pairs, strict=True) if not idle]
    if not left:
        return [_remove(tree, tree.enclosing(statement, ast.stmt))]
    if layout.comments(f"{tree.code(statement)}\n") or (is_chained and value is not node):
        return []
    names = [tree.code(target) for target, _ in left]
    if is_chained:
        code = " = ".join([*names, ex.fitted(tree, tree.code(kept[node]), kept[node], value)])
    else:
        code = f"{', '.join(names)} = {', '.join(ex.fitted(tree, tree.code(each), each, each) for _, each in left)}"
    return [tree.replace(statement, code)]


def _pairs(
    target: cst.BaseExpression, value: cst.BaseExpression
) -> list[tuple[cst.BaseExpression, cst.BaseExpression]]:
    """Each target of `a, b = c, d` with its value."""
    if isinstance(target, cst.Tuple | cst.List) and isinstance(value, cst.Tuple | cst.List):
        is_starred = any(isinstance(each, cst.StarredElement) for each in (*target.elements, *value.elements))
        if len(target.elements) == len(value.elements) and not is_starred:
            return [(each.value, given.value) for each, given in zip(target.elements, value.elements, strict=True)]
    return [(target, value)]


def _gives_back(target: ast.AST, value: ast.AST, change: dict[ast.AST, ast.AST]) -> bool:
    """Whether the value is just the target, after the change."""
    if isinstance(value, ast.IfExp):
        name = ast.unparse(target)
        if_none = {f"{name} is None": value.body, f"{name} is not None": value.orelse}.get(ast.unparse(value.test))
        branches = [each for each in (value.body, value.orelse) if each is not if_none or ast.unparse(each) != "None"]
        return _is_pure(value.test) and all(_gives_back(target, each, change) for each in branches)
    return ast.unparse(change.get(value, value)) == ast.unparse(target) and _is_pure(target)


def _stays_put(target: ast.AST, written: list[ast.AST]) -> bool:
    """Not so in `i, h[i] = 1, h[i]`."""
    parts = set(map(ast.unparse, (each for each in ast.walk(target) if isinstance(each, ast.expr))))
    return parts.isdisjoint(ast.unparse(other) for other in written if other is not target)


def _is_pure(node: ast.AST) -> bool:
    effects = (each for each in ast.walk(node) if isinstance(each, ast.Call | ast.NamedExpr | ast.Await | ast.Yield))
    return all(called_name(each) in _PURE for each in effects)


def _remove(tree: Tree, statement: ast.stmt) -> Splice:
    while len(layout.siblings(tree, statement)) == 1 and blocks.is_idle(tree, outer := tree.file.parents[statement]):
        if not _is_pure(outer.test if isinstance(outer, ast.If) else expect(outer, ast.For).iter):
            break
        statement = expect(outer, ast.stmt)
    lines = layout.extent(tree, statement)
    on_line = [each for each in layout.siblings(tree, statement) if tree.contains(lines, each)]
    if len(on_line) > 1:
        at, spans = on_line.index(statement), [Span(tree.start(each), tree.end(each)) for each in on_line]
        return Splice(spans[0].start, spans[1].start, "") if at == 0 else Splice(spans[at - 1].end, spans[at].end, "")
    return layout.remove(tree, statement) if layout.has_own_lines(tree, statement) else tree.replace(statement, "pass")
