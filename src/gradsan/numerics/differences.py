"""Directional derivatives by central differences, each with a measure of how far to trust it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsan.numerics.subject import CannotRun, Gradients, Subject, products, size


@dataclass(frozen=True)
class Slopes:
    """The derivative of the outputs, weighted by their incoming gradients, along each of several directions."""

    values: Sequence[float]
    # How far a kink, curvature or rounding may have moved them.
    doubt: float
    # The size of the terms that were summed, which is larger than that of the values if they cancel.
    terms: float

    def distance(self, values: Sequence[float], factor: float = 1.0) -> float:
        return math.dist([factor * value for value in self.values], values)


def steps_for(dtype: torch.dtype) -> tuple[float, ...]:
    """Smallest first. The large ones see through a solver's tolerance, and through float32 inside forward."""
    return {64: (1e-6, 1e-4, 1e-3, 1e-2), 32: (1e-3, 3e-3, 1e-2)}.get(torch.finfo(dtype).bits, (3e-2, 1e-1))


def along(gradient: Tensor | None, directions: Sequence[Tensor]) -> list[float]:
    """What a gradient claims the slopes to be. Elements that do not move have no say, even if they are NaN."""
    if gradient is None:
        return [0.0] * len(directions)
    return [float(products(gradient, move).where(move != 0, 0).sum()) for move in directions]


def measure(
    subject: Subject, centre: Gradients, incoming: Gradients, index: int, directions: Sequence[Tensor], step: float
) -> Slopes | None:
    """None if a step this long leaves the function's domain."""
    values, doubts, terms = [], [], []
    rounding = torch.finfo(subject.coarsest).eps
    for direction in directions:
        try:
            ahead, behind = (subject.moved({index: direction}, length).outputs() for length in (step, -step))
        except CannotRun:
            return None
        value = 0.0
        for weight, middle, high, low in zip(incoming, centre, ahead, behind, strict=True):
            if weight is None or middle is None:
                continue
            if high is None or low is None or not high.shape == low.shape == middle.shape:
                return None
            counts = middle.isfinite() & (weight != 0).to(middle.device)
            slope, bend, level = (
                products(weight, part).where(counts, 0) / (2 * step)
                for part in (high - low, high + low - 2 * middle, middle.where(high != low, 0))
            )
            value += float(slope.sum())
            terms.append(size([slope]))
            doubts.append(size([bend]) + rounding * size([level]))
        values.append(value)
    slopes = Slopes(values, math.hypot(*doubts), math.hypot(*terms))
    return slopes if math.isfinite(sum(values) + slopes.doubt) else None
