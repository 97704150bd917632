"""Reduces tensors to a few numbers where they lie, and brings those numbers to the host in batches."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradsan.history.values import Leaf
from gradsan.probe import private
from gradsan.probe.state.tensors import is_readable

# Taken before the light tier wraps it.
_item = Tensor.item
_PROJECTED, _CHUNK = 1 << 16, 1 << 20
_PRIME = 2_147_483_647
# Stacking fewer CPU scalars than this costs more than reading them one by one.
_SMALLEST_BATCH = 8


@dataclass(frozen=True, slots=True)
class Summary:
    """A few numbers that stand for a tensor's values. Only the measures that were asked for are set."""

    # How many elements are NaN or Inf.
    nonfinite: int = 0
    # The largest magnitude.
    largest: float = math.nan
    norm: float = math.nan
    # On a fixed direction, scaled to be about as large as the norm.
    projection: float = math.nan
    # Of the bits, so that it shows the smallest change in any dtype.
    checksum: int = 0


def fetch(scalars: Sequence[Tensor]) -> list[Any]:
    """The only place that waits for a device: once for each device and dtype among the scalars."""
    if len(scalars) == 1 or (len(scalars) < _SMALLEST_BATCH and all(scalar.is_cpu for scalar in scalars)):
        return [scalar.item() for scalar in scalars]
    batches: dict[object, list[Tensor]] = {}
    for scalar in scalars:
        batches.setdefault((scalar.device, scalar.dtype), []).append(scalar.detach())
    numbers = {key: iter(torch.stack(batch).tolist()) for key, batch in batches.items()}
    return [next(numbers[scalar.device, scalar.dtype]) for scalar in scalars]


def _real(tensor: Tensor) -> Tensor:
    values = tensor.resolve_conj().resolve_neg().flatten()
    return torch.view_as_real(values).flatten() if values.is_complex() else values


def _projection(tensor: Tensor) -> Tensor:
    values = _real(tensor)
    part = values[:: math.ceil(len(values) / _PROJECTED)].float()
    direction = torch.arange(len(part), dtype=torch.float64, device="cpu").square().add(0.5).cos()
    return (part * direction.to(part)).sum()


def _checksum(tensor: Tensor) -> Tensor:
    bits = _real(tensor).contiguous().view(torch.uint8 if tensor.element_size() == 1 else torch.int16)
    # Without a weight for each position, equal steps up and down would cancel.
    weights = (torch.arange(1, min(len(bits), _CHUNK) + 1, device=bits.device) * 48_271 % _PRIME).square() % _PRIME
    return torch.stack([(chunk * weights[: len(chunk)]).sum() for chunk in bits.split(_CHUNK)]).sum()  # type: ignore[no-untyped-call]


_MEASURES: dict[str, Callable[[Tensor], Tensor]] = {
    "nonfinite": lambda tensor: (~tensor.isfinite()).sum(),
    "largest": lambda tensor: tensor.abs().max(),
    "norm": lambda tensor: torch.linalg.vector_norm(_real(tensor).float()),
    "projection": _projection,
    "checksum": _checksum,
}


def summarize(tensors: Iterable[Any], *measures: str) -> list[Summary | None]:
    """A summary of each tensor. None for one that is absent, empty or unreadable, or while no value may be read."""
    with private.unobserved():
        may_read = private.may_read_values()
        chosen = [t.detach() if may_read and t is not None and is_readable(t) and t.numel() else None for t in tensors]
        numbers = iter(fetch([_MEASURES[name](t) for t in chosen if t is not None for name in measures]))
    return [None if t is None else Summary(**{name: next(numbers) for name in measures}) for t in chosen]


def total_of(tensor: Any) -> Tensor | None:
    """The sum of a real floating-point tensor, left on its device. Expects overrides to be switched off."""
    if tensor is None or not (tensor.is_floating_point() and is_readable(tensor) and private.may_read_values()):
        return None
    with private.without_dispatch():
        return Tensor.sum(tensor, dtype=None if tensor.element_size() >= 4 else torch.float32)


def is_loss_finite(roots: Any) -> bool:
    """For a light pass, so a loss that is on a device, or that is not one number, counts as finite."""
    loss = roots[0] if roots else None
    if type(loss) is not Tensor or not loss.is_cpu or loss.dim() or not private.may_read_values():
        return True
    with private.without_dispatch():
        number = _item(loss)
    return bool(number - number == 0)


def nonfinite_among(tensors: Iterable[Any]) -> list[int]:
    """The positions of the tensors that hold a NaN or Inf. Expects torch function overrides to be switched off."""
    chosen, totals, found = [], [], []
    with private.without_dispatch():
        for at, tensor in enumerate(tensors):
            if tensor is not None and is_readable(tensor):
                chosen.append((at, tensor))
                totals.append((tensor.detach() if tensor.requires_grad else tensor).sum() if tensor.dim() else tensor)
        for (at, tensor), total in zip(chosen, fetch(totals), strict=True):
            # The sum is the quick test, but may overflow by itself.
            if total - total != 0 and any(each and each.nonfinite for each in summarize([tensor], "nonfinite")):
                found.append(at)
    return found


def are_gradients_finite(sentinels: dict[Leaf, bool]) -> bool:
    """Check a few gradients in a light pass. Python adds up a short CPU vector faster than PyTorch dispatches."""
    for leaf, is_short_vector in sentinels.items():
        grad: Any = getattr(leaf.tensor(), "grad", None)
        is_short = is_short_vector and type(grad) is Tensor and grad.layout is torch.strided
        if not (is_short and math.isfinite(sum(grad.tolist()))) and nonfinite_among([grad]):
            return False
    return True
