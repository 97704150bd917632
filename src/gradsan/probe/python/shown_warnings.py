"""Keeps a warning from showing twice: once through a relay, and once from its own line."""

import builtins
import sys
from types import FrameType
from typing import Any

_REGISTRY = "__warningregistry__"


class ShownWarnings:
    """Python notes the warnings that a module has shown in its globals, and a relay has globals of its own.

    The module's note is made only with its first warning. Adding one sooner could break a loop over `globals()`.
    """

    def __init__(self) -> None:
        # By module name and file. Not the caller's own globals: holding those would keep its tensors alive.
        self._spaces: dict[tuple[str, str], dict[str, Any]] = {}

    def globals_for(self, frame: FrameType) -> dict[str, Any]:
        """The globals for the relays of this frame's file."""
        name = str(frame.f_globals.get("__name__", "<string>"))
        # PyTorch's C++ imports modules through the calling frame's builtins.
        space = self._spaces.setdefault((name, frame.f_code.co_filename), {"__name__": name, "__builtins__": builtins})
        if _REGISTRY in frame.f_globals:
            _share(space, frame.f_globals)
        return space

    def share(self) -> None:
        """Call this when calls start or stop going through relays."""
        for (name, file), space in list(self._spaces.items()):
            theirs = getattr(sys.modules.get(name), "__dict__", {})
            if theirs.get("__file__") == file:
                _share(space, theirs)


def _share(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    if _REGISTRY in ours:
        shown = theirs.setdefault(_REGISTRY, ours[_REGISTRY])
        # A change of the warning filters makes the notes from before it void.
        if shown.get("version", -1) < ours[_REGISTRY].get("version", -1):
            shown.clear()
        if shown.get("version") in (None, ours[_REGISTRY].get("version")):
            shown.update(ours[_REGISTRY])
    if _REGISTRY in theirs:
        ours[_REGISTRY] = theirs[_REGISTRY]
