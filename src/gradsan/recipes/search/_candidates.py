"""The operations that an edge can hold."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType

import torch
from torch import Tensor, nn

# (channels, stride, affine) -> a module that keeps the channels and divides height and width by stride, rounding up.
Candidate = Callable[[int, int, bool], nn.Module]

# The one name with a meaning: it competes in the search, but a genotype never keeps it.
NONE = "none"


class Zero(nn.Module):
    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return x.new_zeros(x[:, :, :: self.stride, :: self.stride].shape)


class Halve(nn.Module):
    """Halves height and width with two 1x1 convolutions, one pixel apart."""

    def __init__(self, in_channels: int, channels: int, affine: bool) -> None:
        super().__init__()
        self.even = nn.Conv2d(in_channels, channels // 2, 1, stride=2, bias=False)
        self.odd = nn.Conv2d(in_channels, channels - channels // 2, 1, stride=2, bias=False)
        self.norm = nn.BatchNorm2d(channels, affine=affine)

    def forward(self, x: Tensor) -> Tensor:
        x = x.relu()
        # Padding keeps the halves the same size when a side is odd.
        shifted = nn.functional.pad(x[:, :, 1:, 1:], (0, 1, 0, 1))
        out: Tensor = self.norm(torch.cat([self.even(x), self.odd(shifted)], dim=1))
        return out


def project(in_channels: int, channels: int, affine: bool) -> nn.Module:
    conv = nn.Conv2d(in_channels, channels, 1, bias=False)
    return nn.Sequential(nn.ReLU(), conv, nn.BatchNorm2d(channels, affine=affine))


def _none(channels: int, stride: int, affine: bool) -> nn.Module:
    return Zero(stride)


def _skip(channels: int, stride: int, affine: bool) -> nn.Module:
    return nn.Identity() if stride == 1 else Halve(channels, channels, affine)


def _pool(kind: Callable[..., nn.Module], channels: int, stride: int, affine: bool) -> nn.Module:
    pool = kind(3, stride=stride, padding=1)
    # In the search, a pool is normalised so that its scale matches its rivals'.
    return pool if affine else nn.Sequential(pool, nn.BatchNorm2d(channels, affine=False))


def _depthwise(size: int, dilation: int, channels: int, stride: int, affine: bool) -> nn.Module:
    return nn.Sequential(
        nn.ReLU(),
        nn.Conv2d(channels, channels, size, stride, dilation * (size // 2), dilation, groups=channels, bias=False),
        nn.Conv2d(channels, channels, 1, bias=False),
        nn.BatchNorm2d(channels, affine=affine),
    )


def _separable(size: int, channels: int, stride: int, affine: bool) -> nn.Module:
    return nn.Sequential(_depthwise(size, 1, channels, stride, affine), _depthwise(size, 1, channels, 1, affine))


CANDIDATES: Mapping[str, Candidate] = MappingProxyType(
    {
        NONE: _none,
        "skip": _skip,
        "max_pool_3x3": partial(_pool, nn.MaxPool2d),
        "avg_pool_3x3": partial(_pool, partial(nn.AvgPool2d, count_include_pad=False)),
        "sep_conv_3x3": partial(_separable, 3),
        "sep_conv_5x5": partial(_separable, 5),
        "dil_conv_3x3": partial(_depthwise, 3, 2),
        "dil_conv_5x5": partial(_depthwise, 5, 2),
    }
)


def check_candidates(candidates: Mapping[str, Candidate]) -> None:
    if not isinstance(candidates, Mapping):
        raise ValueError(f"candidates must map names to functions, got a {type(candidates).__name__}")
    for name, make in candidates.items():
        if not isinstance(name, str) or not name:
            raise ValueError(f"a candidate's name must be a non-empty string, got {name!r}")
        if not callable(make) or isinstance(make, nn.Module):
            raise ValueError(f"candidate {name!r} must be a function (channels, stride, affine) that makes a module")
    if not set(candidates) - {NONE}:
        raise ValueError(f"candidates must hold something other than {NONE!r}")


def build(candidates: Mapping[str, Candidate], name: str, channels: int, stride: int, affine: bool) -> nn.Module:
    module = candidates[name](channels, stride, affine)
    if not isinstance(module, nn.Module):
        raise ValueError(f"candidate {name!r} must return an nn.Module, got a {type(module).__name__}")
    return module


def run(name: str, module: nn.Module, x: Tensor, stride: int) -> Tensor:
    """Checks the shape, since the sum at a node would broadcast a wrong one silently."""
    out: Tensor = module(x)
    batch, channels, height, width = x.shape
    expected = (batch, channels, (height + stride - 1) // stride, (width + stride - 1) // stride)
    if out.shape != expected:
        raise ValueError(
            f"candidate {name!r} at stride {stride} must turn {tuple(x.shape)} into {expected}, got {tuple(out.shape)}"
        )
    return out
