"""Knows which modules are running."""

import sys
import threading
import weakref
from types import FrameType
from typing import Any

from gradsan.probe import private


class RunningModules(threading.local):
    def __init__(self) -> None:
        self._code = private.module_call_code()
        # While a call of a compiled graph is logged: the modules that were running when it was traced.
        self.inlined: tuple[weakref.ref[Any], ...] | None = None

    def now(self) -> list[Any]:
        """Innermost first. Empty if they are not known."""
        found = [module() for module in self.inlined or ()]
        frame: FrameType | None = sys._getframe()
        while frame is not None and self.inlined != ():
            if frame.f_code is self._code:
                found.append(frame.f_locals["self"])
            frame = frame.f_back
        return list({id(module): module for module in found if module is not None}.values())
