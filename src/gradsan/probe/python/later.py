"""Runs an action once a frame has finished its current line."""

import sys
from collections.abc import Callable
from types import FrameType


def after_line(frame: FrameType, action: Callable[[], object]) -> None:
    """The frame must be a caller in this thread. Does nothing while a debugger or a coverage tool is tracing."""
    if sys.gettrace() is not None:
        return
    before = frame.f_trace

    def on_event(traced: FrameType, event: str, argument: object) -> None:
        sys.settrace(None)
        traced.f_trace = before
        action()

    frame.f_trace = on_event
    # A frame's own trace function is called only while the thread has one.
    sys.settrace(lambda *_: None)
