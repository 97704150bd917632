"""From a remedy to changed lines. Pure: the caller supplies the sources."""

from collections.abc import Callable, Iterator
from functools import lru_cache

from gradsan.findings.model import Change, Place, Remedy
from gradsan.repair.edits import EDITS
from gradsan.repair.edits.request import Request
from gradsan.repair.source import SourceError, SourceFile
from gradsan.repair.tree import Declined, Splice, Tree, require
from gradsan.repair.validity import require_valid

# Findings mostly concern few files, and parsing is nearly all of the cost.
_tree_of = lru_cache(maxsize=16)(Tree)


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
    return _changes(file, source, EDITS[remedy.edit], remedy.places, tuple(remedy.options.items()))


# A finding is completed when it is first shown, and again for the report.
@lru_cache(maxsize=1024)
def _changes(
    file: str,
    source: SourceFile,
    edit: Callable[[Request], list[Splice]],
    places: tuple[Place, ...],
    options: tuple[tuple[str, str], ...],
) -> tuple[Change, ...] | None:
    try:
        tree = _tree_of(file, source.lines)
        changes = tuple(_to_changes(file, tree, edit(Request(tree, tuple(map(tree.find, places)), dict(options)))))
        require_valid(tree, changes)
        source.apply(changes)  # the file's encoding may lack a character
    except (Declined, SourceError, RecursionError):  # libcst recurses over long expressions
        return None
    return changes or None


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
