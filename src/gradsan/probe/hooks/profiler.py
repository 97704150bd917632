"""Keeps the operators that gradsan runs out of the program's profiles."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradsan.probe import private
from gradsan.probe.python.patches import Patches

_without_overrides = private.without_overrides


class _Hiding(threading.local):
    # PyTorch has no way to ask whether a thread's operators are recorded.
    is_on = False


class Profiler:
    """All of gradsan's work runs under `without_overrides`. That is replaced only during a profile."""

    subject = "profiled code"

    def __init__(self, patches: Patches) -> None:
        self._patches, self._hiding = patches, _Hiding()

    def install(self) -> None:
        profiler = torch.autograd.profiler
        self._record = private.require(torch.autograd, private.RECORD_OPERATORS)
        self._patches.intercept(profiler, private.PROFILE_START, self._start)
        self._patches.intercept(profiler, private.PROFILE_STOP, self._stop)
        self._patches.on_undo(lambda: self._hide(False))
        self._hide(private.require(profiler, private.IS_PROFILING))

    def _start(self, original: Any, args: Any, kwargs: Any) -> Any:
        self._hide(True)
        return original(*args, **kwargs)

    def _stop(self, original: Any, args: Any, kwargs: Any) -> Any:
        self._hide(False)
        return original(*args, **kwargs)

    def _hide(self, is_wanted: bool) -> None:
        private.without_overrides = self._unprofiled if is_wanted else _without_overrides

    @contextmanager
    def _unprofiled(self) -> Iterator[None]:
        was_on, self._hiding.is_on = self._hiding.is_on, True
        self._record(False)
        try:
            with _without_overrides():
                yield
        finally:
            self._hiding.is_on = was_on
            self._record(not was_on)
