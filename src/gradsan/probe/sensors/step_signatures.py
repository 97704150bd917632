"""Keeps a cheap signature of each step, and asks for close steps when a light one has a new signature."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gradsan.history.events import Update
from gradsan.history.log import History
from gradsan.history.values import Backward, Handle, Leaf, Optimizer, Stack
from gradsan.probe import private
from gradsan.probe.listener import Outlet
from gradsan.probe.sensor import Sensor
from gradsan.probe.state.threads import Threads
from gradsan.probe.state.tier import Tier

_MOST_SIGNATURES = 1000


@dataclass(eq=False, slots=True)
class _Trained:
    """The leaves of one optimizer, or of a hand-written update.

    Backward, clearing and clipping each raise the version of a `.grad` or replace it. So one witness shows their order,
    with no hook on any of them.
    """

    leaves: Sequence[Leaf] = ()
    tensors: list[Handle] = field(default_factory=list)
    witness: Handle | None = None
    # The version of its gradient after the last pass and after the last update, and its own version.
    after_pass: int = -1
    after_update: int = -1
    version: int = 0
    # In passes of the whole program: when it was last updated, its longest wait, and when that will be exceeded.
    updated: int = 0
    longest: int = 0
    overdue: float = math.inf


def _gradient_version(tensor: Any) -> int:
    grad = getattr(tensor, "grad", None)
    return -1 if grad is None else private.version_of(grad)


@dataclass(eq=False)
class StepSignatures(Sensor):
    history: History
    outlet: Outlet
    threads: Threads
    tier: Tier
    _trained: dict[Optimizer | None, _Trained] = field(default_factory=dict)
    _known: set[object] = field(default_factory=set)
    _passes: int = 0

    def pass_ended(self, backward: Backward, roots: Any) -> None:
        if backward.outer is not None or self.threads.are_several:
            return
        self._passes += 1
        if not self.history.optimizers:
            self._sign(None, backward.reached, backward.stack)
            return
        for trained in self._trained.values():
            trained.after_pass = _gradient_version(trained.witness and trained.witness())
            if self._passes >= trained.overdue and self._is_watched():
                trained.overdue = math.inf

    def stepped(self, update: Update) -> None:
        if not self.threads.are_several:
            self._sign(update.optimizer, update.optimizer.leaves, update.stack)

    def verdict_changed(self) -> None:
        self._known.clear()

    def _sign(self, optimizer: Optimizer | None, leaves: Sequence[Leaf], stack: Stack) -> None:
        trained = self._trained.get(optimizer) or self._add(optimizer)
        if leaves and leaves is not trained.leaves:
            trained.leaves, trained.tensors = leaves, [leaf.tensor for leaf in leaves]
        are_fed = [getattr(tensor(), "grad", None) is not None for tensor in trained.tensors]
        witness = trained.witness and trained.witness()
        if witness is None and True in are_fed:
            trained.witness = trained.tensors[are_fed.index(True)]
            witness = trained.witness()
        version, waited = _gradient_version(witness), self._passes - trained.updated
        # With no optimizer, only the witness's own version shows that it is updated.
        own = 0 if optimizer or witness is None else private.version_of(witness)
        order = version - trained.after_update, version - trained.after_pass, own - trained.version
        signature = optimizer, stack, waited, order, hash(bytes(are_fed))
        if signature not in self._known and self._is_watched() and len(self._known) < _MOST_SIGNATURES:
            self._known.add(signature)
        trained.after_update = trained.after_pass = version
        trained.version, trained.updated = own, self._passes
        if waited > trained.longest:
            trained.longest = waited
        trained.overdue = self._passes + trained.longest + 1

    def _add(self, optimizer: Optimizer | None) -> _Trained:
        self._trained = {each: old for each, old in self._trained.items() if each and each.live() is not None}
        return self._trained.setdefault(optimizer, _Trained(updated=self._passes))

    def _is_watched(self) -> bool:
        return self.tier.is_close or self.outlet.look_closer(is_new_signature=True)
