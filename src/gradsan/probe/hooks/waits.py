"""Decides when a close step waits for the device: before its first backward, and before its gradients are used."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gradsan.history.events import Update, Write
from gradsan.history.log import History
from gradsan.history.values import GRADIENT_OF, Backward, Leaf
from gradsan.probe import private
from gradsan.probe.graph.walk import Loss, Pass
from gradsan.probe.read import host
from gradsan.probe.read.readings import Readings
from gradsan.probe.read.summaries import flagged, nonfinite_among, totals_of
from gradsan.probe.sensor import Sensor
from gradsan.probe.state.tensors import Tensors, tensors_in
from gradsan.probe.state.threads import Threads

_MOST_UNREAD = 64


@dataclass(eq=False)
class Waits(Sensor):
    """It comes before the other sensors, so that they have their answers when they are told of the same event."""

    history: History
    readings: Readings
    tensors: Tensors
    threads: Threads
    # By thread, the close passes since its last wait, and whether any of them added to a `.grad`.
    _unread: Counter[int] = field(default_factory=Counter)
    _accumulating: set[int] = field(default_factory=set)
    # Whether the last loss was not finite. Then each pass is worth a wait.
    _is_alarmed: bool = False

    def _wait(self) -> None:
        if private.may_read_values():
            self._unread.pop(self.threads.acting, None)
            self._accumulating.discard(self.threads.acting)
            self.readings.wait()

    def close_pass_starting(self, run: Pass) -> None:
        """Only now, before backward frees them, do the saved tensors show where a non-finite loss began."""
        backward, roots = run.backward, list(tensors_in(run.roots))
        if backward.outer is not None:
            run.loss.is_finite = not (self._is_alarmed and nonfinite_among(roots))
            return
        is_first = backward.accumulates and self.threads.acting not in self._accumulating
        may_wait = is_first or self._is_alarmed or not self.history.optimizers
        if not may_wait and all(map(host.is_on_host, roots)):
            run.loss.is_finite = not nonfinite_among(roots)
        else:
            self.readings.ask(totals_of(roots), self._loss_read, run.loss)
        if may_wait or run.loss.is_finite is False:
            self._wait()
            # Its sum may have overflowed by itself.
            run.loss.is_finite = run.loss.is_finite or not nonfinite_among(roots)
            self._is_alarmed = not run.loss.is_finite

    def _loss_read(self, loss: Loss, totals: list[Any]) -> None:
        loss.is_finite = not flagged(totals)
        self._is_alarmed = not loss.is_finite

    def pass_ended(self, backward: Backward, roots: Any) -> None:
        if backward.is_close and backward.outer is None:
            thread = self.threads.acting
            self._unread[thread] += 1
            if backward.accumulates:
                self._accumulating.add(thread)
            # With no optimizer, the pass is the step.
            if not self.history.optimizers or self._is_alarmed or self._unread[thread] >= _MOST_UNREAD:
                self._wait()

    def _catch_up_with_passes(self) -> None:
        if self.threads.acting in self._unread and private.current_node() is None:
            self._wait()

    def applying(self, optimizer: Any, update: Update) -> None:
        self._catch_up_with_passes()

    def writing(self, tensor: Any, write: Write) -> None:
        """An update by hand, or clearing."""
        if self._unread and (leaf := write.leaf) and leaf.grad_clock:
            self._catch_up_with_passes()
        elif self._unread and write.op.removeprefix(private.FOREACH) == "zero_":
            self.grads_cleared(list(filter(None, [GRADIENT_OF.on(write.aliases[0])])))

    def grad_assigned(self, tensor: Any, grad: Any) -> None:
        if self._unread and grad is None and (leaf := self.tensors.known_leaf(tensor)):
            self.grads_cleared([leaf])

    def grads_cleared(self, leaves: Sequence[Leaf]) -> None:
        """The program skips a step."""
        if self.threads.acting in self._accumulating and any(_is_unapplied(leaf) for leaf in leaves):
            self._catch_up_with_passes()

    def concluding(self) -> None:
        self._wait()
        self.readings.wait_for_all()


def _is_unapplied(leaf: Leaf) -> bool:
    return bool(leaf.contributions) and (leaf.applied is None or leaf.applied.clock < leaf.grad_clock)
