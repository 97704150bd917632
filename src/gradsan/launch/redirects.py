"""In a rerun for `gradsan fix`, lays stand-ins over files: edited sources, and checkpoints that the rerun writes.

A file's stand-in lies in the folder GRADSAN_STAND_INS, under a hash of its real path, so all processes agree on it.
Like `hook`, this is loaded by path at start-up.
"""

import builtins
import io
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".safetensors", ".pkl")
_STARTED = time.time()
_stat, _open = os.stat, io.open


def stand_in_path(folder: str, path: "Any") -> str:
    from _blake2 import blake2b

    real = os.fsencode(os.path.realpath(path))
    name = blake2b(real, digest_size=12).hexdigest()
    # PyTorch names an archive after its file.
    return os.path.join(folder, f"{name}-{os.path.basename(os.fsdecode(real))[-100:]}")


def _exists(path: "Any") -> bool:
    try:
        _stat(path)
    except (OSError, ValueError):
        return False
    return True


def _is_new(path: "Any", folder: int | None) -> bool:
    """Whether a file was made since this process started. One that is missing counts as old, and is left alone."""
    try:
        return _stat(path, dir_fd=folder).st_ctime >= _STARTED
    except OSError:
        return False


def _is_path(thing: "Any") -> bool:
    return isinstance(thing, str | bytes | os.PathLike)


class Redirects:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._project = os.path.join(os.path.realpath(os.getcwd()), "")
        self._temporary = os.path.join(os.path.realpath(os.environ.get("TMPDIR") or "/tmp"), "")

    def to_read(self, path: "Any") -> "Any":
        stand_in = stand_in_path(self._folder, path) if _is_path(path) and "\0" not in os.fsdecode(path) else None
        return stand_in if stand_in and _exists(stand_in) else path

    def to_write(self, path: "Any", *, is_checkpoint: bool = False) -> "Any":
        """Binary files that are, or look like, the user's checkpoints."""
        if not _is_path(path):
            return path
        real = os.fsdecode(os.path.realpath(path))
        is_own, exists = real.startswith(self._project), os.path.isfile(real)
        is_scratch = real.startswith(self._folder) or (real.startswith(self._temporary) and not is_own and not exists)
        is_cached = f"{os.sep}.cache{os.sep}" in real and not is_checkpoint
        is_precious = is_checkpoint or real.endswith(_CHECKPOINTS) or (is_own and exists)
        return (
            stand_in_path(self._folder, path) if is_precious and not (is_scratch or is_cached) else self.to_read(path)
        )

    def install(self) -> None:
        from importlib.machinery import SourceFileLoader

        replace, remove, get_code = os.replace, os.remove, SourceFileLoader.get_code

        def open_(file: "Any", mode: str = "r", *args: "Any", **kwargs: "Any") -> "Any":
            is_saving = "b" in mode and ("w" in mode or "x" in mode)
            return _open(self.to_write(file) if is_saving else self.to_read(file), mode, *args, **kwargs)

        def following(function: "Any") -> "Any":
            def redirected(path: "Any", *args: "Any", **kwargs: "Any") -> "Any":
                return function(self.to_read(path) if kwargs.get("dir_fd") is None else path, *args, **kwargs)

            return redirected

        def replace_(source: "Any", target: "Any", **kwargs: "Any") -> None:
            moved, kept = self.to_read(source), self.to_write(target)
            if kwargs or (moved is source and kept is target) or os.path.isdir(source):
                return replace(source, target, **kwargs)
            import shutil

            # A copy, since the source may be the user's last checkpoint on its way to a backup name.
            shutil.copyfile(moved, stand_in_path(self._folder, target))
            return remove_(source)

        def remove_(path: "Any", **kwargs: "Any") -> None:
            if kwargs.get("dir_fd") is None and self.to_read(path) is not path:
                remove(self.to_read(path))
            elif not os.fsdecode(path).endswith(_CHECKPOINTS) or _is_new(path, kwargs.get("dir_fd")):
                remove(path, **kwargs)

        def get_code_(loader: "Any", name: str) -> "Any":
            path = loader.get_filename(name)
            return get_code(loader, name) if self.to_read(path) is path else self._compiled(path)

        patches: Any = [
            (builtins, "open", open_),
            (io, "open", open_),
            (io, "open_code", lambda path: open_(path, "rb")),
            *((os, name, following(getattr(os, name))) for name in ("stat", "chmod", "utime")),
            (os, "replace", replace_),
            (os, "rename", replace_),
            (os, "remove", remove_),
            (os, "unlink", remove_),
            (SourceFileLoader, "get_code", get_code_),
        ]
        for owner, name, replacement in patches:
            setattr(owner, name, replacement)
        sys.addaudithook(self._audit)

    def _compiled(self, path: str) -> "Any":
        with _open(self.to_read(path), "rb") as file:
            return compile(file.read(), path, "exec", dont_inherit=True)

    def _audit(self, event: str, args: "Any") -> None:
        """The interpreter reads the main script in C, so the edited one is run here in its stead."""
        if event == "cpython.run_file" and self.to_read(args[0]) is not args[0]:
            space = vars(sys.modules["__main__"])
            space.update(__file__=args[0], __cached__=None)
            exec(self._compiled(args[0]), space)
            raise SystemExit(0)


def install() -> None:
    Redirects(os.environ["GRADSAN_STAND_INS"]).install()
