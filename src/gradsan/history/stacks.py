"""Where in the program something happened."""

from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any


@dataclass(eq=False, slots=True)
class StackEntry:
    """One expression in one frame. There is one entry for each, so they compare by identity."""

    code: CodeType
    offset: int
    line: int
    package: str
    is_user: bool
    # Makes a call appear to come from this line, so that PyTorch's warnings keep their place.
    relay: Callable[..., Any] | None = None
    # Taken from the same place in an earlier step, not observed in this one.
    is_inferred: bool = False


# The user's frames, innermost first.
Stack = tuple[StackEntry, ...]
