"""From a remedy to changed lines. Pure: the caller supplies the sources."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache

import libcst as cst
import libcst.matchers as m

from gradsan.findings.model import Change, Remedy
from gradsan.repair.edits import EDITS
from gradsan.repair.edits.request import Request
from gradsan.repair.source import SourceError, SourceFile
from gradsan.repair.tree import Declined, Splice, Tree, parse, require

# A finding's remedies mostly concern one file, and parsing is nearly all of the cost.
_tree_of = lru_cache(maxsize=4)(Tree)


def changes_for(remedy: Remedy, read: Callable[[str], SourceFile | None]) -> tuple[Change, ...] | None:
    """The remedy's edit in line order, or None if it does not apply safely.

    `read` gives a file's current source, or None for one that is missing or must not be edited.
    """
    files = {place.file for place in remedy.places}
    if remedy.edit not in EDITS or len(files) != 1:
        return None
    (file,) = files
    source = read(file)
    if source is None or not all(map(source.matches, remedy.places)):
        return None
    try:
        tree = _tree_of(source.lines)
        request = Request(tree, tuple(map(tree.find, remedy.places)), remedy.options)
        changes = tuple(_to_changes(file, tree, EDITS[remedy.edit](request)))
        edited = parse(SourceFile(source.apply(changes), source.encoding).lines)
        kept = Counter(comment.value for comment in tree.within(tree.module, cst.Comment))
        require(_comments(edited) == kept, "a comment would be lost or doubled")
    except (Declined, SourceError, RecursionError):  # libcst recurses over long expressions
        return None
    return changes or None


def _comments(module: cst.Module) -> Counter[str]:
    return Counter(cst.ensure_type(node, cst.Comment).value for node in m.findall(module, m.Comment()))


def _to_changes(file: str, tree: Tree, splices: list[Splice]) -> Iterator[Change]:
    for start, end, group in _by_lines(tree, splices):
        text, done = "", start
        for splice in group:
            require(splice.start >= done, "the edit overlaps itself")
            text += tree.text[done : splice.start] + splice.text
            done = splice.end
        old, new = tree.text[start:end].split("\n")[:-1], (text + tree.text[done:end]).split("\n")[:-1]
        line = tree.text.count("\n", 0, start) + 1
        while old and new and old[-1] == new[-1]:
            del old[-1], new[-1]
        while old and new and old[0] == new[0]:
            del old[0], new[0]
            line += 1
        if old or new:
            yield Change(file, line, tuple(old), tuple(new))


def _by_lines(tree: Tree, splices: list[Splice]) -> list[tuple[int, int, list[Splice]]]:
    """Group the splices that touch the same or adjacent lines, each group with the extent of those lines."""
    groups: list[tuple[int, int, list[Splice]]] = []
    for splice in sorted(splices, key=lambda splice: (splice.start, splice.end)):
        start = tree.line_start(splice.start)
        leaves = tree.text[start : splice.start] + splice.text
        whole_lines = splice.end == tree.line_start(splice.end) and leaves[-1:] in ("", "\n")
        end = splice.end if whole_lines else tree.line_end(splice.end)
        if groups and start <= groups[-1][1]:
            first, last, group = groups.pop()
            groups.append((first, max(last, end), [*group, splice]))
        else:
            groups.append((start, end, [splice]))
    return groups
