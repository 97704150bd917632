"""Lets a child process that does not train rest in the light tier.

Steps end the close tier, and a worker that loads data or runs a model makes none. Whatever makes a light step look
closer, such as a new parameter, an optimizer or a backward pass, ends the rest.
"""

import sys
from types import FrameType

from gradsan.history.log import CALLS_KEPT, History
from gradsan.probe import sequences
from gradsan.probe.core import Probe
from gradsan.probe.python.later import after_line

# A child rests after this many calls, or after `CALLS_KEPT` if it makes a graph or a leaf that could be trained.
IDLE_CALLS = 2_000


def _is_child() -> bool:
    """Of `multiprocessing`. A spawned one has no parent yet while it imports the main module."""
    process = sys.modules.get("multiprocessing.process")
    return "--multiprocessing-fork" in sys.orig_argv or (process is not None and process.parent_process() is not None)


class Rest:
    """Make one as a process starts, and again after a fork: what the parent did does not count."""

    def __init__(self, probe: Probe, history: History) -> None:
        self._probe, self._history = probe, history
        self._born, self._sequence = history.tick(), sequences.next_sequence()
        self._calls = 0
        probe.tier.review, probe.tier.calls_to_review = self._review, IDLE_CALLS

    def _review(self, frame: FrameType) -> None:
        if self._trains():
            return
        self._probe.tier.calls_to_review = IDLE_CALLS
        self._calls += IDLE_CALLS
        if _is_child() and (self._calls >= CALLS_KEPT or not self._may_train()):
            # The mode cannot be taken off the stack while it handles a call.
            after_line(frame, lambda: self._probe.guard.run(self._rest))

    def _trains(self) -> bool:
        history = self._history
        clocks = [each.clock for each in (*history.backwards, *history.updates)]
        clocks += [optimizer.made_clock for optimizer in list(history.optimizers.values())]
        return max(clocks, default=0) > self._born

    def _may_train(self) -> bool:
        leaves = list(self._history.leaves.values())
        return sequences.next_sequence() != self._sequence or any(leaf.made_clock > self._born for leaf in leaves)

    def _rest(self) -> None:
        if not self._trains():
            self._calls = 0
            self._probe.rest()
