"""The log that `GRADSAN_DEBUG=FILE` asks for: what gradsan decided, and each fault of its own that it swallowed."""

import os
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress

from gradsan.common.errors import InputError

_path = ""


def start(environment: Mapping[str, str] = os.environ) -> str:
    """Returns the log's absolute path, or "" if none is asked for. The program may change its folder later."""
    global _path
    asked = environment.get("GRADSAN_DEBUG", "")
    try:
        if asked:
            open(asked, "ab").close()
    except OSError as error:
        raise InputError(f"GRADSAN_DEBUG: cannot write {asked}: {error.strerror}") from None
    _path = asked and os.path.abspath(asked)
    return _path


def log(message: str) -> None:
    if _path:
        # One write keeps the lines of several processes apart.
        with suppress(OSError), open(_path, "ab", buffering=0) as file:
            file.write(f"{time.strftime('%H:%M:%S')} [{os.getpid()}] {message}\n".encode(errors="backslashreplace"))


def swallow(part: str, fault: BaseException) -> None:
    """Log a fault of gradsan's own, so that the program can go on. Under gradsan's tests, raise it."""
    log(f"internal error in {part}\n{''.join(traceback.format_exception(fault)).rstrip()}")
    if os.environ.get("GRADSAN_STRICT") == "1":
        raise fault
