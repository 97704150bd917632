"""Lets a program in an overlay rename what it could rename outside.

An overlay answers "cross-device" for a move to another overlay, and in a user namespace for a folder that it did not
make. This only keeps the program working: the files are safe without it. Like `hook`, it is loaded by path at start-up.
"""

import errno
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install() -> None:
    for name in ("rename", "replace"):
        setattr(os, name, _or_by_copy(getattr(os, name)))


def _or_by_copy(rename: "Any") -> "Any":
    def renaming(src: "Any", dst: "Any", **folders: "Any") -> None:
        try:
            return rename(src, dst, **folders)  # type: ignore[no-any-return]
        except OSError as error:
            if error.errno != errno.EXDEV or folders:
                raise
        import shutil

        source, target = (os.fsdecode(path).rstrip("/") for path in (src, dst))
        is_folder = os.path.isdir(source) and not os.path.islink(source)
        draft = os.path.join(os.path.dirname(target), f".gradsan-{os.urandom(8).hex()}")
        remove = shutil.rmtree if is_folder else os.remove
        if is_folder:
            shutil.copytree(source, draft, symlinks=True)
        else:
            shutil.copy2(source, draft, follow_symlinks=False)
        try:
            rename(draft, target)
        except OSError:
            remove(draft)
            raise
        remove(source)

    return renaming
