"""Edits that wrap, unwrap or remove statements."""

import libcst as cst

from gradsan.repair.edits import layout, names
from gradsan.repair.edits.request import Request
from gradsan.repair.tree import Splice, Tree, expect, require

_GRAD_MODES = ("torch.no_grad", "torch.inference_mode", "torch.set_grad_enabled")


def no_grad(request: Request) -> list[Splice]:
    tree = request.tree
    statement = expect(layout.whole(tree, request.node), cst.SimpleStatementLine)
    torch, needed = names.torch_name(tree)
    start, end = layout.extent(tree, statement)
    margin = layout.margin(tree, statement)
    body = layout.reindented(tree, statement, start, end, margin + layout.indent_step(tree, statement))
    return [*needed, Splice(start, end, f"{margin}with {torch}.no_grad():\n{body}")]


def remove_statement(request: Request) -> list[Splice]:
    tree, statement = request.tree, request.tree.statement(request.node)
    if isinstance(statement, cst.Decorator):
        return [layout.remove(tree, statement)]
    if isinstance(statement, cst.With):
        return _remove_item(tree, statement, request.node)
    require(isinstance(statement, cst.BaseSmallStatement), "a whole block")
    for name in names.bound(tree, statement):
        others = [
            each for each in names.mentions(tree, tree.scope(statement), name) if not tree.contains(statement, each)
        ]
        require(not others or any(names.is_target(tree, each) for each in others), "a name would be undefined")
    statement = layout.whole(tree, statement)
    while len(layout.siblings(tree, statement)) == 1 and _is_idle(tree, outer := tree.parent(tree.parent(statement))):
        statement = outer
    return [layout.remove(tree, statement)]


def _is_idle(tree: Tree, node: cst.CSTNode) -> bool:
    """Whether this is a `for` or an `if` that does nothing once its body is gone."""
    if not isinstance(node, cst.For | cst.If) or node.orelse or isinstance(tree.parent(node), cst.If):
        return False
    if isinstance(node, cst.If):
        return not tree.within(node.test, cst.NamedExpr)
    return not any(names.is_read_later(tree, name, node) for name in names.used(tree, node.target))


def _remove_item(tree: Tree, statement: cst.With, node: cst.CSTNode) -> list[Splice]:
    items = statement.items
    chosen = [index for index, item in enumerate(items) if len(items) == 1 or tree.contains(item, node)]
    if not chosen:
        # Python reports the whole statement for entering any of its items.
        chosen = [index for index, item in enumerate(items) if names.qualified(tree, _callee(item)) in _GRAD_MODES]
    require(len(chosen) == 1 and items[chosen[0]].asname is None, "unclear which item, or its value is used")
    index = chosen[0]
    if index > 0:
        previous = items[index - 1]
        return [Splice(tree.end(previous.asname or previous.item), tree.end(items[index].item), "")]
    if len(items) > 1:
        return [Splice(tree.start(items[0].item), tree.start(items[1].item), "")]
    block = expect(statement.body, cst.IndentedBlock)
    start, end = layout.extent(tree, statement)
    body, margin = tree.line_end(tree.start(block.header)), layout.margin(tree, statement)
    kept = "".join(f"{margin}{comment}\n" for comment in layout.comments(tree, start, body))
    return [Splice(start, end, kept + layout.reindented(tree, block.body[0], body, end, margin))]


def _callee(item: cst.WithItem) -> cst.BaseExpression:
    return item.item.func if isinstance(item.item, cst.Call) else item.item
