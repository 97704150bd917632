"""Keeps gradsan's own faults, and the private APIs that PyTorch lacks, from reaching the program."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch

from gradsan.common import debug
from gradsan.probe import private
from gradsan.probe.listener import Listener

T = TypeVar("T")
_said: set[str] = set()


def say_missing(api: str, loss: str) -> str:
    """Say it once in a process, however many watches start. Returns the words for the summary."""
    if loss not in _said and sys.stderr is not None:
        _said.add(loss)
        with suppress(OSError, ValueError):
            sys.stderr.write(f"gradsan: PyTorch {torch.__version__} lacks {api}; switched off: {loss}\n")
    return f"{loss} (PyTorch lacks {api})"


class Guard:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._broken: set[str] = set()
        private.keep_from_compiler(Guard.run, callees_too=True)

    def run(self, action: Callable[..., T], *args: Any) -> T | None:
        """Run a piece of our own work, unseen by any mode. If it fails, it is not tried again."""
        if action.__qualname__ in self._broken:
            return None
        try:
            with private.without_overrides():
                return action(*args)
        except Exception as fault:
            self.give_up(action.__qualname__, fault, action.__module__)
            return None

    def give_up(self, part: str, fault: Exception, module: str = "") -> bool:
        """Returns whether the part is off now. Near the recursion limit any call can fail, so that does not count."""
        if isinstance(fault, RecursionError):
            with suppress(RecursionError):
                debug.log(f"skipped {part} once, at the recursion limit")
            return False
        self._broken.add(part)
        self._listener.broke(part, fault, module)
        return True

    def install(self, part: str, action: Callable[..., None], *args: Any) -> None:
        try:
            action(*args)
        except private.Missing as api:
            self.go_without(str(api), f"checks of {part}")
        except Exception as fault:
            self.give_up(part, fault, action.__module__)

    def go_without(self, api: str, loss: str) -> None:
        self._listener.unseen(say_missing(api, loss))
