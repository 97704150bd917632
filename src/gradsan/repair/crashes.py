"""Whose fault it is when an edited program stops on an error that is not autograd's."""

import ast
import re
from collections.abc import Iterable, Sequence

from gradsan.findings.model import Change
from gradsan.repair.lines import edited_lines
from gradsan.repair.traces import Crash
from gradsan.repair.workspace import Workspace
from gradsan.source.files import parsed
from gradsan.source.syntax import smallest_around

# Edits make and convert objects of these packages, so that an attribute of one may be missing because of them.
_EDITED_TYPES = frozenset({"builtins", "torch", "numpy"})
_NUMBERS = re.compile(r"0x[0-9a-f]+|\d+")


def is_in_edit(crash: Crash, changes: Sequence[Change]) -> bool:
    lines = edited_lines(changes)
    return any(frame.line == line and frame.is_in(path) for frame in crash.frames for path, line in lines)


def is_beyond_edits(crash: Crash, changes: Sequence[Change]) -> bool:
    """A missing file or module; or a missing name or attribute that the edit has nothing to do with."""
    if not {"ImportError", "OSError"}.isdisjoint(crash.kinds):
        return True
    words = {word for change in changes for line in (*change.old, *change.new) for word in re.findall(r"\w+", line)}
    return bool(crash.name) and crash.name not in words and crash.package not in _EDITED_TYPES


def are_alike(ours: Crash, theirs: Crash | None) -> bool:
    """Apart from line numbers, which edits move, and from the numbers in the message."""

    def gist(crash: Crash) -> object:
        return crash.kinds[0], _NUMBERS.sub("", crash.message), [(each.file, each.function) for each in crash.frames]

    return theirs is not None and gist(ours) == gist(theirs)


def may_follow_from_skipping(crash: Crash) -> bool:
    """Whether leaving out a backward could cause it as well: a `.grad` is None, or the program checks its progress."""
    return crash.is_deliberate or "NoneType" in crash.message


def skipping(crash: Crash, workspace: Workspace, files: Iterable[str]) -> Workspace | None:
    """The program made to go on past the statement that raised, to see what else it runs into with no repair."""
    frame = crash.frames[-1] if crash.frames else None
    path = next((each for each in files if frame and frame.is_in(each)), None)
    source = workspace.read(path) if path else None
    file = parsed(path, "\n".join((*source.lines, ""))) if path and source else None
    if frame is None or file is None or not 0 < frame.line <= len(file.lines):
        return None
    line = file.lines[frame.line - 1]
    start = len(line) - len(line.lstrip())
    node: ast.AST | None = smallest_around(file.tree, (frame.line, start), (frame.line, start + 1))
    while node is not None and not isinstance(node, ast.stmt):
        node = file.parents.get(node)
    if node is None or hasattr(node, "body"):
        return None
    first, *rest = old = tuple(file.lines[node.lineno - 1 : node.end_lineno])
    margin = first[: len(first) - len(first.lstrip())]
    new = f"{margin}try: {first.lstrip()}", *rest, f"{margin}except Exception: pass"
    return workspace.changed([Change(file.name, node.lineno, old, new)])
