"""Samples each parameter's gradient and update, in close and light steps alike. It serves no rule."""

import math
from dataclasses import dataclass, field
from typing import Any

from gradsan.findings.health import State
from gradsan.findings.health_log import Label, Sample, pack, sampled_from
from gradsan.history.events import Update
from gradsan.history.log import History
from gradsan.history.values import Backward, Leaf, Optimizer
from gradsan.probe import private, private_distributed
from gradsan.probe.listener import Outlet
from gradsan.probe.read.readings import Readings
from gradsan.probe.read.tallies import copy_of_number
from gradsan.probe.read.vitals import Layout, Measurement, Vitals
from gradsan.probe.record.roster import MOST_PARAMETERS, Roster
from gradsan.probe.record.totals import Totals
from gradsan.probe.sensor import Sensor
from gradsan.probe.state.tensors import gradient_of, values_of
from gradsan.probe.state.threads import Threads
from gradsan.probe.state.tier import Tier

_BY_HAND = "by hand"
# After a sampled step, the losses of so many more are kept for the optimizers that have not had their turn.
_TURNS = 16
# Samples out of turn, after a finding.
_MOST_EXTRAS = 16
# Each so many parameters put the samples one more step apart.
_PARAMETERS_A_STEP = 1024


@dataclass(frozen=True)
class _Subject:
    """A parameter in one sample."""

    label: Label
    has_gradient: bool
    # With a gradient that is not all zeros, and otherwise.
    states: tuple[State, State]
    is_stepped: bool


@dataclass(frozen=True)
class _Open:
    """A sample whose update is under way."""

    sample: Sample
    leaves: list[Leaf]
    subjects: list[_Subject]
    measurement: Measurement
    # What a scaler has told a fused optimizer, on the device: its factor, and whether to skip.
    orders: list[Any]


@dataclass(eq=False)
class HealthSamples(Sensor):
    subject = "training health"
    history: History
    outlet: Outlet
    readings: Readings
    roster: Roster
    threads: Threads
    tier: Tier
    totals: Totals
    # The last sampled step, and the next.
    _column: int = -1
    _next: int = 0
    _least_stride: int = 1
    _extras: int = 0
    # Optimizers that step inside backward end no step, so here such a pass counts as one.
    _inner_steps: int = 0
    _has_stepped_inside: bool = False
    # The optimizers that were sampled since, and those of the column before that were not.
    _sampled: set[Optimizer | None] = field(default_factory=set)
    _awaited: set[Optimizer | None] = field(default_factory=set)
    _open: dict[Optimizer | None, _Open] = field(default_factory=dict)

    def install(self) -> None:
        self.totals.is_wanted = self._is_wanted
        self.totals.install()

    @property
    def _step(self) -> int:
        return self.history.step + self._inner_steps

    def _is_wanted(self) -> bool:
        step = self._step
        if step >= self._next:
            self._count()
            self._column, self._next = step, sampled_from(step + 1, self._least_stride)
            self._sampled, self._awaited = set(), self._sampled
        return not self._sampled or (bool(self._awaited) and step < self._column + _TURNS)

    def _count(self) -> None:
        sample = Sample(max(self._column, 0))
        if self.totals.count(sample):
            self.readings.ask((), lambda _: self.outlet.measured(sample))

    def pass_ended(self, backward: Backward, roots: Any) -> None:
        if backward.outer is not None:
            return
        if backward.is_close and self.tier.has_seen_whole_step:
            self.roster.follow(backward)
        if self._has_stepped_inside:
            self._inner_steps, self._has_stepped_inside = self._inner_steps + 1, False
            return
        if not backward.accumulates:
            return
        if None in self._open:
            self._end(None)
        if self._is_wanted():
            self.totals.add_loss(backward.stack, roots)
            # With no optimizer, the pass is the step, and its update comes before the next one ends.
            if not self.history.optimizers:
                self._begin(None)

    def clipped_at(self, limit: float, norm: Any) -> None:
        if norm is not None:
            self.totals.clipped_norm(norm, limit)
        elif self._is_wanted():
            # It takes a pass over all gradients, so only sampled steps are counted.
            leaves = [leaf for leaf in self.history.held_leaves() if not self.threads.is_foreign(leaf)]
            self.totals.clipped_values(list(map(gradient_of, leaves)), limit)

    def stepping(self, update: Update) -> None:
        self._has_stepped_inside = bool(self.threads.passes) and self.threads.running_pass is not None
        if self._step >= self._next or update.optimizer not in self._sampled:
            with private.without_overrides():
                self._is_wanted()
                self._begin(update.optimizer)

    def stepped(self, update: Update) -> None:
        if update.optimizer in self._open:
            self._end(update.optimizer)
        self.totals.forget_step()

    def verdict_changed(self) -> None:
        """The run may end before the next sample, as after a NaN."""
        if self._extras < _MOST_EXTRAS and self._next > (soonest := max(self._step, self._column + 1)):
            self._next, self._extras = soonest, self._extras + 1

    def concluding(self) -> None:
        if None in self._open:
            self._end(None)
        self.health_wanted()

    def health_wanted(self) -> None:
        self._count()
        self.readings.wait()

    def _begin(self, optimizer: Optimizer | None) -> None:
        is_first = not (self._sampled or self._has_stepped_inside)
        self._sampled.add(optimizer)
        self._awaited.discard(optimizer)
        if not private.may_read_values():
            return
        labels = self.roster.members(optimizer, with_others=is_first)
        self._least_stride = max(self._least_stride, 1 << (len(labels) // _PARAMETERS_A_STEP >> 1).bit_length())
        if len(labels) >= MOST_PARAMETERS:
            self.outlet.unseen(f"the health of parameters after the first {MOST_PARAMETERS:,}")
        live, held = optimizer and optimizer.live(), set(optimizer.leaves if optimizer else ())
        sample = Sample(self._column, self.roster.name_of(optimizer) if optimizer else _BY_HAND, list(labels.values()))
        if optimizer and self.tier.has_seen_whole_step:
            self.totals.note_passes(optimizer)
        self.totals.fill(sample, optimizer, self.roster.groups_of(optimizer) if optimizer else [])
        orders = [copy_of_number(getattr(live, name, None)) for name in ("grad_scale", "found_inf")]
        with private.unobserved():
            # Until a leaf has had a gradient, it is not known which thread may read it.
            gradients = [gradient_of(leaf) if leaf.grad_clock or leaf in held else None for leaf in labels]
            subjects = [
                _Subject(
                    label,
                    gradient is not None,
                    self.roster.states_of(leaf, gradient is not None),
                    leaf in held or not optimizer,
                )
                for (leaf, label), gradient in zip(labels.items(), gradients, strict=True)
            ]
            gradients = [
                g if g is not None and _is_reduced(leaf) else None for leaf, g in zip(labels, gradients, strict=True)
            ]
            weights = [None if g is None else values_of(leaf) for leaf, g in zip(labels, gradients, strict=True)]
            self._open[optimizer] = _Open(sample, list(labels), subjects, Measurement(weights, gradients), orders)

    def _end(self, optimizer: Optimizer | None) -> None:
        begun = self._open.pop(optimizer)
        if private.may_read_values():
            with private.unobserved():
                fed = zip(begun.leaves, begun.subjects, strict=True)
                vectors = begun.measurement.end([values_of(leaf) if each.has_gradient else None for leaf, each in fed])
            layouts = begun.measurement.layouts
            self.readings.ask([*begun.orders, *vectors], self._report, begun.sample, begun.subjects, layouts)

    def _report(self, sample: Sample, subjects: list[_Subject], layouts: list[Layout], numbers: list[Any]) -> None:
        factor, is_skipped, *vectors = numbers
        found = {at: row for layout, vector in zip(layouts, vectors, strict=True) for at, row in layout.read(vector)}
        # Passes may add up for an update by hand.
        is_skipped = is_skipped or (sample.source == _BY_HAND and not any(row.update for row in found.values()))
        rows = []
        for at, subject in enumerate(subjects):
            norm, weight, update, zeros, lost = found.get(at, _UNKNOWN)
            if is_skipped or not subject.is_stepped:
                weight = update = lost = None
            elif sample.rates.get(subject.label.group) == 0:
                lost = None
            if norm is not None and factor is not None:
                norm = norm / factor if factor else math.nan
            is_fed = subject.has_gradient and norm != 0 and subject.label.size > 0
            rows.append((subject.label.number, subject.states[not is_fed], (norm, weight, update, zeros, lost)))
        sample.rows = pack(rows)
        self.outlet.measured(sample)


_UNKNOWN = Vitals()


def _is_reduced(leaf: Leaf) -> bool:
    """A DTensor's gradient may be a partial sum, which says nothing about the whole."""
    tensor = leaf.tensor()
    layout = private_distributed.layout_of(tensor)
    return layout is None or layout == private_distributed.layout_of(getattr(tensor, "grad", None))
