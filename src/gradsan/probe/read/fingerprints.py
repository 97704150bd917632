"""Checksums that tell whether two ranks hold the same bits. They stay on their device until they are fetched."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gradsan.history.values import Leaf
from gradsan.probe import private, private_distributed
from gradsan.probe.read.summaries import position_factors
from gradsan.probe.state.tensors import is_readable

# Up to this size each position has a factor of its own. In a plain sum, Adam's equal steps up and down could cancel.
_WEIGHTED = 1 << 16
_IN_NORM = 32
_BITS = {1: torch.uint8, 2: torch.int16}

Row = dict[Leaf, Tensor]


def _local(tensor: Any) -> Tensor | None:
    """This rank's values. None if they are unreadable, or one term of a sum over ranks."""
    layout = private_distributed.layout_of(tensor)
    if tensor is None or (layout and any(placement.is_partial() for placement in layout[1])):
        return None
    local: Tensor = private.local_part(tensor)
    return local if is_readable(local) and local.numel() and not local.is_complex() else None


class Checksums:
    def __init__(self) -> None:
        self._factors: dict[tuple[Any, int], Tensor] = {}

    def of(self, tensors: Iterable[tuple[Leaf, Any]]) -> Row:
        with private.unobserved():
            return {leaf: self._checksum(local) for leaf, tensor in tensors if (local := _local(tensor)) is not None}

    def _checksum(self, tensor: Tensor) -> Tensor:
        bits = tensor.detach().reshape(-1).contiguous().view(_BITS.get(tensor.element_size(), torch.int32))
        if (size := len(bits)) <= _WEIGHTED:
            bits = bits * self._factors_for(bits.device, size)
        return bits.sum(dtype=torch.int32)

    def _factors_for(self, device: Any, size: int) -> Tensor:
        if (device, size) not in self._factors:
            if size == _WEIGHTED:
                self._factors[device, size] = position_factors(size, device).int() | 1
            else:
                self._factors[device, size] = self._factors_for(device, _WEIGHTED)[:size]
        return self._factors[device, size]


def norms_of(tensors: Iterable[tuple[Leaf, Any]]) -> Row:
    """Of a few elements, since the differences of many would cancel. As bits, to travel with the checksums."""
    norms = {}
    with private.unobserved():
        for leaf, tensor in tensors:
            if (local := _local(tensor)) is not None and local.is_floating_point():
                some = local.reshape(-1)[:: local.numel() // _IN_NORM | 1].float()
                norms[leaf] = torch.linalg.vector_norm(some).view(torch.int32)
    return norms
