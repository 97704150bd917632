"""Follows what holds for a whole step: its loss, its clip and its scaler."""

import math
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from gradsan.findings.health_log import Sample
from gradsan.history.tracing import passes_in
from gradsan.history.values import Optimizer, Stack
from gradsan.probe import private, private_distributed
from gradsan.probe.read.readings import Readings
from gradsan.probe.read.tallies import Tally, copy_of_number, exceeds, is_capped
from gradsan.probe.record.taps import Taps
from gradsan.probe.state.tensors import groups_of

_MOST_PASSES = 4096


class _Step(threading.local):
    """What a thread's step has had so far, on its device."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        # Each call of backward, its loss, and its scale or None.
        self.losses: list[tuple[Stack, Any, Any]] = []
        self.scale: Any = None
        self.is_scaled = False
        # One for each clip.
        self.norms: list[Any] = []


@dataclass(eq=False)
class Totals:
    readings: Readings
    taps: Taps
    # Whether the step under way may be sampled.
    is_wanted: Callable[[], bool] = lambda: False
    _step: _Step = field(default_factory=_Step)
    # The calls of backward whose gradients each optimizer has applied. Only close steps show which are cleared.
    _applied: weakref.WeakKeyDictionary[Any, set[Stack]] = field(default_factory=weakref.WeakKeyDictionary)
    _clips: Tally = field(default_factory=Tally)
    _skips: Tally = field(default_factory=Tally)

    def install(self) -> None:
        self.taps.add([(torch.amp.GradScaler, name) for name in ("scale", "step")], self._scaler_called)

    def _scaler_called(self, method: str, stack: Stack, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        scaler = args[0]
        if not scaler.is_enabled():
            return None
        if method == "step":
            return lambda _: self._scaler_stepped(scaler, args[1] if len(args) > 1 else kwargs["optimizer"])
        return (lambda _: self._scaled(scaler)) if self.is_wanted() else None

    def _scaled(self, scaler: Any) -> None:
        self._step.scale, self._step.is_scaled = copy_of_number(private.scale_of(scaler)), True

    def _scaler_stepped(self, scaler: Any, optimizer: Any) -> None:
        self._skips.add(exceeds(private.overflows_of(scaler, optimizer), 0))
        # If it has skipped, no update has taken them.
        self._step.forget()

    def add_loss(self, stack: Stack, roots: Any) -> None:
        for root in roots if len(self._step.losses) < _MOST_PASSES else ():
            scale = self._step.scale if self._step.is_scaled else None
            self._step.losses.append((stack, copy_of_number(_whole(root)), scale))
        self._step.is_scaled = False

    def clipped_values(self, gradients: list[Any], limit: float) -> None:
        self._clips.add(is_capped(gradients, limit))

    def clipped_norm(self, norm: Any, limit: float) -> None:
        self._clips.add(exceeds([_whole(norm)], limit))
        if self.is_wanted() and len(self._step.norms) < _MOST_PASSES:
            self._step.norms.append(copy_of_number(_whole(norm)))

    def forget_step(self) -> None:
        self._step.forget()

    def note_passes(self, optimizer: Optimizer) -> None:
        self._applied.setdefault(optimizer.live(), set()).update(each.stack for each in passes_in(optimizer.leaves))

    def fill(self, sample: Sample, record: Optimizer | None, groups: list[str]) -> None:
        """The sample has this step's numbers after the next wait."""
        optimizer = record and record.live()
        applied = self._applied.get(optimizer) if record else None
        losses = [each for stack, *pair in self._step.losses if not applied or stack in applied for each in pair]
        self.readings.ask([self._step.scale, *losses], _note_loss, sample)
        self.readings.ask(self._step.norms, _note_norms, sample)
        # An optimizer inside this one has the same.
        self._step.forget()
        rates = {name: group.get("lr") for name, group in zip(groups, groups_of(optimizer), strict=True)}
        sample.rates = {name: float(rate) for name, rate in rates.items() if isinstance(rate, int | float)}
        tensors = {name: copy_of_number(rate) for name, rate in rates.items() if isinstance(rate, torch.Tensor)}
        self.readings.ask(list(tensors.values()), _note_rates, sample, list(tensors))

    def count(self, sample: Sample) -> bool:
        """Likewise what was counted since the last call. Returns whether anything was."""
        (clips, bites), (steps, skips) = self._clips.take(), self._skips.take()
        self.readings.ask([bites, skips], _note_counts, sample, clips)
        return bool(clips or steps)


def _whole(tensor: Any) -> Any:
    """None if it takes other ranks' parts to know its value."""
    return private.local_part(tensor) if private_distributed.is_replicated(tensor) else None


def _note_norms(sample: Sample, norms: list[Any]) -> None:
    sample.unclipped_norm = math.hypot(*norms) if norms and None not in norms else None


def _note_loss(sample: Sample, numbers: list[Any]) -> None:
    sample.loss_scale, losses, scales = numbers[0], numbers[1::2], numbers[2::2]
    if losses and None not in losses and 0 not in scales:
        sample.loss = sum(loss / (scale or 1) for loss, scale in zip(losses, scales, strict=True))


def _note_rates(sample: Sample, groups: list[str], numbers: list[Any]) -> None:
    sample.rates.update((name, rate) for name, rate in zip(groups, numbers, strict=True) if rate is not None)


def _note_counts(sample: Sample, clips: int, numbers: list[Any]) -> None:
    bites, skips = numbers
    sample.counts = {} if bites is None else {"clips": clips, "clipped": bites}
    sample.counts.update({} if skips is None else {"skipped": skips})
