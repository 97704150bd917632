"""Keeps the function mode out of places where its presence would change the program, and in every thread."""

import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from gradsan.probe import private
from gradsan.probe.hooks.mode import Mode

if TYPE_CHECKING:
    from gradsan.probe.core import Probe


class Transparency:
    def __init__(self, probe: "Probe") -> None:
        self._probe = probe

    def install(self) -> None:
        probe = self._probe
        # Attention layers ask this before they take their fast path, whose output differs.
        probe.patches.intercept(torch.overrides, "has_torch_function", self._has_torch_function)
        probe.patches.intercept(threading.Thread, private.THREAD_ENTRY, self._run_thread)
        probe.hook_module("torch._dynamo.eval_frame", "compiled regions", self._step_out_of_compiled_code)
        probe.hook_module("torch.jit._script", "TorchScript", self._notice_scripts)
        private.keep_from_compiler(Mode.__torch_function__, callees_too=True)

    def _has_torch_function(self, original: Any, args: Any, kwargs: Any) -> Any:
        modes = private.mode_stack()
        if not modes:
            return original(*args, **kwargs)
        private.set_mode_stack([mode for mode in modes if not isinstance(mode, Mode)])
        try:
            return original(*args, **kwargs)
        finally:
            private.set_mode_stack(modes)

    def _run_thread(self, original: Any, args: Any, kwargs: Any) -> Any:
        mode = self._probe.mode
        mode.sync()
        try:
            return original(*args, **kwargs)
        finally:
            # A mode left in a dying thread's state would be freed without the interpreter's lock.
            mode.pause()

    def _step_out_of_compiled_code(self, frames: Any) -> None:
        """Compiled code is guarded on the mode stack, so it must always find the stack without us."""
        probe = self._probe

        def enter() -> Callable[[], None]:
            if private.AFTER_COMPILING in private.missing:
                probe.stop()
            if not probe.patches.is_active:
                return lambda: None
            probe.listener.unseen("compiled regions")
            mode = probe.mode
            mode.pause()
            come_back = probe.light.step_aside()
            probe.patches.show_originals(True)

            def leave() -> None:
                come_back()
                probe.patches.show_originals(False)
                mode.resume()

            return leave

        try:
            probe.patches.replace(*private.compiled_call_hooks(frames, enter))
        except private.Missing as api:
            probe.lacks(str(api), private.AFTER_COMPILING)
            probe.patches.intercept(torch, "compile", self._give_way)

    def _give_way(self, original: Any, args: Any, kwargs: Any) -> Any:
        """With no way to stay out of compiled code, only leaving keeps the program as it is."""
        self._probe.stop()
        return original(*args, **kwargs)

    def _notice_scripts(self, scripts: Any) -> None:
        self._probe.patches.intercept(scripts.ScriptModule, "__init__", self._build_script)

    def _build_script(self, original: Any, args: Any, kwargs: Any) -> None:
        self._probe.listener.unseen("TorchScript")
        original(*args, **kwargs)


def is_forked_loader_worker() -> bool:
    """Whether this freshly forked process is about to be a DataLoader worker."""
    frame: Any = sys._getframe()
    while frame is not None and not frame.f_code.co_filename.endswith(os.path.join("utils", "data", "dataloader.py")):
        frame = frame.f_back
    return frame is not None
