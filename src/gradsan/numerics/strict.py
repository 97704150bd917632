"""Holds each gradient to the derivative, with no allowance for those that differ on purpose."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from gradsan.history.derivatives import Mistake
from gradsan.numerics import excuses
from gradsan.numerics.differences import Slopes, along, measure, steps_for
from gradsan.numerics.directions import free_direction_for, inward_direction_for, is_symmetric
from gradsan.numerics.naming import Namer
from gradsan.numerics.subject import CannotRun, Gradients, Subject, size, weighted_size

# Why a gradient passes although it disagrees with finite differences at the given point.
Pardon = Literal["kink", "symmetric"]

_DIRECTIONS = 4
# A disagreement counts only if it is this many times the doubt about the measurement.
_MARGIN = 5
# By bits: the error that always passes, and the one that passes if the measurement is no better.
_TOLERANCES = {64: (1e-4, 3e-3), 32: (1e-2, 3e-2), 16: (1e-1, 2e-1)}
# Among many elements, one may lie within the usual step of a kink.
_SHORTEST_STEP = 1e-8
_NEARBY = 1e-2


@dataclass(frozen=True)
class Standard:
    incoming: Gradients
    tolerance: float | None
    # The rounding error of the outputs, which may be narrower than the inputs.
    resolution: float


@dataclass(frozen=True)
class _Reading:
    verdict: Literal["right", "wrong", "unsure"]
    directions: list[Tensor]
    slopes: Slopes | None = None
    # The least distance between claim and measurement, at any step.
    gap: float = math.inf


@dataclass
class Judgement:
    mistakes: list[Mistake] = field(default_factory=list)
    pardons: dict[int, Pardon] = field(default_factory=dict)
    overwrites_incoming: bool = False


def judge(subject: Subject, standard: Standard) -> Judgement:
    """Raises `CannotRun`. The function must give the same result on each call."""
    point = _Point(subject, standard)
    judgement = Judgement(overwrites_incoming=point.overwrites)
    for index in subject.varied:
        outcome = point.judge(index)
        if isinstance(outcome, Mistake):
            judgement.mistakes.append(outcome)
        elif outcome:
            judgement.pardons[index] = outcome
    return judgement


class _Point:
    def __init__(self, subject: Subject, standard: Standard) -> None:
        self._subject, self._standard, self._incoming = subject, standard, standard.incoming
        self._generator = torch.Generator().manual_seed(2)
        self._centre = subject.outputs()
        self._gradients, self.overwrites = subject.gradients(self._incoming)
        self._readings: dict[int, _Reading] = {}

    def judge(self, index: int) -> Mistake | Pardon | None:
        gradient = self._gradients[index]
        if gradient is not None and not gradient.isfinite().all():
            return Mistake(index, "nonfinite", math.inf)
        here = self._reading(index)
        if here.verdict == "right":
            return None
        if is_symmetric(self._subject.inputs[index]):
            mirrored = [(direction + direction.mH) / 2 for direction in here.directions]
            if self._read(index, mirrored).verdict == "right":
                return "symmetric"
        # A fault is still there a little way off. A kink is not.
        nearby = self._nearby(index)
        if nearby is not None:
            there = nearby._reading(index)
            if there.verdict == "wrong":
                return nearby._name(index)
            if there.verdict == "right" and not self._is_smooth(index, nearby):
                return "kink"
        if here.verdict == "wrong":
            return self._name(index)
        has_steps = size([gradient]) and excuses.jumps(self._subject, {index: here.directions[0]})
        return Mistake(index, "straight-through" if has_steps else "unconfirmed", math.nan)

    def _is_smooth(self, index: int, nearby: "_Point") -> bool:
        """Whether the slopes here continue those nearby, so that backward alone is out of line."""
        here = self._reading(index)
        if here.verdict != "wrong" or here.slopes is None:
            return False
        ours, theirs = (here.slopes.distance(along(each._gradients[index], here.directions)) for each in (self, nearby))
        return theirs < ours / 10

    def _nearby(self, index: int) -> "_Point | None":
        subject = self._subject
        # The others stay: one may be a label, which switches this input off once it is moved.
        moves = {index: inward_direction_for(subject.inputs[index], self._generator)}
        for step in (_NEARBY, -_NEARBY):
            try:
                point = _Point(subject.moved(moves, step), self._standard)
            except CannotRun:
                continue
            pairs = zip(self._centre, point._centre, strict=False)
            if all(a is None or (b is not None and torch.equal(a.isfinite(), b.isfinite())) for a, b in pairs):
                return point
        return None

    def _reading(self, index: int) -> _Reading:
        if index not in self._readings:
            x = self._subject.inputs[index]
            reading = self._read(index, [free_direction_for(x, self._generator) for _ in range(_DIRECTIONS)])
            if reading.verdict == "unsure":
                # Steps in proportion to a tiny input are lost in rounding.
                wider = self._read(index, [free_direction_for(x, self._generator, 1.0) for _ in range(_DIRECTIONS)])
                if wider.verdict != "unsure":
                    reading = wider
                elif wider.gap <= max(1e-7, min(1e3 * self._standard.resolution, 1e-3)) * size(self._incoming):
                    # A derivative of zero has no relative error to speak of.
                    reading = _Reading("right", wider.directions)
            self._readings[index] = reading
        return self._readings[index]

    def _read(self, index: int, directions: list[Tensor]) -> _Reading:
        claimed, bits = along(self._gradients[index], directions), torch.finfo(self._subject.coarsest).bits
        given = self._standard.tolerance
        tolerance, at_most = _TOLERANCES[bits] if given is None else (given, given)
        measured: dict[float, Slopes] = {}
        for step in (*steps_for(self._subject.coarsest), *[_SHORTEST_STEP] * (bits == 64)):
            slopes = measure(self._subject, self._centre, self._incoming, index, directions, step)
            if slopes is None:
                continue
            # Outputs that a short step leaves unchanged may only have rounded it away.
            if slopes.terms and slopes.distance(claimed) <= tolerance * math.hypot(*slopes.values):
                return _Reading("right", directions)
            measured[step] = slopes
        if measured and not any(claimed) and self._is_flat(measured):
            return _Reading("right", directions)
        gap = min((slopes.distance(claimed) for slopes in measured.values()), default=math.inf)
        best = self._most_certain(measured)
        if best is None or not math.isfinite(sum(claimed)):
            return _Reading("unsure", directions, None, gap)
        if best.distance(claimed) > _MARGIN * best.doubt:
            return _Reading("wrong", directions, best)
        return _Reading("right" if gap <= at_most * math.hypot(*claimed) else "unsure", directions, best, gap)

    def _is_flat(self, measured: dict[float, Slopes]) -> bool:
        """Whether forward stands still over a step that rounding cannot hide, or moves only in jumps."""
        is_fine = self._standard.resolution < 1e-10
        return any(not slopes.terms for step, slopes in measured.items() if is_fine or step == max(measured))

    def _most_certain(self, measured: dict[float, Slopes]) -> Slopes | None:
        moves = any(slopes.terms for slopes in measured.values())
        # Only a smooth function has the same slope at two step lengths.
        checked = [
            Slopes(a.values, a.doubt + a.distance(b.values) + self._rounding / step, a.terms)
            for (step, a), (_, b) in pairwise(sorted(measured.items()))
            if a.terms or not moves
        ]
        return min(checked, key=lambda slopes: slopes.doubt, default=None)

    @cached_property
    def _rounding(self) -> float:
        return self._standard.resolution * weighted_size(self._incoming, self._centre) / 2

    def _name(self, index: int) -> Mistake:
        reading, gradient = self._reading(index), self._gradients[index]
        assert reading.slopes is not None
        namer = Namer(self._subject, self._incoming, self._gradients, lambda at: self._reading(at).verdict == "wrong")
        mistake = namer.name(index, reading.directions, reading.slopes)
        if size([gradient]) and excuses.all_near([self._for_other_incoming[index]], [gradient], 1e-6):
            return Mistake(index, "ignores-incoming", mistake.error)
        is_flat, moves = not reading.slopes.terms, {index: reading.directions[0]}
        if mistake.kind == "swapped" or not (is_flat or mistake.kind == "differs"):
            return mistake
        # An input that forward does not use at all is flat too.
        is_surrogate = excuses.hands_on(self._incoming, gradient) or (is_flat and excuses.jumps(self._subject, moves))
        return Mistake(index, "straight-through" if is_surrogate else "differs", mistake.error)

    @cached_property
    def _for_other_incoming(self) -> dict[int, Tensor | None]:
        return self._subject.gradients([None if g is None else -3 * g for g in self._incoming])[0]
