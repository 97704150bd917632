"""Undoes the side effect of reading a running function's variables."""

import sys
from inspect import CO_OPTIMIZED
from types import FrameType

# The frame's, that of our variable, and the argument of `getrefcount`.
_OWN_REFERENCES = 3


def drop_copied_locals(frame: FrameType) -> None:
    """Before Python 3.13, `f_locals` leaves a copy in the frame, which keeps alive what the function deletes later."""
    code = frame.f_code
    # A debugger writes the copy back to the variables.
    if sys.version_info >= (3, 13) or not code.co_flags & CO_OPTIMIZED or sys.gettrace() is not None:
        return
    copy = frame.f_locals
    # The program gets the same dict from `locals()`, and may have kept it.
    if sys.getrefcount(copy) == _OWN_REFERENCES:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            copy.pop(name, None)
