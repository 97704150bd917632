"""Brings numbers to the host, which is the only thing that makes gradsan wait for a device."""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradsan.probe import private

_WORD = torch.int32
# Each dtype travels as one of these, which `array` knows by these codes. Apple's GPUs have no float64 to widen to.
_CODES = {torch.float32: "f", torch.float64: "d", torch.int64: "q"}


def is_on_host(tensor: Any) -> bool:
    """Whether reading it waits for nothing."""
    return bool(tensor.is_cpu)


def fetch(scalars: Sequence[Tensor | None]) -> list[Any]:
    """The scalars as numbers, with one transfer for each device.

    None stays None, a complex number is its size, and a vector becomes a sequence.
    """
    # Scalars go by their dtype, and a vector by its place.
    batches: dict[torch.device, dict[torch.dtype | int, list[int]]] = {}
    for at, scalar in enumerate(scalars):
        if scalar is not None:
            batches.setdefault(scalar.device, {}).setdefault(at if scalar.dim() else scalar.dtype, []).append(at)
    numbers: list[Any] = [None] * len(scalars)
    for device, batch in batches.items():
        with private.unobserved(), _allowed_to_wait(device):
            parts: list[Any] = [[scalars[at] for at in places] for places in batch.values()]
            rows = _transfer([_widened(part[0] if part[0].dim() else torch.stack(part)) for part in parts])
        for (kind, places), row in zip(batch.items(), rows, strict=True):
            for at, number in zip(places, [row] if isinstance(kind, int) else row, strict=True):
                numbers[at] = bool(number) if kind is torch.bool else number
    return numbers


class Streams:
    """Where scalars were computed. A fetch waits only for the stream that is current then, which may be another."""

    def __init__(self) -> None:
        self._ends: dict[Any, Any] = {}

    def note(self, scalars: Sequence[Tensor | None]) -> None:
        """Call it on the stream that has just computed them."""
        with private.without_overrides():
            devices = {scalar.device for scalar in scalars if scalar is not None and scalar.is_cuda}
        for stream in map(torch.cuda.current_stream, devices):
            self._ends[stream] = stream.record_event(self._ends.get(stream))

    def join(self) -> None:
        """Have the current stream wait for those scalars, and for none of the program's later work."""
        for stream, end in self._ends.items():
            torch.cuda.current_stream(stream.device).wait_event(end)


def _widened(row: Tensor) -> Tensor:
    row = row.abs() if row.is_complex() else row
    return row if row.dtype in _CODES else row.float() if row.is_floating_point() else row.long()


def _transfer(rows: list[Tensor]) -> list[Sequence[Any]]:
    if len(rows) == 1:
        return [rows[0].tolist()]
    words = [row.view(_WORD) for row in rows]
    arrived, start = array("i", torch.cat(words).tolist()), 0
    found: list[Sequence[Any]] = []
    for row, part in zip(rows, words, strict=True):
        found.append(array(_CODES[row.dtype], arrived[start : start + len(part)].tobytes()))
        start += len(part)
    return found


@contextmanager
def _allowed_to_wait(device: torch.device) -> Iterator[None]:
    """A program may have CUDA warn or raise at each wait, to find its own."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
