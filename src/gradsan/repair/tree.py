"""A parsed file that knows where each node is. Edits read the tree, and write to the text.

Splicing text, rather than printing a changed tree, is what leaves all other characters alone.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple, TypeVar

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from gradsan.findings.model import Place

Node = TypeVar("Node", bound=cst.CSTNode)
_STATEMENTS = (cst.BaseSmallStatement, cst.BaseCompoundStatement, cst.Decorator)


class Declined(Exception):
    """The edit does not apply here, or might change more than it should."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Declined(otherwise)


def expect(node: object, kind: type[Node]) -> Node:
    if not isinstance(node, kind):
        raise Declined(f"expected {kind.__name__}")
    return node


class Splice(NamedTuple):
    """Replace the characters from `start` to `end` of `Tree.text`."""

    start: int
    end: int
    text: str


class Tree:
    """`text` is the file with every line ended by one newline; all offsets refer to it."""

    def __init__(self, lines: tuple[str, ...]) -> None:
        self.lines = lines
        self.text = "".join(line + "\n" for line in lines)
        self._starts = [0, *accumulate(len(line) + 1 for line in lines)]
        self.module = parse(lines)
        # Positions come from printing the tree, so they are right only if that gives the text back.
        require(self.module.code == _parsable(lines), "libcst does not reproduce the file")
        self._ranges = MetadataWrapper(self.module, unsafe_skip_copy=True).resolve(PositionProvider)
        self._children: dict[cst.CSTNode, list[cst.CSTNode]] = {}
        self._parents: dict[cst.CSTNode, cst.CSTNode] = {}
        pending: list[cst.CSTNode] = [self.module]
        while pending:
            node = pending.pop()
            children = self._children[node] = list(node.children)
            self._parents.update(dict.fromkeys(children, node))
            pending += children

    def parent(self, node: cst.CSTNode) -> cst.CSTNode:
        return self._parents.get(node, self.module)

    def lineage(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """The node, then its ancestors."""
        yield node
        while node is not self.module:
            node = self._parents[node]
            yield node

    def enclosing(self, node: cst.CSTNode, kind: type[Node]) -> Node:
        return expect(next((each for each in self.lineage(node) if isinstance(each, kind)), None), kind)

    def within(self, root: cst.CSTNode, kind: type[Node]) -> list[Node]:
        """The nodes of that kind under `root`, itself included, in source order."""
        found, pending = [], [root]
        while pending:
            node = pending.pop()
            if isinstance(node, kind):
                found.append(node)
            pending += reversed(self._children[node])
        return found

    def contains(self, outer: cst.CSTNode, inner: cst.CSTNode) -> bool:
        return outer in self.lineage(inner)

    def scope(self, node: cst.CSTNode) -> cst.CSTNode:
        """The function, class or module whose names the node uses."""
        kinds = (cst.FunctionDef, cst.ClassDef, cst.Module)
        return next(each for each in self.lineage(self.parent(node)) if isinstance(each, kinds))

    def statement(self, node: cst.CSTNode) -> cst.CSTNode:
        """The innermost statement or decorator around the node."""
        return next((each for each in self.lineage(node) if isinstance(each, _STATEMENTS)), self.module)

    def start(self, node: cst.CSTNode) -> int:
        """Where the node begins, with its own parentheses."""
        position = self._ranges[(getattr(node, "lpar", None) or [node])[0] if _is_expression(node) else node].start
        return self._offset(position.line, position.column)

    def end(self, node: cst.CSTNode) -> int:
        position = self._ranges[(getattr(node, "rpar", None) or [node])[-1] if _is_expression(node) else node].end
        return self._offset(position.line, position.column)

    def line_start(self, offset: int) -> int:
        return self.text.rfind("\n", 0, offset) + 1

    def line_end(self, offset: int) -> int:
        """One past the newline."""
        return self.text.index("\n", offset) + 1

    def code(self, node: cst.CSTNode) -> str:
        return self.text[self.start(node) : self.end(node)]

    def replace(self, node: cst.CSTNode, text: str) -> Splice:
        return Splice(self.start(node), self.end(node), text)

    def before(self, node: cst.CSTNode, text: str) -> Splice:
        return Splice(self.start(node), self.start(node), text)

    def after(self, node: cst.CSTNode, text: str) -> Splice:
        return Splice(self.end(node), self.end(node), text)

    def find(self, place: Place) -> cst.CSTNode:
        """The smallest expression or statement that covers the place.

        Covering, not equal: Python starts the span of a method call at the method's name if that is on a later line.
        """
        last = place.end_line or place.line
        require(1 <= place.line <= last <= len(self.lines), "the place is outside the file")
        kinds: tuple[type[cst.CSTNode], ...] = _STATEMENTS
        if place.column is None or place.end_column is None:
            line = self.lines[place.line - 1]
            require(line.strip() and not line.lstrip().startswith("#"), "no code on the line")
            start = self._starts[place.line - 1] + len(line) - len(line.lstrip())
            end = start + 1
        else:
            kinds += (cst.BaseExpression,)
            start = self._starts[place.line - 1] + place.column - 1
            end = self._starts[last - 1] + place.end_column - 1
        # Children come after their parents in this table, so the first hit from the back is the innermost.
        for node in reversed(self._children):
            if isinstance(node, kinds) and self.start(node) <= start and end <= self.end(node):
                shares_line = getattr(node, "semicolon", cst.MaybeSentinel.DEFAULT) is not cst.MaybeSentinel.DEFAULT
                require(place.column is not None or not shares_line, "several statements on the line")
                return node
        raise Declined("no code at the place")

    def _offset(self, line: int, column: int) -> int:
        return self._starts[line - 1] + column + (_page_break(self.lines[line - 1]) if line <= len(self.lines) else 0)


def parse(lines: tuple[str, ...]) -> cst.Module:
    try:
        return cst.parse_module(_parsable(lines))
    except (cst.ParserSyntaxError, cst.CSTValidationError) as error:
        raise Declined("not valid Python") from error


def _is_expression(node: cst.CSTNode) -> bool:
    return isinstance(node, cst.BaseExpression)


def _page_break(line: str) -> int:
    """The length of a leading form feed, which Python skips and libcst drops."""
    return line.rfind("\f", 0, len(line) - len(line.lstrip())) + 1


def _parsable(lines: tuple[str, ...]) -> str:
    return "".join(line[_page_break(line) :] + "\n" for line in lines)
