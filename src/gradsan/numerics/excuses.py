"""Recognises functions whose backward is not meant to be the derivative of their forward."""

from collections.abc import Mapping
from itertools import combinations

import torch
from torch import Tensor

from gradsan.numerics.subject import CannotRun, Gradients, Subject, is_continuous, is_near, size, widened

_HALVINGS = 28


def all_near(left: Gradients, right: Gradients, tolerance: float) -> bool:
    return len(left) == len(right) and all(
        a is b if a is None or b is None else is_near(a, b, tolerance) for a, b in zip(left, right, strict=True)
    )


def is_random(subject: Subject, incoming: Gradients) -> bool:
    # Parallel sums may differ in their last bits.
    tolerance = min(100 * torch.finfo(subject.coarsest).eps, 1e-2)
    runs = [[*subject.outputs(), *subject.gradients(incoming)[0].values()] for _ in range(4)]
    return not all(all_near(one, other, tolerance) for one, other in combinations(runs, 2))


def passes_through(subject: Subject, moves: Mapping[int, Tensor]) -> bool:
    """Whether each output element is an input's or a constant, as with an identity, a ReLU or a clamp."""
    # Away from the given point, where a scale of 1 or a bias of 0 makes an identity by chance.
    points = subject.moved(moves, 1e-2), subject.moved(moves, 2e-2)
    try:
        outputs = [point.outputs() for point in points]
    except CannotRun:
        return False
    copies_some = False
    for before, after in zip(*outputs, strict=True):
        if before is None or after is None or before.shape != after.shape:
            continue
        copied = torch.zeros_like(after, dtype=torch.bool)
        for point, output in zip(points, (before, after), strict=True):
            for x in point.inputs:
                if is_continuous(x) and x.numel() in (1, output.numel()):
                    source = widened(x).to(output.device).reshape(output.shape if x.numel() > 1 else ())
                    # Forward may round to float32 on the way.
                    copied |= (output - source).abs() <= 1e-7 * source.abs()
        if not (copied | (before == after)).all():
            return False
        copies_some |= bool((copied & (before != after)).any())
    return copies_some


def jumps(subject: Subject, moves: Mapping[int, Tensor]) -> bool:
    """Whether forward has a step nearby, as a quantiser has even where its scale varies smoothly."""
    for reach in (1.0, 0.1):
        try:
            if _jumps_within(subject, moves, reach):
                return True
        except CannotRun:
            continue
    return False


def _jumps_within(subject: Subject, moves: Mapping[int, Tensor], reach: float) -> bool:
    def at(step: float) -> Tensor:
        return torch.cat([y.flatten().cpu() for y in subject.moved(moves, step).outputs() if y is not None])

    def change(one: Tensor, other: Tensor) -> float:
        if one.shape != other.shape:
            raise CannotRun("the shape of its result varies")
        return float((one - other).abs().nan_to_num(0, 0, 0).max())

    low, high = -reach, reach
    left, right = at(low), at(high)
    changes = [change(left, right)]
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        centre = at(middle)
        if change(left, centre) > change(centre, right):
            high, right = middle, centre
        else:
            low, left = middle, centre
        changes.append(change(left, right))
    # As the interval shrinks, a slope's change vanishes and a pole's grows. A step's stays.
    least = max(1e-4, 30 * torch.finfo(subject.coarsest).eps) * changes[0]
    return changes[-1] > least and abs(changes[-1] - changes[-6]) < 0.05 * changes[-1]


def is_linear(subject: Subject, incoming: Gradients, gradients: Gradients) -> bool:
    """A true backward is linear in the incoming gradient. One that clips or normalises it is not."""
    tolerance = max(1e-2, 4 * torch.finfo(subject.coarsest).eps)
    for factor in (-2.0, 1 / 64):
        scaled = subject.gradients([None if g is None else factor * g for g in incoming])[0].values()
        if not all_near([None if g is None else g / factor for g in scaled], gradients, tolerance):
            return False
    return True


def hands_on(incoming: Gradients, gradient: Tensor | None) -> bool:
    """Whether backward returned an incoming gradient as it came."""
    return gradient is not None and any(g is not None and size([g]) and is_near(gradient, g, 1e-7) for g in incoming)
