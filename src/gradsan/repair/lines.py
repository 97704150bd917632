"""Where lines are once changes are made."""

import os
from collections.abc import Sequence

from gradsan.findings.model import Change, Place

# A real path and a line's number.
Line = tuple[str, int]


def line_of(place: Place, changes: Sequence[Change] = ()) -> Line:
    """A changed line stands for the start of its change."""
    path, line = os.path.realpath(place.file), place.line
    for change in changes:
        if os.path.realpath(change.file) == path and change.line <= place.line:
            is_inside = place.line < change.line + len(change.old)
            line += change.line - place.line if is_inside else len(change.new) - len(change.old)
    return path, line


def edited_lines(changes: Sequence[Change]) -> set[Line]:
    lines, shift = set(), 0
    for change in changes:
        lines |= {(os.path.realpath(change.file), change.line + shift + at) for at in range(len(change.new))}
        shift += len(change.new) - len(change.old)
    return lines
