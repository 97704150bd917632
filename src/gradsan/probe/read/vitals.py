"""Measures the gradients and updates of many parameters in a few operations, where they lie.

All of it expects to run under `private.unobserved`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gradsan.probe import private
from gradsan.probe.read.samples import spread_positions, values_at
from gradsan.probe.state.tensors import is_readable

_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
# Of each tensor, for all but the gradient's norm.
_SAMPLED = 512
# In one matrix of samples, and so of one tensor.
_MOST_ELEMENTS = 1 << 18
# Outside this range, the squares in a float32 norm vanish or overflow.
_SMALLEST, _LARGEST = 1e-16, 1e16


class Vitals(NamedTuple):
    """The `MEASURES` of a parameter's health."""

    gradient_norm: float | None = None
    weight_norm: float | None = None
    update: float | None = None
    zeros: float | None = None
    lost: float | None = None


@dataclass(frozen=True)
class Layout:
    """What the numbers of one batch stand for. It holds no tensor."""

    # The most elements that are sampled of each parameter.
    sampled: int
    # Of each parameter: its place among those given, and its number of elements.
    places: list[int]
    sizes: list[int]

    def read(self, numbers: Sequence[float]) -> Iterator[tuple[int, Vitals]]:
        count = len(self.places)
        columns = [numbers[at : at + count] for at in range(0, len(numbers), count)]
        for place, size, norm, top, spread, fed, *change in zip(self.places, self.sizes, *columns, strict=True):
            sampled = min(size, self.sampled)
            to_whole = math.sqrt(size / sampled)
            if 0 < top < math.inf and not _SMALLEST < norm < _LARGEST and norm == norm:
                norm = top * spread * to_whole
            if not change or (norm and not fed and not change[3]):  # the samples have missed the gradient
                yield place, Vitals(norm, zeros=1 - fed / sampled)
                continue
            scale, old, new, moved, lost = change
            # A bias may start at 0.
            weight = old or new
            update = moved / weight if weight else 0.0
            yield place, Vitals(norm, weight * scale * to_whole, update, 1 - fed / sampled, lost / fed if fed else None)


def is_measurable(weights: Any, gradient: Any) -> bool:
    if weights is None or weights.dtype not in _DTYPES or not weights.numel():
        return False
    is_alike = gradient.dtype in _DTYPES and gradient.device == weights.device and gradient.shape == weights.shape
    return is_alike and (gradient.is_sparse or is_readable(gradient))


class _Batch:
    """Parameters of one device and dtype, with a row of sampled elements for each."""

    def __init__(self, sampled: int, places: list[int], weights: list[Tensor], gradients: list[Tensor]) -> None:
        self.layout = Layout(sampled, places, [each.numel() for each in weights])
        self._device = weights[0].device
        large = {size for size in self.layout.sizes if size > sampled}
        self._positions = {size: _positions(sampled, size, self._device) for size in large}
        self._before = self._rows(weights)
        gradients = [each.coalesce() if each.is_sparse else each for each in gradients]
        rows = self._rows(gradients)
        norms = private.norms([each.values() if each.is_sparse else each for each in gradients], dtype=rows.dtype)
        top = _tops(rows)
        self._is_fed = rows != 0
        self._columns = [torch.stack(norms), top, _norms(rows, top), self._is_fed.sum(1, dtype=rows.dtype)]

    def _rows(self, tensors: list[Tensor]) -> Tensor:
        """Short rows end in zeros, which add to no sum."""
        rows = pad_sequence(list(map(self._row, tensors, self.layout.sizes)), batch_first=True)
        return rows if rows.dtype is torch.float64 else rows.float()

    def _row(self, tensor: Tensor, size: int) -> Tensor:
        if tensor.is_sparse:
            return _sparse_values_at(
                tensor, self._positions.get(size, torch.arange(min(size, self.layout.sampled), device=self._device))
            )
        if size in self._positions:
            positions = self._positions[size]
            # That is `values_at` in half the calls.
            return (
                tensor.view(-1).index_select(0, positions) if tensor.is_contiguous() else values_at(tensor, positions)
            )
        return tensor if tensor.dim() == 1 else tensor.reshape(-1)

    def numbers(self, weights: list[Any]) -> Tensor:
        """Given the weights after the update, unless the program has freed or replaced one meanwhile."""
        columns = self._columns
        are_same = (w is not None and w.numel() == size for w, size in zip(weights, self.layout.sizes, strict=True))
        if all(are_same) and {(each.device, each.dtype) for each in weights} == {(self._device, weights[0].dtype)}:
            before, after = self._before, self._rows(weights)
            change, scale = after - before, torch.maximum(_tops(before), _tops(after))
            lost = (self._is_fed & (change == 0)).sum(1, dtype=before.dtype)
            columns = [*columns, scale, *(_norms(rows, scale) for rows in (before, after, change)), lost]
        return torch.cat(columns)


def _count_for(weights: Tensor) -> int:
    """A few rows have nearly all the gradient of an embedding or a vocabulary's head, so each row is sampled."""
    return min(max(len(weights) if weights.dim() else 1, _SAMPLED), _MOST_ELEMENTS)


def _positions(count: int, size: int, device: torch.device) -> Tensor:
    if count == _SAMPLED or size % count:
        return spread_positions(count, size, device)
    return torch.arange(0, size, size // count, device=device) + spread_positions(count, size // count, device)


def _tops(rows: Tensor) -> Tensor:
    return rows.abs().amax(1)


def _norms(rows: Tensor, scale: Tensor) -> Tensor:
    """In units of `scale`, so that no square vanishes."""
    norms: Tensor = torch.linalg.vector_norm(rows / scale.clamp(min=torch.finfo(rows.dtype).tiny)[:, None], dim=1)
    return norms


def _sparse_values_at(gradient: Tensor, positions: Tensor) -> Tensor:
    values, indices = gradient.values(), gradient.indices()
    if not values.numel():
        return values.new_zeros(len(positions))
    width, stored = values[0].numel(), torch.zeros_like(indices[0])
    for size, index in zip(gradient.shape, indices, strict=False):
        stored = stored * size + index
    found = torch.searchsorted(stored, positions // width).clamp(max=len(stored) - 1)
    return values.reshape(len(stored), width)[found, positions % width] * (stored[found] == positions // width)


class Measurement:
    """Begins before an update, and ends after it. It keeps none of the program's tensors."""

    def __init__(self, weights: Sequence[Any], gradients: Sequence[Any]) -> None:
        kinds: dict[tuple[int, object], list[int]] = {}
        for place, (values, gradient) in enumerate(zip(weights, gradients, strict=True)):
            if gradient is not None and is_measurable(values, gradient):
                kinds.setdefault((_count_for(values), (values.device, values.dtype, gradient.dtype)), []).append(place)
        self._batches = []
        for (count, _), places in kinds.items():
            for start in range(0, len(places), most := _MOST_ELEMENTS // count):
                part = places[start : start + most]
                self._batches.append(_Batch(count, part, [weights[at] for at in part], [gradients[at] for at in part]))
        self.layouts = [batch.layout for batch in self._batches]

    def end(self, weights: Sequence[Any]) -> list[Tensor]:
        """A vector for each of the `layouts`."""
        return [batch.numbers([weights[at] for at in batch.layout.places]) for batch in self._batches]
