"""Edits that give a tensor memory of its own, perhaps in another dtype."""

import libcst as cst

from gradsan.repair.edits import expressions as ex
from gradsan.repair.edits import names
from gradsan.repair.edits.request import Request
from gradsan.repair.tree import Splice, require
from gradsan.torchfacts.operators import name_set

_SEVERAL_VIEWS = name_set("chunk split unbind tensor_split hsplit vsplit dsplit split_with_sizes")


def clone_operand(request: Request) -> list[Splice]:
    return ex.append_to_operand(request, "clone")


def cast_operand(request: Request) -> list[Splice]:
    return ex.append_to_operand(request, request.option("method"))


def clone_result(request: Request) -> list[Splice]:
    tree, node = request.tree, request.expression
    while (following := ex.next_in_chain(tree, node)) is not None and ex.aliased(tree, following) is node:
        node = following
    is_bare_write = ex.is_in_place(following) and isinstance(tree.statement(node), cst.Expr)
    is_unused = isinstance(tree.parent(node), cst.Expr)
    require(not (names.is_target(tree, node) or is_bare_write or is_unused), "the copy would be thrown away")
    require("clone" not in (ex.called(node), following and ex.called(following)), "cloned already")
    if ex.called(node) in _SEVERAL_VIEWS:
        part = "part" if "part" not in names.used(tree, node) else "piece"
        return [tree.before(node, f"[{part}.clone() for {part} in "), tree.after(node, "]")]
    require(not isinstance(node, cst.Tuple | cst.List), "not a tensor")
    link: cst.BaseExpression | None = node
    while link is not None and ex.called(link) != "numpy":
        link = ex.aliased(tree, link)
    return ex.append(tree, node, ".clone()" if link is None else ".copy()")
