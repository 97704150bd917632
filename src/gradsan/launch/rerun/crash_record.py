"""Writes down the exception that ends a rerun, so that `fix` can tell whether an edit caused it."""

import dis
import json
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType, ModuleType, TracebackType

_LONGEST_MESSAGE = 200
_NOT_THE_USER = sys.stdlib_module_names | {"torch", "gradsan"}


def record_crash(
    folder: str,
    started_in: str,
    show: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    trace: TracebackType | None,
) -> None:
    """An `excepthook` in front of `show`. Only the first crash is kept: those of other processes follow from it."""
    try:
        with suppress(OSError), open(os.path.join(folder, "crash.json"), "x", encoding="ascii") as file:
            json.dump(_describe(error, started_in), file)
    finally:
        show(kind, error, trace)


def _describe(error: BaseException, started_in: str) -> dict[str, object]:
    frames = [
        {"file": os.path.relpath(frame.f_code.co_filename, started_in), "line": line, "function": frame.f_code.co_name}
        for frame, line in traceback.walk_tb(error.__traceback__)
        if _is_users(frame)
    ]
    owner = error.obj if isinstance(error, AttributeError) else None
    has_class = isinstance(error, AttributeError) and not isinstance(owner, ModuleType)
    return {
        "kinds": [each.__name__ for each in type(error).__mro__],
        "message": str(error).strip().partition("\n")[0][:_LONGEST_MESSAGE],
        "frames": frames,
        "name": (error.name or "") if isinstance(error, AttributeError | NameError) else "",
        "package": type(owner).__module__.partition(".")[0] if has_class else "",
        "is_deliberate": _is_deliberate(error.__traceback__),
    }


def _is_users(frame: FrameType) -> bool:
    folders = frame.f_code.co_filename.split(os.sep)
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package not in _NOT_THE_USER and {"site-packages", "dist-packages"}.isdisjoint(folders)


def _is_deliberate(trace: TracebackType | None) -> bool:
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    if trace is None or not _is_users(trace.tb_frame):
        return False
    return dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
