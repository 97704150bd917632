"""Inserting, removing and indenting whole statements."""

import ast
import io
import tokenize

from gradsan.repair.tree import AnyNode, Declined, Region, Span, Splice, Tree, require


def whole(tree: Tree, node: AnyNode) -> ast.stmt:
    """The statement around the node, provided that it has its lines to itself."""
    statement = tree.enclosing(node, ast.stmt)
    require(has_own_lines(tree, statement), "several statements on the line")
    require(not is_elif(tree, statement), "not a statement of a block")
    return statement


def has_own_lines(tree: Tree, statement: ast.stmt) -> bool:
    rest = tree.text[tree.end(statement) : extent(tree, statement).end].lstrip("; \t")
    return begins_line(tree, statement) and rest[0] in "#\n"


def begins_line(tree: Tree, statement: ast.stmt) -> bool:
    return not margin(tree, statement).strip()


def is_elif(tree: Tree, statement: ast.AST) -> bool:
    return isinstance(statement, ast.If) and tree.text.startswith("elif", tree.start(statement))


def siblings(tree: Tree, statement: ast.stmt) -> list[ast.stmt]:
    """The statements of its block, itself included."""
    blocks = (value for _, value in ast.iter_fields(tree.file.parents[statement]) if isinstance(value, list))
    return next(block for block in blocks if statement in block)


def extent(tree: Tree, statement: Region) -> Span:
    return Span(tree.line_start(tree.start(statement)), tree.line_end(tree.end(statement)))


def margin(tree: Tree, statement: Region) -> str:
    start = tree.start(statement)
    return tree.text[tree.line_start(start) : start].rpartition("\f")[2]


def indent_step(tree: Tree, statement: ast.stmt) -> str:
    """One level of indentation, as the statement's own block has it, or else the file's first."""
    firsts = (block[0] for each in tree.module.body if (block := getattr(each, "body", None)))
    is_nested = tree.file.parents[statement] is not tree.module
    inner = statement if is_nested else next((each for each in firsts if begins_line(tree, each)), None)
    if inner is None:
        return "    "
    # A `case` has no position of its own.
    owner = next(each for each in tree.outwards(tree.file.parents[inner]) if hasattr(each, "lineno"))
    return margin(tree, inner).removeprefix(margin(tree, owner))


def insert(tree: Tree, node: AnyNode, *lines: str, after: bool = False) -> Splice:
    """New lines before or after the statement around the node."""
    statement = whole(tree, node)
    offset = extent(tree, statement)[after]
    return Splice(offset, offset, "".join(f"{margin(tree, statement)}{line}\n" for line in lines))


def reindented(tree: Tree, statement: ast.stmt, start: int, end: int, new: str) -> str:
    """The lines from `start` to `end`, shifted so that the statement among them has the margin `new`."""
    old, text = margin(tree, statement), tree.text[start:end]
    if old != new:
        spanning = (token for token in _tokens(text) if token.start[0] != token.end[0])
        require(not any(spanning), "indenting would change a string")
    lines = text.split("\n")[:-1]
    return "".join((new + line[len(old) :] if line.strip() and line.startswith(old) else line) + "\n" for line in lines)


def remove(tree: Tree, statement: Region) -> Splice:
    """Remove a statement's or decorator's lines, but not the comments on them."""
    start, end = extent(tree, statement)
    is_last = isinstance(statement, ast.stmt) and len(siblings(tree, statement)) == 1
    kept = comments(tree.text[start:end]) + ["pass"] * (is_last and tree.module.body != [statement])
    return Splice(start, end, "".join(f"{margin(tree, statement)}{line}\n" for line in kept))


def comments(lines: str) -> list[str]:
    """Those in some whole statements or headers."""
    return [token.string for token in _tokens(lines) if token.type == tokenize.COMMENT]


def _tokens(lines: str) -> list[tokenize.TokenInfo]:
    try:
        # Inside brackets, indentation means nothing.
        return list(tokenize.generate_tokens(io.StringIO(f"(\n{lines})\n").readline))
    except (tokenize.TokenError, SyntaxError) as error:
        raise Declined("not whole statements") from error


def move(tree: Tree, statement: ast.stmt, anchor: ast.stmt, *, after: bool) -> list[Splice]:
    """Move a statement next to another. Each keeps the comment lines directly above it."""
    start, end = _top(tree, statement), extent(tree, statement).end
    offset = extent(tree, anchor).end if after else _top(tree, anchor)
    require(offset not in (start, end) or anchor not in siblings(tree, statement), "it is there already")
    return [
        Splice(start, end, ""),
        Splice(offset, offset, reindented(tree, statement, start, end, margin(tree, anchor))),
    ]


def _top(tree: Tree, statement: ast.stmt) -> int:
    start, block = extent(tree, statement).start, siblings(tree, statement)
    at = block.index(statement)
    # The comments at the top of a file are about the file.
    limit = extent(tree, block[at - 1]).end if at else start * (block is tree.module.body)
    while start > limit and tree.text.startswith(f"{margin(tree, statement)}#", tree.line_start(start - 1)):
        start = tree.line_start(start - 1)
    return start
