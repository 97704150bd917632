"""Taking code out of a statement while its line breaks and comments stay.

A break goes only with a line that would be left with no more than closing brackets.
"""

import libcst as cst

from gradsan.repair.tree import Span, Splice, Tree


def between(tree: Tree, node: cst.CSTNode, start: int, end: int) -> str:
    """What stays of a part of the node's statement: its comments, and its last line break with the margin after it."""
    last = tree.line_start(end)
    if last <= start:
        return ""
    kept = ""
    for comment in tree.within(tree.statement(node), cst.Comment):
        if start <= tree.start(comment) < end:
            before = tree.text[tree.line_start(tree.start(comment)) : tree.start(comment)]
            kept += f"{_margin(before) if kept else '  '}{comment.value}\n"
    return (kept or (" \\\n" if tree.text.endswith("\\\n", 0, last) else "\n")) + _margin(tree.text[last:end])


def erase(tree: Tree, node: cst.CSTNode, start: int, end: int) -> Splice:
    """Remove a tail such as `.detach()` or `, None`, from the end of the code before it."""
    kept, rest = between(tree, node, start, end), tree.text[end : tree.line_end(end)]
    if "#" not in kept:
        return Splice(start, end, "" if rest.lstrip(")]},: \t")[0] in "\\\n#" else kept)
    return Splice(start, end, kept if rest.strip() else kept.rstrip())


def drop_entries(tree: Tree, node: cst.CSTNode, entries: list[Span], first: int, last: int) -> Splice:
    """Remove a run of the entries between commas, such as a call's arguments."""
    start, end = entries[first].start, entries[last].end
    head, rest = tree.text[tree.line_start(start) : start], tree.text[end : tree.line_end(end)].lstrip(", \t")
    inner = between(tree, node, start, end)
    if head.isspace() and rest[0] in "#\n":
        kept = [line.strip() for line in (*inner.split("\n"), rest) if "#" in line]
        return Splice(start - len(head), tree.line_end(end), "".join(f"{head}{line}\n" for line in kept))
    if following := entries[last + 1 : last + 2]:
        kept_break = between(tree, node, start, following[0].start)
        if first == 0 or not kept_break:
            return Splice(start, following[0].start, kept_break)
    if first == 0:
        has_comma = tree.text[end:].lstrip(" \t").startswith(",")
        return Splice(start, tree.text.index(",", end) + 1 if has_comma else end, inner * ("#" in inner))
    return erase(tree, node, entries[first - 1].end, end)


def _margin(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]
