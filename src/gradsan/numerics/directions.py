"""Random directions in which to move an input without leaving the set that it comes from."""

import torch
from torch import Tensor

from gradsan.numerics.subject import is_near, widened

_ROUNDING = 1e-5


def noise_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    wide = widened(tensor)
    return torch.randn(wide.shape, dtype=wide.dtype, generator=generator, device="cpu").to(wide.device)


def direction_for(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Each element moves in proportion to its size, so signs, masks and the kinks at zero stay as they are."""
    x = widened(tensor).nan_to_num(0, 0, 0)
    noise = noise_like(x, generator)
    if not x.any():
        return _symmetric_like(x, noise * 1e-2 * widened(tensor).isfinite())
    return _symmetric_like(x, _tangent(x, noise, noise * x.abs()))


def free_direction_for(tensor: Tensor, generator: torch.Generator, least: float = 0.0) -> Tensor:
    """Every finite element moves, on a scale of at least `least`. Zeros move as far as the average element."""
    return noise_like(tensor, generator) * _scales(tensor).clamp_min(least) * widened(tensor).isfinite()


def inward_direction_for(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Breaks ties. Elements shrink and zeros grow, which keeps them inside most domains."""
    x = widened(tensor).nan_to_num(0, 0, 0)
    lengths = 0.2 + noise_like(x.real, generator).abs()
    return _symmetric_like(x, lengths * (-x).where(x != 0, _scales(x)))


def is_symmetric(x: Tensor) -> bool:
    return _is_square(x) and is_near(x.mH, x, _ROUNDING)


def _scales(tensor: Tensor) -> Tensor:
    sizes = widened(tensor).nan_to_num(0, 0, 0).abs()
    return sizes.where(sizes != 0, float(sizes.mean()) or 1.0)


def _is_square(x: Tensor) -> bool:
    return x.dim() > 1 and x.shape[-1] == x.shape[-2] > 1


def _symmetric_like(x: Tensor, direction: Tensor) -> Tensor:
    # A function of symmetric matrices may read one triangle, and still spread its gradient over both.
    return (direction + direction.mH) / 2 if is_symmetric(x) else direction


def _tangent(x: Tensor, noise: Tensor, direction: Tensor) -> Tensor:
    """A backward may rely on getting rotations, probabilities or unit vectors."""
    if _is_square(x) and is_near(x.mH @ x, torch.eye(x.shape[-1]).to(x).expand_as(x), _ROUNDING):
        return x @ (noise - noise.mH)
    for dim in range(x.dim()):
        if x.shape[dim] == 1:
            continue
        for weights in (torch.ones_like(x), x.conj()):
            total = (weights * x).sum(dim, keepdim=True)
            if is_near(total, torch.ones_like(total), _ROUNDING):
                return direction - x * (weights * direction).sum(dim, keepdim=True).real
    return direction
