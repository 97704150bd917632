"""Collects one process's samples of its training, and thins them so that a run of any length takes the same room."""

import math
import zlib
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
    """How far apart the samples are by then: about the root of the step, until the run so far would have 128."""
    return 1 if step < _EVERY_STEP else 1 << (max(math.isqrt(4 * step), 2 * step // _MOST_COLUMNS).bit_length() - 1)


def sampled_from(step: int, least_stride: int = 1) -> int:
    """The first sampled step from this one on. Its place in a stride varies, or it would miss what has a period."""
    stride = max(stride_at(step), least_stride)
    start = step - step % stride
    chosen = start + zlib.crc32(str(start).encode()) % stride
    return chosen if chosen >= step else sampled_from(start + stride, least_stride)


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


@dataclass
class _Column:
    step: int
    # By source.
    samples: dict[str, Sample] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    def absorb(self, later: "_Column") -> None:
        """Of each optimizer's samples, the first stays."""
        self.samples |= {source: sample for source, sample in later.samples.items() if source not in self.samples}
        self.counts.update(later.counts)


class HealthLog:
    def __init__(self) -> None:
        self._labels: dict[int, Label] = {}
        self._columns: dict[int, _Column] = {}
        # Apart from the newest, there is one column for each so many steps.
        self._width = 1

    @property
    def last_step(self) -> int:
        return max(self._columns, default=-1)

    def add(self, sample: Sample) -> None:
        self._labels.update((label.number, label) for label in sample.labels)
        samples = {sample.source: replace(sample, labels=[])} if sample.source else {}
        column = _Column(sample.step, samples, Counter(sample.counts))
        if sample.step in self._columns:
            self._columns[sample.step].absorb(column)
            return
        self._columns[sample.step] = column
        most = max(min(_MOST_COLUMNS, _MOST_CELLS // max(len(self._labels), 1)), _FEWEST_COLUMNS)
        self._thin()
        while len(self._columns) > most:
            self._width *= 2
            self._thin()

    def _thin(self) -> None:
        firsts: dict[int, _Column] = {}
        for step in sorted(self._columns)[:-1]:
            if (first := firsts.setdefault(step // self._width, self._columns[step])).step != step:
                first.absorb(self._columns.pop(step))

    def health(self, *, without: Container[tuple[str, int]] = ()) -> Health:
        """`without` has the names and shards of parameters that another rank has given already."""
        steps = sorted(self._columns)
        health = Health(steps)
        labels = {n: label for n, label in sorted(self._labels.items()) if (label.name, label.shard) not in without}
        cells: dict[int, dict[int, list[float]]] = {number: {} for number in labels}
        states: dict[int, list[tuple[int, State]]] = {number: [] for number in labels}

        def blank() -> Series:
            return [None] * len(steps)

        unclipped, scales = blank(), blank()
        for at, step in enumerate(steps):
            for sample in self._columns[step].samples.values():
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
        for name in {name for column in self._columns.values() for name in column.counts}:
            setattr(health, name, [self._columns[step].counts[name] for step in steps])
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
