"""Reads what a criterion is given, and what kind of non-finite values a tensor holds."""

from typing import Any

import torch
from torch import Tensor

from gradsan.probe import private
from gradsan.probe.read.host import fetch
from gradsan.probe.read.movements import is_measurable

# The levels of `badness`.
INF, NAN = 1, 2
_MOST_ROWS = 8
# Half precision rounds each of many probabilities.
_TOLERANCE = 0.05


def misses_one_by(scores: Any, dim: int, *, are_logs: bool) -> Tensor | None:
    """How far the first rows are from being probabilities along a dimension, or their logarithms."""
    if not (private.may_read_values() and is_measurable(scores) and scores.dim()):
        return None
    with private.unobserved():
        rows = scores.detach().movedim(dim, -1)
        rows = rows[(slice(_MOST_ROWS),) * (rows.dim() - 1)].float()
        miss: Tensor = ((rows.exp() if are_logs else rows).sum(-1) - 1).abs().max()
        return miss


def adds_up_to_one(miss: float | None) -> bool | None:
    """From what `misses_one_by` gave. None if that could not be read."""
    return None if miss is None or miss != miss else miss < _TOLERANCE


def counted_targets(targets: Any, ignored: int) -> Tensor:
    """How many of them count, left on their device."""
    with private.unobserved():
        count: Tensor = (targets != ignored).sum()
        return count


def badness(tensor: Any) -> Tensor | None:
    """2 for a tensor with NaN, 1 for one with Inf, else 0. Left on its device."""
    if not (private.may_read_values() and is_measurable(tensor)):
        return None
    with private.unobserved():
        # Unlike a sum, these two neither overflow nor make a NaN of opposite infinities.
        ends = torch.stack(torch.aminmax(tensor.detach()))
        return ends.isnan().any().long() + (~ends.isfinite()).any()


def badness_of(tensors: list[Any]) -> list[int]:
    """The same for several, as numbers. 0 for one that cannot be read."""
    return [level or 0 for level in fetch([badness(tensor) for tensor in tensors])]
