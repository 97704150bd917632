"""Puts the function mode into each new thread, and keeps it out of code that it would change."""

import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gradsan.probe import private
from gradsan.probe.hooks.light import Light
from gradsan.probe.hooks.mode import Modes
from gradsan.probe.hooks.mode_stack import without_own_modes
from gradsan.probe.part import Part


@dataclass(eq=False)
class ModeScope(Part):
    subject = "threads and compiled regions"
    light: Light
    modes: Modes

    def install(self) -> None:
        # Attention layers ask this before they take their fast path, whose output differs.
        self.patches.intercept(torch.overrides, "has_torch_function", without_own_modes)
        self.patches.when_imported(private.COMPILER_FRAMES, "compiled regions", self._step_out_of_compiled_code)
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

    def _step_out_of_compiled_code(self, frames: Any) -> None:
        """Compiled code is guarded on the mode stack, so it must always find the stack without us."""

        def enter() -> Callable[[], None]:
            if private.AFTER_COMPILING in private.missing:
                self.patches.undo()
            if not self.patches.is_active:
                return lambda: None
            self.outlet.unseen("compiled regions")
            mode = self.modes.current
            mode.pause()
            come_back = self.light.step_aside()
            self.patches.show_originals(True)

            def leave() -> None:
                come_back()
                self.patches.show_originals(False)
                mode.resume()

            return leave

        try:
            self.patches.replace(*private.compiled_call_hooks(frames, enter))
        except private.Missing as api:
            self.guard.go_without(str(api), private.AFTER_COMPILING)
            self.patches.intercept(torch, "compile", self._give_way)

    def _give_way(self, original: Any, args: Any, kwargs: Any) -> Any:
        """Stop watching, on a PyTorch where gradsan cannot stay out of compiled code."""
        self.patches.undo()
        return original(*args, **kwargs)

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
