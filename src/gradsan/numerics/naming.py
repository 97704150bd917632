"""Names the mistake in a gradient that finite differences contradict."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsan.history.derivatives import Mistake
from gradsan.numerics.differences import Slopes, along
from gradsan.numerics.subject import Gradients, Subject, is_near


@dataclass(frozen=True)
class Namer:
    subject: Subject
    incoming: Gradients
    gradients: Mapping[int, Tensor | None]
    # Whether another input's gradient is contested too.
    is_disputed: Callable[[int], object]

    def name(self, index: int, directions: Sequence[Tensor], slopes: Slopes) -> Mistake:
        x, gradient, true = self.subject.inputs[index], self.gradients[index], math.hypot(*slopes.values)
        claimed = along(gradient, directions)
        error = slopes.distance(claimed) / max(true, math.hypot(*claimed))
        slack = 1e-3 * true + 2 * slopes.doubt
        for other, given in self.gradients.items():
            fits = other != index and given is not None and given.shape == x.shape
            # In `a - b`, a wrong sign makes one gradient equal to the other. That is no swap.
            if fits and slopes.distance(along(given, directions)) <= slack and self.is_disputed(other):
                return Mistake(index, "swapped", error, other=other)
        if gradient is None or not gradient.any():
            return Mistake(index, "none" if gradient is None else "zeros", error)
        if slopes.distance(claimed, -1) <= slack:
            return Mistake(index, "sign", error, -1.0)
        factor = sum(a * b for a, b in zip(claimed, slopes.values, strict=True)) / true**2 if true else 0.0
        is_multiple = slopes.distance(claimed, factor) <= abs(factor) * slack
        if self._misses_sum(index, gradient, factor if is_multiple else 0.0):
            return Mistake(index, "missing-sum", error)
        # Any one number is a multiple of any other.
        if is_multiple and x.count_nonzero() != 1 and x.numel() > 1:
            return Mistake(index, "factor", error, factor)
        return Mistake(index, "differs", error)

    def _misses_sum(self, index: int, gradient: Tensor, factor: float) -> bool:
        """Whether backward takes the mean, or the first slice, of the dimensions that the input was broadcast over."""
        x, used = self.subject.inputs[index], [g for g in self.incoming if g is not None]
        if len(used) != 1 or used[0].dim() < x.dim() or used[0].numel() <= x.numel():
            return False
        whole = used[0]
        shape = (1,) * (whole.dim() - x.dim()) + tuple(x.shape)
        if any(length not in (1, full) for length, full in zip(shape, whole.shape, strict=True)):
            return False
        if math.isclose(factor, x.numel() / whole.numel(), rel_tol=1e-2):
            return True
        corner, first = tuple(slice(length) for length in shape), torch.zeros_like(whole)
        first[corner] = whole[corner]
        again = self.subject.gradients([None if g is None else first for g in self.incoming])[0][index]
        return again is not None and not torch.equal(first, whole) and is_near(again, gradient, 1e-6)
