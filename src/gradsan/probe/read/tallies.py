"""Counts events and copies single numbers on their device, so that a light step does not wait for them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradsan.probe import private
from gradsan.probe.state.tensors import is_readable

_MOST_FLAGS = 64


def _is_number(tensor: Any) -> bool:
    return tensor is not None and is_readable(tensor) and tensor.numel() == 1 and tensor.is_floating_point()


def copy_of_number(tensor: Any) -> Tensor | None:
    """None unless the tensor is one readable number."""
    with private.unobserved():
        return tensor.detach().reshape(()).clone() if private.may_read_values() and _is_number(tensor) else None


def exceeds(numbers: Sequence[Any], limit: float) -> Tensor | None:
    """Whether any of them is above the limit. None if that cannot be read."""
    with private.unobserved():
        if not (numbers and private.may_read_values() and all(map(_is_number, numbers))):
            return None
        largest = torch.stack([each.to(numbers[0].device) for each in numbers]).max() if numbers[1:] else numbers[0]
        flag: Tensor = largest > limit
        return flag.reshape(()) if flag.dim() else flag


def is_capped(tensors: Sequence[Any], limit: float) -> Tensor | None:
    """Whether the limit is the largest magnitude in any of them."""
    with private.unobserved():
        readable = [each for each in tensors if each is not None and is_readable(each) and each.numel()]
        if not (readable and private.may_read_values()):
            return None
        return torch.stack(
            [(top == limit).to(readable[0].device) for top in private.largest_magnitudes(readable)]
        ).any()


class Tally:
    def __init__(self) -> None:
        self._count = 0
        self._flags: list[Tensor] = []

    def add(self, flag: Tensor | None) -> None:
        if flag is not None:
            self._count += 1
            self._flags.append(flag)
            if len(self._flags) > _MOST_FLAGS:
                self._flags = [self._sum()]

    def take(self) -> tuple[int, Tensor | None]:
        """How many flags were added since the last call, and how many of them were set."""
        if not (self._flags and private.may_read_values()):
            return 0, None
        taken = self._count, self._sum()
        self._count, self._flags = 0, []
        return taken

    def _sum(self) -> Tensor:
        with private.unobserved():
            return torch.stack([flag.to(self._flags[0].device) for flag in self._flags]).sum()
