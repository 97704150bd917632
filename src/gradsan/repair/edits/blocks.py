"""Edits that wrap, unwrap or remove statements."""

import ast

import libcst as cst

from gradsan.repair.edits import breaks, layout, names
from gradsan.repair.edits.request import Request
from gradsan.repair.tree import Span, Splice, Tree, expect, require

_GRAD_MODES = ("torch.no_grad", "torch.inference_mode", "torch.set_grad_enabled")


def no_grad(request: Request) -> list[Splice]:
    tree = request.tree
    expect(tree.statement(request.node), cst.BaseSmallStatement)
    statement = layout.whole(tree, request.node)
    torch, needed = names.torch_name(tree)
    start, end = layout.extent(tree, statement)
    margin = layout.margin(tree, statement)
    body = layout.reindented(tree, statement, start, end, margin + layout.indent_step(tree, statement))
    return [*needed, Splice(start, end, f"{margin}with {torch}.no_grad():\n{body}")]


def remove_statement(request: Request) -> list[Splice]:
    tree, found = request.tree, request.tree.statement(request.node)
    if isinstance(found, cst.Decorator):
        return [layout.remove(tree, Span(tree.start(found), tree.end(found.decorator)))]
    if isinstance(found, cst.With):
        return _remove_item(tree, found, request.node)
    require(isinstance(found, cst.BaseSmallStatement), "a whole block")
    statement = layout.whole(tree, found)
    for name in names.bound(tree, statement):
        others = [
            each for each in names.mentions(tree, tree.scope(statement), name) if not tree.contains(statement, each)
        ]
        require(not others or any(names.is_target(tree, each) for each in others), "a name would be undefined")
    while len(layout.siblings(tree, statement)) == 1 and is_idle(tree, outer := tree.file.parents[statement]):
        statement = expect(outer, ast.stmt)
    return [layout.remove(tree, statement)]


def is_idle(tree: Tree, node: ast.AST) -> bool:
    """Whether this is a `for` or an `if` that does nothing once its body is gone."""
    if not isinstance(node, ast.For | ast.If) or node.orelse or layout.is_elif(tree, node):
        return False
    if isinstance(node, ast.If):
        return not tree.inside(node.test, ast.NamedExpr)
    return not any(names.is_read_later(tree, name, node, elsewhere=True) for name in names.used(tree, node.target))


def _remove_item(tree: Tree, header: cst.With, node: cst.CSTNode) -> list[Splice]:
    items = header.items
    chosen = [index for index, item in enumerate(items) if len(items) == 1 or item in tree.lineage(node)]
    if not chosen:
        # Python reports the whole statement for entering any of its items.
        chosen = [index for index, item in enumerate(items) if names.qualified(tree, _callee(item)) in _GRAD_MODES]
    require(len(chosen) == 1 and items[chosen[0]].asname is None, "unclear which item, or its value is used")
    if len(items) > 1:
        spans = [Span(tree.start(item.item), tree.end(item.asname or item.item)) for item in items]
        return [breaks.drop_entries(tree, header, spans, chosen[0], chosen[0])]
    statement = tree.enclosing(header, ast.With)
    first = statement.body[0]
    require(layout.begins_line(tree, first), "the body is on the header's line")
    start, end = layout.extent(tree, statement)
    colon = tree.end(header.whitespace_before_colon)
    body, margin = tree.line_end(colon), layout.margin(tree, statement)
    kept = "".join(f"{margin}{comment}\n" for comment in layout.comments(tree.text[start:body]))
    return [Splice(start, end, kept + layout.reindented(tree, first, body, end, margin))]


def _callee(item: cst.WithItem) -> cst.BaseExpression:
    return item.item.func if isinstance(item.item, cst.Call) else item.item
