"""Measures how samples of weights have moved. All of it expects to run under `private.unobserved`."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gradsan.probe.read.host import fetch
from gradsan.probe.read.samples import can_sample, some_values, values_at

_ROWS, _COLUMNS = 64, 16
_FINGERPRINTED = 16
_NEAR = 16


def is_measurable(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_floating_point() and can_sample(tensor)


def intended_sizes(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    """For the sampled elements, numbers in proportion to the steps that an optimizer with this state meant to take."""
    found = {name: some_values(each).float() for name, each in state.items() if _is_like(each, gradient)}
    sizes = found.get("exp_avg", found.get("momentum_buffer"))
    sizes = (some_values(gradient).float() if sizes is None else sizes).abs()
    squares = found.get("exp_avg_sq", found.get("square_avg", found.get("sum")))
    return sizes if squares is None else sizes / (squares.sqrt() + 1e-8)


def _is_like(state: Any, gradient: Tensor) -> bool:
    return is_measurable(state) and state.shape == gradient.shape and state.device == gradient.device


def lost_part(before: Tensor, after: Tensor, sizes: Tensor) -> list[Tensor]:
    """From samples before and after a step, and its intended sizes: the size that was lost, and the whole."""
    return [(sizes * (before == after)).sum(), sizes.sum()]


def top_of(gradient: Tensor) -> Tensor:
    return some_values(gradient).abs().max()


def wide_gaps(average: Tensor, weights: Tensor) -> Tensor:
    """How far samples of an average are from the weights; 0 where that is within a few steps of its dtype."""
    gaps = (weights.to(average.device).float() - average.float()).abs()
    return gaps * (gaps > _NEAR * torch.finfo(average.dtype).eps * average.float().abs())


def fingerprints(tensors: Iterable[Tensor]) -> list[float]:
    """Numbers that tell trained tensors of one shape apart, on any device."""
    scalars = []
    for tensor in tensors:
        first = values_at(tensor, torch.arange(min(tensor.numel(), _FINGERPRINTED), device=tensor.device)).float()
        scalars.append(first.view(torch.int32).sum())
    return fetch(scalars)


class Mask:
    """Follows some elements of a weight, to see whether their gradient is always set to zero, and they still move."""

    def __init__(self, gradient: Tensor) -> None:
        # In an embedding, few rows have a gradient at all.
        width = math.prod(gradient.shape[1:])
        is_fed = gradient.any(tuple(range(1, gradient.dim()))) if gradient.dim() > 1 else gradient.reshape(-1) != 0
        # Evenly spaced among those, with repeats if they are few. Asking how many they are would wait for the device.
        ranks, count = is_fed.cumsum(0), min(len(is_fed), _ROWS * _COLUMNS // min(width, _COLUMNS))
        wanted = torch.arange(count, device=gradient.device) * ranks[-1] // count + 1
        rows = torch.searchsorted(ranks, wanted).clamp(max=len(is_fed) - 1)
        columns = torch.arange(0, width, max(1, width // _COLUMNS), device=gradient.device)
        self._positions = (rows[:, None] * width + columns).flatten()
        self._given = self._masked = self._passed = torch.zeros_like(self.sample(gradient), dtype=torch.bool)

    def sample(self, tensor: Tensor) -> Tensor:
        return values_at(tensor, self._positions)

    def given(self, gradient: Tensor) -> None:
        """Note a gradient as it is before the program edits it."""
        values = self.sample(gradient)
        self._given = self._given | ((values != 0) & values.isfinite())

    def applied(self, gradient: Tensor) -> list[Tensor]:
        """Note the gradient that a step uses. Returns whether any element is masked, and whether the mask varies."""
        is_zero = self.sample(gradient) == 0
        self._masked, self._passed = self._masked | (self._given & is_zero), self._passed | ~is_zero
        self._given = torch.zeros_like(self._given)
        return [self._masked.any(), (self._masked & self._passed).any()]

    def distances(self, *pairs: tuple[Tensor, Tensor]) -> list[Tensor]:
        """How far the masked elements are apart in each pair of samples, relative to their size."""
        masked = ([values.float() * self._masked for values in pair] for pair in pairs)
        return [(new - old).norm() / torch.maximum(old.norm(), new.norm()).clamp(min=1e-30) for old, new in masked]
