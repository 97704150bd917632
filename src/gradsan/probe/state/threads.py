"""Knows which thread trains which leaves.

PyTorch lets go of the interpreter's lock while it frees a gradient, with `.grad` still pointing at it. Reading `.grad`
from another thread at that moment crashes the process, so only a leaf's own thread may read it.
"""

import threading
from collections.abc import Iterable

from gradsan.history.values import Leaf


class Threads:
    def __init__(self) -> None:
        # Sequence numbers cannot be compared across threads, so only the close tier can follow several.
        self.are_several = False
        # It owns the leaves that no thread has claimed.
        self._first = 0

    def note_training(self) -> None:
        """This thread runs a backward pass or an optimizer."""
        thread = threading.get_ident()
        self._first = self._first or thread
        if thread != self._first:
            self.are_several = True

    def claim(self, leaves: Iterable[Leaf]) -> None:
        if self.are_several:
            thread = threading.get_ident()
            for leaf in leaves:
                leaf.thread = thread

    def is_foreign(self, leaf: Leaf) -> bool:
        """Whether another thread may be changing the leaf's `.grad` now."""
        owner = leaf.thread or self._first
        return owner != threading.get_ident() and any(thread.ident == owner for thread in threading.enumerate())
