"""Leaves the function mode out of the mode stack that `torch._C` shows.

The mode comes and goes with the tiers. Code that checks that it leaves the stack as it found it, as PyTorch's
`TestCase` does after each test, would take that for its own leak.
"""

from collections.abc import Callable
from typing import Any

from gradsan.probe import private, private_compiler
from gradsan.probe.hooks.mode import Mode, Modes
from gradsan.probe.python.patches import Patches


class ModeStack:
    subject = "the mode stack"

    def __init__(self, modes: Modes, patches: Patches) -> None:
        self._modes, self._patches = modes, patches

    def install(self) -> None:
        # First, so that its module binds the real functions: it pops modes with one that is never wrapped.
        self._patches.intercept(private.resolve(private.DEVICE_MODE), "__exit__", self._unset_device)
        for name in private.MODE_STACK_FUNCTIONS:
            self._patches.intercept(private.EXTENSION, name, without_own_modes)
        self._patches.when_imported(private_compiler.UTILITIES, self.subject, self._cover_copies)

    def _unset_device(self, original: Any, args: Any, kwargs: Any) -> Any:
        """It must find itself at the bottom, where our mode went if the tier changed while it handled a call."""
        mode = self._modes.current
        mode.pause()
        try:
            return original(*args, **kwargs)
        finally:
            mode.resume()

    def _cover_copies(self, module: Any) -> None:
        """The compiler has imported some of the functions by name, and mixes them with the others."""
        for name, original in private.MODE_STACK_FUNCTIONS.items():
            if name in vars(module):
                setattr(module, name, original)
                self._patches.intercept(module, name, without_own_modes)


def without_own_modes(original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Make the call with only the program's modes on the stack. It may pop one of them."""
    modes = private.mode_stack()
    own = [(at, mode) for at, mode in enumerate(modes) if isinstance(mode, Mode)]
    if not own:
        return original(*args, **kwargs)
    private.set_mode_stack([mode for mode in modes if not isinstance(mode, Mode)])
    try:
        return original(*args, **kwargs)
    finally:
        modes = private.mode_stack()
        for at, mode in own:
            modes.insert(at, mode)
        private.set_mode_stack(modes)
