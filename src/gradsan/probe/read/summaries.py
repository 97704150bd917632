"""Reduces tensors to a few numbers where they lie."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradsan.history.values import Leaf
from gradsan.probe import private
from gradsan.probe.read import host
from gradsan.probe.read.host import fetch
from gradsan.probe.state.tensors import is_readable

# Taken before the light tier wraps it.
_item, _tolist = Tensor.item, Tensor.tolist
_CHUNK = 1 << 20
_PRIME = 2_147_483_647
# Stacking fewer CPU scalars than this costs more than reading them one by one.
_SMALLEST_BATCH = 8
_FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128})


@dataclass(frozen=True, slots=True)
class Summary:
    """A few numbers that stand for a tensor's values. Only the measures that were asked for are set."""

    # How many elements are NaN or Inf.
    nonfinite: int = 0
    # The largest magnitude.
    largest: float = math.nan
    norm: float = math.nan
    # Of the bits, so that it shows the smallest change in any dtype.
    checksum: int = 0


def _real(tensor: Tensor) -> Tensor:
    values = tensor.resolve_conj().resolve_neg().flatten()
    return torch.view_as_real(values).flatten() if values.is_complex() else values


def _norm(tensor: Tensor) -> Tensor:
    is_narrow = tensor.is_floating_point() and tensor.element_size() in (2, 4)
    norm: Tensor = torch.linalg.vector_norm(tensor if is_narrow else tensor.float(), dtype=torch.float32)
    return norm


def position_factors(count: int, device: torch.device) -> Tensor:
    """Scattered integers, the same in every process."""
    return (torch.arange(1, count + 1, device=device) * 48_271 % _PRIME).square() % _PRIME


def _checksum(tensor: Tensor) -> Tensor:
    bits = _real(tensor).contiguous().view(torch.uint8 if tensor.element_size() == 1 else torch.int16)
    # Without a weight for each position, equal steps up and down would cancel.
    weights = position_factors(min(len(bits), _CHUNK), bits.device)
    return torch.stack([(chunk * weights[: len(chunk)]).sum() for chunk in bits.split(_CHUNK)]).sum()  # type: ignore[no-untyped-call]


_MEASURES: dict[str, Callable[[Tensor], Tensor]] = {
    "nonfinite": lambda tensor: (~tensor.isfinite()).sum(),
    "largest": lambda tensor: tensor.abs().max(),
    "norm": lambda tensor: _norm(_real(tensor) if tensor.is_complex() else tensor),
    "checksum": _checksum,
}


def measure(tensors: Iterable[Any], name: str) -> list[Tensor | None]:
    """One field of each tensor's `Summary`, left on its device.

    None for a tensor that is absent, empty or unreadable, or while no value may be read.
    """
    with private.unobserved():
        may_read = private.may_read_values()
        chosen = [t.detach() if may_read and t is not None and is_readable(t) and t.numel() else None for t in tensors]
        return [None if tensor is None else _MEASURES[name](tensor) for tensor in chosen]


def summarize(tensors: Iterable[Any], *measures: str) -> list[Summary | None]:
    """A summary of each tensor, or None. It waits for the device, so a healthy step uses `measure` and `Readings`."""
    with private.unobserved():
        given = list(tensors)
    numbers = fetch([scalar for name in measures for scalar in measure(given, name)])
    rows = (numbers[at :: len(given)] for at in range(len(given)))
    return [None if None in row else Summary(**dict(zip(measures, row, strict=True))) for row in rows]


def total_of(tensor: Any) -> Tensor | None:
    """The sum of a real floating-point tensor, left on its device. Expects overrides to be switched off."""
    if tensor is None or not (tensor.is_floating_point() and is_readable(tensor) and private.may_read_values()):
        return None
    with private.without_dispatch():
        return Tensor.sum(tensor, dtype=None if tensor.element_size() >= 4 else torch.float32)


def totals_of(tensors: Iterable[Any]) -> list[Tensor | None]:
    """For each readable tensor a scalar on its device, which is finite if the tensor is. Expects overrides to be off.

    On the CPU it is the sum, which is quickest there but may overflow by itself.
    """
    given = list(tensors)
    totals: list[Tensor | None] = [None] * len(given)
    batches: dict[object, dict[int, Tensor]] = {}
    with private.without_dispatch():
        for at, tensor in enumerate(given) if private.may_read_values() else ():
            if tensor is not None and tensor.dtype in _FLOATS and is_readable(tensor) and tensor.numel():
                values = tensor.detach() if tensor.requires_grad else tensor
                if host.is_on_host(values) or values.is_complex():
                    totals[at] = values.sum(dtype=torch.float32 if values.dtype is torch.float16 else None)
                else:
                    batches.setdefault((values.device, values.dtype), {})[at] = values
        for batch in batches.values():
            for at, largest in zip(batch, private.largest_magnitudes(list(batch.values())), strict=True):
                totals[at] = largest
    return totals


def flagged(totals: Sequence[Any]) -> list[int]:
    """The positions of the totals that were read, and are NaN or Inf."""
    return [at for at, total in enumerate(totals) if total is not None and total - total != 0]


def is_loss_finite(roots: Any) -> bool:
    """For a light pass, so a loss that is on a device, or that is not one number, counts as finite."""
    loss = roots[0] if roots else None
    if type(loss) is not Tensor or not host.is_on_host(loss) or loss.dim() or not private.may_read_values():
        return True
    with private.without_dispatch():
        number = _item(loss)
    return bool(number - number == 0)


def nonfinite_among(tensors: Iterable[Any]) -> list[int]:
    """The positions of the tensors that hold a NaN or Inf. It waits for the device, and expects overrides to be off."""
    given = list(tensors)
    totals = totals_of(given)
    if len(totals) < _SMALLEST_BATCH and all(total is None or host.is_on_host(total) for total in totals):
        with private.without_dispatch():
            suspects = flagged([None if total is None else _item(total) for total in totals])
    else:
        suspects = flagged(fetch(totals))
    summaries = summarize([given[at] for at in suspects], "nonfinite") if suspects else []
    return [at for at, summary in zip(suspects, summaries, strict=True) if summary and summary.nonfinite]


def are_gradients_finite(sentinels: dict[Leaf, bool]) -> bool:
    """Check a few gradients in a light pass. Python adds up a short CPU vector faster than PyTorch dispatches."""
    for leaf, is_short_vector in sentinels.items() if sentinels and private.may_read_values() else ():
        grad: Any = getattr(leaf.tensor(), "grad", None)
        if grad is not None and host.is_on_host(grad):
            is_short = is_short_vector and type(grad) is Tensor and grad.layout is torch.strided
            if not (is_short and math.isfinite(sum(_tolist(grad)))) and nonfinite_among([grad]):
                return False
    return True
