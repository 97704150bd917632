"""What a rerun is started with, whichever way its files are kept apart."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

# A file larger than this is data, and is not copied ahead of a rerun.
SMALL_FILE = 8 << 20
# So is a folder with this many entries below it, or else it is an environment.
SMALL_TREE = 2000
MOST_BYTES = 64 << 20
MOST_ENTRIES = 20_000


@dataclass(frozen=True)
class View:
    command: list[str]
    env: dict[str, str]
    cwd: str
    # To be called in the new process, before the program starts.
    enter: Callable[[], None] | None
    # What the program's paths have in front of the user's.
    prefix: str = ""


@contextmanager
def scratch_folder() -> Iterator[str]:
    """Holds all that a rerun writes. The supervisor reads what goes into its subfolder `results`."""
    # Not TemporaryDirectory: before Python 3.11.8, its clean-up may change the mode of a link's target.
    folder = os.path.realpath(tempfile.mkdtemp(prefix="gradsan-fix-"))
    try:
        os.mkdir(results_in(folder))
        yield folder
    finally:
        for parent, names, _ in os.walk(folder):
            for path in (os.path.join(parent, name) for name in names):
                if not os.path.islink(path):
                    with suppress(OSError):
                        os.chmod(path, 0o700)
        shutil.rmtree(folder, ignore_errors=True)


def results_in(scratch: str) -> str:
    return os.path.join(scratch, "results")


def shared_paths(scratch: str) -> list[str]:
    """Where gradsan's own writes have to get through."""
    return [results_in(scratch), *map(os.path.realpath, filter(None, [os.environ.get("GRADSAN_DEBUG")]))]


def path_in(argument: str) -> str:
    """The part of a command-line argument that may be a path, as in `--out=PATH`."""
    return argument if os.path.isabs(argument) else argument.partition("=")[2] or argument


def entries_below(folder: str, most: int) -> list[os.DirEntry[str]]:
    """Up to `most` of them, nearest first, without following links."""
    found: list[os.DirEntry[str]] = []
    folders = [folder]
    for each in folders:
        with suppress(OSError), os.scandir(each) as entries:
            for entry in entries:
                if len(found) == most:
                    return found
                found.append(entry)
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
    return found


def listed(paths: Sequence[str], folder: str) -> str:
    """The first few, as the user would type them in `folder`."""
    names = [path.removeprefix(os.path.join(folder, "")) for path in paths[:4]]
    return ", ".join(names) + f" and {len(paths) - len(names):,} more" * (len(paths) > len(names))
