"""Runs a program as `forked.run_file` does, with its backward passes on the thread of `device_thread`."""

from pathlib import Path
from unittest import mock

import forked

_SOURCE = Path(__file__).with_name("device_thread.py")


def _child(*args):
    # The real engine has no Python frames. Under this name, the stand-in's are not the user's.
    exec(compile(_SOURCE.read_text(), "<device_thread>", "exec"), {"__name__": "device_thread"})
    forked._child(*args)


def run_on_device_thread(path, **options):
    with mock.patch.object(forked, "_child", _child):
        return forked.run_file(path, **options)
