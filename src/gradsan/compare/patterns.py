"""Recognises how two tensors differ."""

import math
from dataclasses import dataclass
from typing import Literal

from gradsan.compare.pairs import Pair, gap_between
from gradsan.compare.sketches import EPSILONS, Sketch, norm_of, pooled_distance

Kind = Literal["", "shape", "nonfinite", "missing", "zero", "sign", "factor", "transposed", "order", "random"]
# A pattern must explain all of a difference but this share.
_UNEXPLAINED = 0.05


@dataclass(frozen=True)
class Pattern:
    kind: Kind = ""
    # The second side's tensor over the first's.
    factor: float | None = None


def factor_between(ours: Sketch, theirs: Sketch) -> float | None:
    """None unless one is a multiple of the other."""
    square = sum(each * each for each in ours.grid)
    if not square or not theirs.norm or ours.shape != theirs.shape:
        return None
    factor = sum(a * b for a, b in zip(ours.grid, theirs.grid, strict=True)) / square
    left = gap_between(ours.scaled(factor), theirs)
    return factor if left <= _UNEXPLAINED * min(gap_between(ours, theirs), 1.0) else None


def pattern_of(pair: Pair) -> Pattern:
    ours, theirs = pair.sketches
    if (ours.nonfinite if ours else "") != (theirs.nonfinite if theirs else ""):
        return Pattern("nonfinite")
    if ours is None or theirs is None:
        return Pattern("missing" if pair.what == "gradient" else "zero")
    if _is_transposed(ours, theirs) and not pair.is_pooled:
        return Pattern("transposed")
    if pair.gap == math.inf:
        return Pattern("shape")
    if min(map(norm_of, pair.sketches)) == 0:
        return Pattern("zero")
    if pair.calls and pair.what == "output" and not pair.is_input and _drew_others(pair):
        return Pattern("random")
    if pair.is_pooled or pair.gap < 4 * EPSILONS["float32"] * (pair.epsilon > EPSILONS["float64"]):
        return Pattern()
    if (factor := factor_between(ours, theirs)) is not None:
        if abs(factor + 1) < 1e-3:
            return Pattern("sign", -1.0)
        # Any two numbers have a ratio.
        if ours.size > 1 or is_round(factor):
            return Pattern("factor", factor)
    if pair.what != "update" and ours.size > 1 and _has_same_values(ours, theirs) and pair.gap > 0.01:
        return Pattern("order")
    is_alike = abs(math.log(ours.norm / theirs.norm)) < 0.05 + 2 / math.sqrt(ours.size)
    return Pattern("random" if pair.what == "weights" and ours.size >= 4 and is_alike and pair.gap > 0.5 else "")


def is_round(factor: float) -> bool:
    """Whether it is a whole number other than 1, or one over such a number."""
    ratio = max(abs(factor), 1 / abs(factor))
    return round(ratio) > 1 and abs(ratio - round(ratio)) < min(1e-3 * ratio, 0.01)


def _is_transposed(ours: Sketch, theirs: Sketch) -> bool:
    is_possible = len(ours.shape) == 2 and ours.shape == theirs.shape[::-1]
    return is_possible and gap_between(ours, theirs.transposed()) < _UNEXPLAINED * min(gap_between(ours, theirs), 1.0)


def _has_same_values(ours: Sketch, theirs: Sketch) -> bool:
    flat = Sketch(ours.dtype, (ours.size,), ours.packed)
    return pooled_distance(flat, theirs) < 1e-5


def _drew_others(pair: Pair) -> bool:
    assert pair.calls is not None
    ours, theirs = (call.drew for call in pair.calls)
    return bool(ours and theirs) and (ours != theirs or pair.is_pooled)
