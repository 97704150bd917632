"""Keeps some of a tensor's values on its device, enough to prove later that they changed.

All of it expects to run under `private.unobserved`.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradsan.probe.read.host import fetch
from gradsan.probe.state.tensors import is_readable

_WHOLE = 8192
_SAMPLED = 1024
_GOLDEN = (math.sqrt(5) - 1) / 2
# Adding a number and taking it away again leaves this much, relative to the largest value.
_ROUNDING = 4 * torch.finfo(torch.float32).eps


@dataclass(frozen=True, slots=True)
class Region:
    """Which elements of its storage a tensor covers."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Any) -> "Region":
        return cls(tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        return self.start + 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def may_overlap(self, other: "Region") -> bool:
        return self.dtype != other.dtype or (self.start < other.end and other.start < self.end)

    def is_within(self, other: "Region") -> bool:
        is_dense = other.end - other.start == other.count and 0 not in other.strides
        return self == other or (is_dense and other.start <= self.start and self.end <= other.end)

    def offsets(self, positions: Tensor) -> Tensor:
        """Where the elements with these row-major positions lie."""
        offsets = torch.full_like(positions, self.start)
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            offsets += positions % size * stride
            positions = positions // size
        return offsets

    def positions(self, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse of `offsets`, and a mask of those that lie in the region."""
        rest, positions = offsets - self.start, torch.zeros_like(offsets)
        for axis in sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis]):
            if self.strides[axis]:
                index = (rest // self.strides[axis]).clamp(0, self.shape[axis] - 1)
                rest = rest - index * self.strides[axis]
                positions += index * math.prod(self.shape[axis + 1 :])
        return positions, rest == 0


def _flat(tensor: Any) -> Tensor:
    """The storage up to the tensor's end, so that offsets index it."""
    flat: Tensor = tensor.detach().as_strided((Region.of(tensor).end,), (1,), 0)
    return flat


def spread_positions(wanted: int, count: int, device: torch.device) -> Tensor:
    """Positions below `count`, all different if they can be. Made on the device, since a copy would wait for it."""
    # Steps of the golden ratio cover the rows evenly, and the columns too if they share no factor with the size.
    stride = round(count * _GOLDEN)
    while math.gcd(stride, count) > 1:
        stride += 1
    return torch.arange(0, wanted * stride, stride, device=device) % count


def _sampled_positions(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device) if count <= _WHOLE else spread_positions(_SAMPLED, count, device)


def values_at(tensor: Any, positions: Tensor) -> Tensor:
    positions = positions.to(tensor.device)
    if tensor.is_contiguous():
        values: Tensor = tensor.detach().view(-1).index_select(0, positions)
        return values
    return _flat(tensor)[Region.of(tensor).offsets(positions)]


def some_values(tensor: Any) -> Tensor:
    if tensor.numel() <= _WHOLE:
        copy: Tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
        return copy.view(-1)
    return values_at(tensor, _sampled_positions(tensor.numel(), tensor.device))


def can_sample(tensor: Any) -> bool:
    is_simple = is_readable(tensor) and not (tensor.is_conj() or tensor.is_neg())
    # Most operations are missing for 8-bit floats and wide unsigned integers.
    is_exotic = tensor.element_size() == 1 if tensor.is_floating_point() else "uint" in str(tensor.dtype)
    return is_simple and tensor.numel() > 0 and (tensor.dtype is torch.uint8 or not is_exotic)


def _total(tensor: Tensor) -> Tensor:
    return tensor.detach().sum(dtype=torch.float32 if tensor.is_floating_point() else None)


def relative_distances(pairs: Iterable[tuple[Tensor, Tensor]]) -> list[Tensor]:
    finite = ([values.float().nan_to_num(0, 0, 0) for values in pair] for pair in pairs)
    return [(old - new).norm() / old.norm().clamp(min=1e-6) for old, new in finite]


class Sample:
    """A small tensor whole. Of a large one, some elements and the sum."""

    __slots__ = ("region", "total", "values")

    def __init__(self, tensor: Any) -> None:
        self.region = Region.of(tensor)
        self.values = some_values(tensor)
        self.total = _total(tensor) if tensor.numel() > _WHOLE else None

    def equals(self, other: "Sample") -> bool:
        return all(fetch([(self.values == other.values).all()]))

    def differs(self, tensor: Any, region: Region, masked: list[Region]) -> Tensor | None:
        """Whether `tensor`, which covered `region` of the sampled storage, holds other values now. Left on the device.

        The `masked` regions are left out.
        """
        if region.dtype != self.region.dtype or tensor.dtype != region.dtype or tuple(tensor.shape) != region.shape:
            return None
        inside = None
        if region == self.region and not masked:
            new = some_values(tensor)
        else:
            offsets = self.region.offsets(_sampled_positions(self.region.count, self.values.device))
            positions, inside = region.positions(offsets)
            for other in masked:
                inside &= ~other.positions(offsets)[1] & (other.dtype == region.dtype)
            new = values_at(tensor, positions)
        old, new = self.values, new.to(self.values.device)
        are_same = (old == new) | ((old != old) & (new != new))
        # Picking those inside would wait for the device, to learn how many they are.
        are_same = are_same if inside is None else are_same | ~inside
        slack: Tensor | float = 0.0
        if old.is_floating_point() or old.is_complex():
            noise = _ROUNDING * self.values.abs().nan_to_num(0, 0, 0).max().float()
            are_same |= (old - new).abs() <= noise
            # Summing has a rounding error of its own.
            slack = 0.0 if self.total is None else noise * 8 * math.sqrt(self.region.count) + 1e-4 * self.total.abs()
        differs = ~are_same.all()
        if self.total is not None and not masked and region == Region.of(tensor) and self.region.is_within(region):
            now = _total(tensor.detach().as_strided(self.region.shape, self.region.strides, self.region.start))
            differs |= (now.to(self.total.device) - self.total).abs() > slack
        return differs
