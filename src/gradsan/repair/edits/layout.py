"""Inserting, removing and indenting whole statements."""

from collections.abc import Sequence

import libcst as cst

from gradsan.repair.tree import Splice, Tree, expect, require


def whole(tree: Tree, node: cst.CSTNode) -> cst.CSTNode:
    """The statement around the node, provided that it has its lines to itself."""
    statement = tree.statement(node.body[0] if isinstance(node, cst.SimpleStatementLine) else node)
    if isinstance(statement, cst.BaseSmallStatement):
        line = expect(tree.parent(statement), cst.SimpleStatementLine)
        require(len(line.body) == 1, "several statements on the line")
        return line
    require(isinstance(tree.parent(statement), cst.IndentedBlock | cst.Module), "not a statement of a block")
    return statement


def siblings(tree: Tree, statement: cst.CSTNode) -> Sequence[cst.CSTNode]:
    block = tree.parent(statement)
    return block.body if isinstance(block, cst.Module) else expect(block, cst.IndentedBlock).body


def extent(tree: Tree, statement: cst.CSTNode) -> tuple[int, int]:
    return tree.line_start(tree.start(statement)), tree.line_end(tree.end(statement))


def margin(tree: Tree, statement: cst.CSTNode) -> str:
    start = tree.start(statement)
    return tree.text[tree.line_start(start) : start].rpartition("\f")[2]


def indent_step(tree: Tree, statement: cst.CSTNode) -> str:
    """One level of indentation, as the statement's own block has it."""
    return getattr(tree.parent(statement), "indent", None) or tree.module.default_indent


def insert(tree: Tree, node: cst.CSTNode, *lines: str, after: bool = False) -> Splice:
    """New lines before or after the statement around the node."""
    statement = whole(tree, node)
    offset = extent(tree, statement)[after]
    return Splice(offset, offset, "".join(f"{margin(tree, statement)}{line}\n" for line in lines))


def reindented(tree: Tree, statement: cst.CSTNode, start: int, end: int, new: str) -> str:
    """The lines from `start` to `end`, shifted so that the statement among them has the margin `new`."""
    old = margin(tree, statement)
    if old != new:
        strings = tree.within(tree.module, cst.SimpleString) + tree.within(tree.module, cst.FormattedString)
        inside = [string for string in strings if start <= tree.start(string) < end]
        require(not any("\n" in tree.code(string) for string in inside), "indenting would change a string")
    lines = tree.text[start:end].split("\n")[:-1]
    return "".join((new + line[len(old) :] if line.strip() and line.startswith(old) else line) + "\n" for line in lines)


def remove(tree: Tree, statement: cst.CSTNode, instead: str = "") -> Splice:
    """Remove a statement's or decorator's lines, but not the comments on them."""
    start, end = extent(tree, statement)
    if not instead and not isinstance(statement, cst.Decorator) and len(siblings(tree, statement)) == 1:
        instead = "" if tree.parent(statement) is tree.module else "pass"
    kept = [*comments(tree, start, end), *filter(None, [instead])]
    return Splice(start, end, "".join(f"{margin(tree, statement)}{line}\n" for line in kept))


def comments(tree: Tree, start: int, end: int) -> list[str]:
    return [comment.value for comment in tree.within(tree.module, cst.Comment) if start <= tree.start(comment) < end]


def move(tree: Tree, statement: cst.CSTNode, anchor: cst.CSTNode, *, after: bool) -> list[Splice]:
    """Move a statement next to another. Each keeps the comment lines directly above it."""
    start, end = _top(tree, statement), extent(tree, statement)[1]
    offset = extent(tree, anchor)[1] if after else _top(tree, anchor)
    require(offset not in (start, end) or tree.parent(anchor) is not tree.parent(statement), "it is there already")
    return [
        Splice(start, end, ""),
        Splice(offset, offset, reindented(tree, statement, start, end, margin(tree, anchor))),
    ]


def _top(tree: Tree, statement: cst.CSTNode) -> int:
    start = extent(tree, statement)[0]
    for line in reversed(getattr(statement, "leading_lines", ())):
        if line.comment is None:
            break
        start = tree.line_start(start - 1)
    return start
