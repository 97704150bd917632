"""Puts the function mode into each new thread, and keeps it out of code that it would change."""

import os
import sys
import threading
from dataclasses import dataclass
from typing import Any

import torch

from gradsan.probe import private
from gradsan.probe.hooks.mode import Modes
from gradsan.probe.hooks.mode_stack import without_own_modes
from gradsan.probe.part import Part


@dataclass(eq=False)
class ModeScope(Part):
    subject = "threads"
    modes: Modes

    def install(self) -> None:
        # Attention layers ask this before they take their fast path, whose output differs.
        self.patches.intercept(torch.overrides, "has_torch_function", without_own_modes)
        self.patches.when_imported(private.SCRIPTS, "TorchScript", self._notice_scripts)
        self.patches.intercept(threading.Thread, private.THREAD_ENTRY, self._run_thread)

    def _run_thread(self, original: Any, args: Any, kwargs: Any) -> Any:
        mode = self.modes.current
        mode.sync()
        try:
            return original(*args, **kwargs)
        finally:
            # A mode left in a dying thread's state would be freed without the interpreter's lock.
            mode.pause()

    def _notice_scripts(self, scripts: Any) -> None:
        self.patches.intercept(scripts.ScriptModule, "__init__", self._build_script)

    def _build_script(self, original: Any, args: Any, kwargs: Any) -> None:
        self.outlet.unseen("TorchScript")
        original(*args, **kwargs)


def is_forked_loader_worker() -> bool:
    """Whether this freshly forked process is about to be a DataLoader worker."""
    frame: Any = sys._getframe()
    while frame is not None and not frame.f_code.co_filename.endswith(os.path.join("utils", "data", "dataloader.py")):
        frame = frame.f_back
    return frame is not None
