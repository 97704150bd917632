"""Edits that put in a piece of code which the rule has worked out."""

import ast

import libcst as cst

from gradsan.repair.edits import expressions as ex
from gradsan.repair.edits import layout, names, rebinding
from gradsan.repair.edits.order import as_siblings
from gradsan.repair.edits.request import Request
from gradsan.repair.tree import Splice, expect, require


def insert(request: Request) -> list[Splice]:
    """Put `code` before the statement at the first place, or `after` it: in the block that holds all the places."""
    tree = request.tree
    require(len({tree.scope(node) for node in request.nodes}) == 1, "different functions")
    anchor, is_after = as_siblings(tree, request.nodes)[0], "after" in request.options
    require(not (is_after and isinstance(anchor, ast.Return)), "it would never run")
    return [layout.insert(tree, anchor, *request.option("code").split("\n"), after=is_after)]


def repeat_after(request: Request) -> list[Splice]:
    """Copy the statement at the first place behind that at the second."""
    tree = request.tree
    require(tree.scope(request.node) is tree.scope(request.second), "different functions")
    statement, anchor = layout.whole(tree, request.node), layout.whole(tree, request.second)
    offset = layout.extent(tree, anchor).end
    copy = layout.reindented(tree, statement, *layout.extent(tree, statement), layout.margin(tree, anchor))
    return [Splice(offset, offset, copy)]


def replace(request: Request) -> list[Splice]:
    """Put `code` in the place of an expression or a simple statement."""
    tree, node = request.tree, request.node
    require("#" not in tree.code(node), "a comment would be lost")
    return [tree.replace(tree.bare(node), request.option("code"))]


def append(request: Request) -> list[Splice]:
    return ex.append(request.tree, request.expression, request.option("code"))


def wrap(request: Request) -> list[Splice]:
    """Make the expression the argument of `function`, which may come from a `module` that has to be imported."""
    tree, node, function = request.tree, request.expression, request.option("function")
    needed: list[Splice] = []
    if module := request.options.get("module"):
        module, needed = names.module_name(tree, module)
        require(not any(names.is_target(tree, each) for each in tree.file.spelled(module)), "the name is taken")
        function = f"{module}.{function}"
    # Its own parentheses can be those of the call.
    if len(node.lpar) == 1 and not isinstance(node, cst.Tuple) and isinstance(tree.parent(node), cst.Attribute):
        return [*needed, tree.before(node, function)]
    return [*needed, tree.before(node, f"{function}("), tree.after(node, ")")]


def unwrap(request: Request) -> list[Splice]:
    """Leave only the second place of the call at the first, which is its argument or its owner."""
    tree, call, kept = request.tree, request.call, expect(request.second, cst.BaseExpression)
    require(tree.contains(call, kept), "not a part of the call")
    if splices := rebinding.drop_if_idle(tree, call, {call: kept}):
        return splices
    if ex.receiver(tree, call) is kept:
        return [ex.drop_tail(tree, kept, call)]
    require("#" not in tree.code(call), "a comment would be lost")
    return [tree.replace(tree.bare(call), ex.fitted(tree, tree.code(kept), kept, call))]
