"""Collects one process's samples of its training, and thins them so that a run of any length takes the same room."""

import math
from array import array
from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import get_args

from gradsan.findings.health import (
    MEASURES,
    Health,
    ParameterHealth,
    Series,
    State,
    global_norm,
    prevailing_state,
    rounded,
    trimmed,
)

_EVERY_STEP = 8
_MOST_COLUMNS, _FEWEST_COLUMNS = 128, 16
# Parameters times columns.
_MOST_CELLS = 160_000
_STATES: tuple[State, ...] = get_args(State)
# No measure is negative.
_MISSING = -1.0
_WIDTH = 2 + len(MEASURES)


def stride_at(step: int) -> int:
    """How far apart the samples are by then: one or two times the root of the step, and no more than 128 in the run so far."""
    return 1 if step < _EVERY_STEP else 1 << (max(math.isqrt(4 * step), 2 * step // _MOST_COLUMNS).bit_length() - 1)


@dataclass(frozen=True)
class Label:
    """What stays the same about a parameter."""

    # Its place in the order of the forward pass.
    number: int
    name: str
    description: str
    size: int
    group: str = ""
    shard: int = 0
    shard_count: int = 1


@dataclass
class Sample:
    """One update, or counts of what happened in several."""

    # The sampled step at or before it.
    step: int
    # The optimizer. Empty for counts.
    source: str = ""
    # Those that an earlier sample has had may be left out.
    labels: list[Label] = field(default_factory=list)
    # From `pack`.
    rows: str = ""
    loss: float | None = None
    rates: dict[str, float] = field(default_factory=dict)
    unclipped_norm: float | None = None
    loss_scale: float | None = None
    # By the name of a field of `Health`.
    counts: dict[str, int] = field(default_factory=dict)


def pack(rows: Iterable[tuple[int, State, Iterable[float | None]]]) -> str:
    """Each parameter's number, state and `MEASURES`. Printing that many floats would take longer than measuring."""
    numbers = array("f")
    for number, state, measures in rows:
        numbers.extend([number, _STATES.index(state), *[_MISSING if each is None else each for each in measures]])
    return b64encode(numbers).decode()


def _unpack(rows: str) -> Iterator[tuple[int, State, list[float]]]:
    numbers = array("f", b64decode(rows)).tolist()
    for at in range(0, len(numbers), _WIDTH):
        yield int(numbers[at]), _STATES[int(numbers[at + 1])], numbers[at + 2 : at + _WIDTH]


class HealthLog:
    def __init__(self) -> None:
        self._labels: dict[int, Label] = {}
        # By step and source.
        self._samples: dict[int, dict[str, Sample]] = {}
        self._counts: dict[int, Counter[str]] = {}
        # There is one column for each so many steps.
        self._width = 1

    @property
    def last_step(self) -> int:
        return max(self._samples, default=-1)

    def add(self, sample: Sample) -> None:
        self._labels.update((label.number, label) for label in sample.labels)
        self._put(replace(sample, labels=[]))
        most = max(min(_MOST_COLUMNS, _MOST_CELLS // max(len(self._labels), 1)), _FEWEST_COLUMNS)
        while len(self._samples) > most:
            samples, counts = self._samples, self._counts
            self._samples, self._counts, self._width = {}, {}, 2 * self._width
            for step in sorted(samples):
                for each in (Sample(step, counts=counts[step]), *samples[step].values()):
                    self._put(each)

    def _put(self, sample: Sample) -> None:
        """Of each optimizer's samples in a column, the first stays."""
        step = sample.step - sample.step % self._width
        self._counts.setdefault(step, Counter()).update(sample.counts)
        column = self._samples.setdefault(step, {})
        if sample.source:
            column.setdefault(sample.source, sample)

    def health(self, *, without: Container[tuple[str, int]] = ()) -> Health:
        """`without` has the names and shards of parameters that another rank has given already."""
        steps = sorted(self._samples)
        health = Health(steps)
        labels = {n: label for n, label in sorted(self._labels.items()) if (label.name, label.shard) not in without}
        cells: dict[int, dict[int, list[float]]] = {number: {} for number in labels}
        states: dict[int, list[tuple[int, State]]] = {number: [] for number in labels}

        def blank() -> Series:
            return [None] * len(steps)

        unclipped, scales = blank(), blank()
        for at, step in enumerate(steps):
            for sample in self._samples[step].values():
                for number, state, measures in _unpack(sample.rows) if labels else ():
                    if number in labels and cells[number].setdefault(at, measures) is measures:
                        states[number] += [(step, state)] * (not states[number] or states[number][-1][1] != state)
                if sample.loss is not None:
                    health.losses.setdefault(sample.source, blank())[at] = rounded(sample.loss, 6)
                for group, rate in sample.rates.items():
                    health.learning_rates.setdefault(group, blank())[at] = rounded(rate)
                unclipped[at] = rounded(sample.unclipped_norm) if unclipped[at] is None else unclipped[at]
                scales[at] = sample.loss_scale if scales[at] is None else scales[at]
        health.unclipped_norm, health.loss_scale = trimmed(unclipped), trimmed(scales)
        for name in {name for counts in self._counts.values() for name in counts}:
            setattr(health, name, [self._counts[step][name] for step in steps])
        health.parameters = [_parameter(label, states[n], cells[n], steps) for n, label in labels.items() if cells[n]]
        health.gradient_norm = global_norm(health.parameters)
        return health


def _parameter(
    label: Label, states: list[tuple[int, State]], cells: dict[int, list[float]], steps: list[int]
) -> ParameterHealth:
    parameter = ParameterHealth(label.name, label.description, label.size, states=states, group=label.group)
    parameter.state = prevailing_state(parameter, steps)
    parameter.shards, parameter.shard_count = [label.shard], label.shard_count
    gap = [_MISSING] * len(MEASURES)
    for name, series in zip(MEASURES, zip(*(cells.get(at, gap) for at in range(len(steps))), strict=True), strict=True):
        setattr(parameter, name, trimmed([None if each == _MISSING else rounded(each) for each in series]))
    return parameter
