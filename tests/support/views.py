"""Each way of giving a rerun its own files, where this system allows it."""

import os
import socket
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from gradsan.launch.views import linux
from gradsan.launch.views.choice import choose
from gradsan.launch.views.overlay import Overlay


def require(way, folder):
    """Call this with GRADSAN_VIEW set to `way`."""
    if way.startswith("overlay") and not isinstance(choose(["true"], str(folder)).way, Overlay):
        pytest.skip("this system allows no overlay")
    if way == "copy" and not linux.can_refuse_writes():
        pytest.skip("this system has no Landlock")


def snapshot(folder):
    """Names, modes, times and bytes."""
    found = {}
    for path in (folder, *Path(folder).rglob("*")):
        status = os.lstat(path)
        content = os.readlink(path) if os.path.islink(path) else os.path.isfile(path) and Path(path).read_bytes()
        found[str(path)] = stat.filemode(status.st_mode), status.st_mtime_ns, status.st_nlink, content
    return found


@contextmanager
def listener():
    """A socket through which a rerun can reach the test, as it cannot through a file. Yields it and its path."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{folder}/socket")
        server.listen()
        server.settimeout(120)
        yield server, f"{folder}/socket"
