"""Whether changed lines leave valid Python with the same comments, judged from the code around them alone."""

import ast
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

from gradsan.common.muting import muted_warnings
from gradsan.findings.model import Change
from gradsan.repair.edits import layout
from gradsan.repair.tree import Declined, Tree, require
from gradsan.source.syntax import first_line


def require_valid(tree: Tree, changes: Sequence[Change]) -> None:
    old = list(tree.lines)
    for first, past in _idle_lines(tree, tree.module, changes):
        old[first - 1 : past - 1] = [""] * (past - first)
    new = list(old)
    for change in reversed(changes):
        new[change.line - 1 : change.line - 1 + len(change.old)] = change.new
    before, after = ("\n".join((*filter(None, lines), "")) for lines in (old, new))
    try:
        with muted_warnings():
            ast.parse(after)
    except (SyntaxError, ValueError) as error:
        raise Declined("not valid Python") from error
    require(Counter(layout.comments(after)) == Counter(layout.comments(before)), "a comment would be lost or doubled")


def _idle_lines(tree: Tree, node: ast.AST, changes: Sequence[Change]) -> Iterator[tuple[int, int]]:
    """The runs of statements that are neither changed, next to a change, nor at an end of their block."""
    for clause in (*getattr(node, "handlers", ()), *getattr(node, "cases", ())):
        yield from _idle_lines(tree, clause, changes)
    for block in filter(None, (getattr(node, name, None) for name in ("body", "orelse", "finalbody"))):
        kept = {0, len(block) - 1}
        for change in changes:
            low = bisect_left(block, change.line, key=first_line) - 1
            high = bisect_right(block, change.line + len(change.old), key=first_line) + 1
            kept.update(range(max(low, 0), min(high, len(block))))
        in_order = sorted(kept)
        for at, following in pairwise(in_order):
            # Lines are dropped whole, so the run must begin and end where a line does.
            run = block[at + 1 : following + 1]
            first, past = (
                next((each for each in way if layout.begins_line(tree, each)), None) for way in (run, run[::-1])
            )
            if first is not None and past is not None:
                yield first_line(first), first_line(past)
        for at in in_order:
            yield from _idle_lines(tree, block[at], changes)
