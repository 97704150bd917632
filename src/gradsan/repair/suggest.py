"""Work out the `help:` edits of a finding from the files on disk."""

import linecache
import os
import sysconfig
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path

from gradsan.common import debug
from gradsan.common.collector import collector_paused
from gradsan.findings.model import Change, Finding, Remedy
from gradsan.repair.source import SourceError, SourceFile

Reader = Callable[[str], SourceFile | None]
# Each remedy reads its file anew, since it may have been saved meanwhile.
_decoded = lru_cache(maxsize=16)(SourceFile)


def with_changes(finding: Finding, read: Reader | None = None) -> Finding:
    """Set each remedy's `changes`, once. If any edit applies, drop the remedies whose edit does not."""
    for remedy in () if any(remedy.changes for remedy in finding.remedies) else finding.remedies:
        if remedy.edit:
            remedy.changes = _changes(remedy, read or read_source)
    if any(remedy.changes for remedy in finding.remedies):
        finding.remedies[:] = [remedy for remedy in finding.remedies if remedy.changes or not remedy.edit]
    return finding


def read_source(path: str) -> SourceFile | None:
    """The current source of one of the user's files or notebook cells."""
    try:
        if _is_installed(Path(path).resolve()):
            return None
        if os.path.isfile(path):
            return _decoded(Path(path).read_bytes())
        # An entry with no modification time was put there by a shell; others are copies of deleted files.
        entry = linecache.cache.get(path)
        if entry is not None and len(entry) == 4 and entry[1] is None:
            return SourceFile.from_text("".join(entry[2]))
    except (OSError, SourceError) as error:
        debug.log(f"no edits for {path}: {error}")
    return None


def _changes(remedy: Remedy, read: Reader) -> tuple[Change, ...]:
    try:
        with collector_paused():
            # Imported late: libcst is slow to load, and the watched program's environment may lack it.
            from gradsan.repair.changes import changes_for

            return changes_for(remedy, read) or ()
    except Exception as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name == "libcst"):
            debug.swallow(f"the edit {remedy.edit}", error)
        return ()


def _is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts) or path.is_relative_to(_standard_library())


@cache
def _standard_library() -> Path:
    return Path(sysconfig.get_path("stdlib")).resolve()
