"""Where a finding lies in a repository, in the terms of code scanning services."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from gradsan.findings.model import Finding, Place

# GitHub's line hash is a polynomial in 37 of the 100 UTF-16 units from the line's start, blanks aside.
_UNITS, _BASE, _END_OF_FILE = 100, 37, "\uffff"


def repository_root(folder: Path, findings: Iterable[Finding]) -> Path:
    """The repository around `folder`; failing that, the one around a finding; failing that, `folder`."""
    files = (finding.cause.file for finding in findings)
    for start in (str(folder), *filter(os.path.isabs, files)):
        real = Path(real_path(start))
        for each in (real, *real.parents):
            # A file in a worktree or a submodule, and a folder otherwise.
            if os.path.exists(each / ".git"):
                return each
    return folder


def real_path(file: str) -> str:
    try:
        return os.path.realpath(file)
    except ValueError:  # no file can have this name
        return file


def real_paths(findings: Iterable[Finding]) -> dict[str, str]:
    """The targets of the files that were reached through a symbolic link."""
    files = dict.fromkeys(file for finding in findings for file in _files_of(finding) if os.path.isabs(file))
    return {file: real for file in files if (real := real_path(file)) != file}


def _files_of(finding: Finding) -> Iterator[str]:
    yield finding.cause.file
    yield from (event.place.file for event in finding.events)
    yield from (change.file for remedy in finding.remedies for change in remedy.changes)


def line_hash(place: Place) -> str:
    """What GitHub's `upload-sarif` computes for the line. Empty unless the file still has the text that ran."""
    text = ""
    with suppress(OSError, ValueError):
        if place.source and os.path.isfile(place.file):
            text = Path(place.file).read_text("utf-8", "replace")
    lines = text.removeprefix("\ufeff").split("\n")
    if not text or place.line < 1 or tuple(lines[place.line - 1 : place.line]) != place.source[:1]:
        return ""
    windows = _windows(text)[: place.line]
    value = 0
    for unit in memoryview(windows[-1]).cast("H"):
        value = (value * _BASE + unit) % 2**64
    return f"{value:x}:{windows.count(windows[-1])}"


@lru_cache(maxsize=16)
def _windows(text: str) -> list[bytes]:
    """For each line, the units that its hash covers."""
    packed = text.replace(" ", "").replace("\t", "") + _END_OF_FILE + "\0" * _UNITS
    starts = [0, *(index + 1 for index, char in enumerate(packed) if char == "\n")]
    # This codec writes the machine's byte order, after a mark of two bytes.
    return [packed[start : start + _UNITS].encode("utf-16")[2 : 2 + 2 * _UNITS] for start in starts]
