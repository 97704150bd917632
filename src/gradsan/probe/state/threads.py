"""Knows what each thread is doing, and which leaves it trains.

PyTorch lets go of the interpreter's lock while it frees a gradient, with `.grad` still pointing at it. Reading `.grad`
from another thread at that moment crashes the process, so only a leaf's own thread may read it.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from gradsan.history.events import Update
from gradsan.history.values import Backward, Leaf, Stack
from gradsan.probe import private, sequences


class _PerThread(threading.local):
    def __init__(self) -> None:
        # The last bare call that switched grad off.
        self.grad_off: Stack = ()
        # The optimizer steps under way, by optimizer, and whether each paused the mode.
        self.steps: dict[int, tuple[Update, bool]] = {}
        self.closures = 0
        # Its Functions and backward passes are gradsan's own, and go unrecorded.
        self.is_checking = False


class Threads:
    def __init__(self) -> None:
        self.current = _PerThread()
        # By thread. A nested pass may run on the engine's own thread, so they are not thread-local.
        self.passes: dict[int, Backward] = {}
        # Sequence numbers cannot be compared across threads, so only the close tier can follow several.
        self.are_several = False
        # It owns the leaves that no thread has claimed.
        self._first = 0

    @property
    def running_pass(self) -> Backward | None:
        """The pass that the caller is part of."""
        if private.current_node() is None:
            return self.passes.get(threading.get_ident()) if private.NODE_CHECKS in private.missing else None
        return self.passes.get(threading.get_ident()) or next(iter(self.passes.copy().values()), None)

    @property
    def acting(self) -> int:
        """This thread or, for one of the engine's, the thread that waits for it."""
        thread = threading.get_ident()
        return next(iter(self.passes.copy()), thread) if sequences.is_engine_thread() else thread

    @property
    def is_stepping(self) -> bool:
        """Whether an optimizer is at work in this thread, outside its closure."""
        return len(self.current.steps) > self.current.closures

    @contextmanager
    def checking(self) -> Iterator[None]:
        was_checking, self.current.is_checking = self.current.is_checking, True
        try:
            yield
        finally:
            self.current.is_checking = was_checking

    def note_training(self) -> None:
        """This thread runs a backward pass or an optimizer."""
        thread = threading.get_ident()
        self._first = self._first or thread
        if thread != self._first:
            self.are_several = True

    def claim(self, leaves: Iterable[Leaf]) -> None:
        if self.are_several:
            thread = self.acting
            for leaf in leaves:
                leaf.thread = thread

    def is_foreign(self, leaf: Leaf) -> bool:
        """Whether another thread may be changing the leaf's `.grad` now."""
        owner = leaf.thread or self._first
        return owner != self.acting and any(thread.ident == owner for thread in threading.enumerate())
