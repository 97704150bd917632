"""Batch normalisation by running moments, in training too."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

# A variance from a handful of samples can be near 0 by chance, so it has a floor at first.
_EARLY_SAMPLES = 20
_EARLY_VARIANCE = 0.01


class RunningBatchNorm(nn.Module):
    """A stand-in for `BatchNorm1d`, `2d` and `3d` that trains at batch sizes down to 1.

    Each training call moves the running moments toward the batch's and normalises with the result.
    The gradient flows through the current batch's share of them, and never into earlier batches.

    Args:
        num_features: C, in input of shape (N, C) to (N, C, D, H, W).
        momentum: How far a batch of 1 or 2 moves the moments. Larger batches move them further.
        eps: Added to the variance.
        refresh_every: Update the moments on the first training call and then on every n-th.
    """

    running_mean: Tensor
    running_var: Tensor
    running_count: Tensor
    num_batches_tracked: Tensor
    num_samples_tracked: Tensor

    def __init__(self, num_features: int, momentum: float = 0.1, eps: float = 1e-5, refresh_every: int = 1) -> None:
        super().__init__()
        for name, value in (("num_features", num_features), ("refresh_every", refresh_every)):
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be an integer of at least 1, got {value!r}")
        if not isinstance(momentum, int | float) or not 0 < momentum <= 1:
            raise ValueError(f"momentum must be above 0 and at most 1, got {momentum!r}")
        if not isinstance(eps, int | float) or not 0 < eps < math.inf:
            raise ValueError(f"eps must be positive and finite, got {eps!r}")
        self.num_features = num_features
        self.momentum = momentum
        self.eps = eps
        self.refresh_every = refresh_every
        self.weight = nn.Parameter(torch.ones(num_features))
        self.bias = nn.Parameter(torch.zeros(num_features))
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))
        self.register_buffer("running_count", torch.zeros(()))
        self.register_buffer("num_batches_tracked", torch.tensor(0))
        self.register_buffer("num_samples_tracked", torch.tensor(0))

    def reset_running_stats(self) -> None:
        """Forget every batch seen so far."""
        for buffer in self.buffers():
            buffer.zero_()
        self.running_var.fill_(1)

    def reset_parameters(self) -> None:
        """Return to the state of a new layer."""
        self.reset_running_stats()
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        self._check(input)
        x = input.to(torch.promote_types(input.dtype, self.running_mean.dtype))
        mean, var = self.running_mean.to(x.dtype), self.running_var.to(x.dtype)
        if self.training and x.numel():
            # Reading the counter waits for the device, so the default avoids it.
            if self.refresh_every == 1 or int(self.num_batches_tracked) % self.refresh_every == 0:
                mean, var = self._refresh(x, mean, var)
            self.num_batches_tracked.add_(1)
        var = torch.where(self.num_samples_tracked < _EARLY_SAMPLES, var.clamp_min(_EARLY_VARIANCE), var)
        # Folded in on every call: a cached scale would hold the weight's graph, which backward frees.
        scale = self.weight * torch.rsqrt(var + self.eps)
        shape = (-1,) + (1,) * (x.dim() - 2)
        return torch.addcmul(self.bias.view(shape), x - mean.view(shape), scale.view(shape)).to(input.dtype)

    def extra_repr(self) -> str:
        return f"{self.num_features}, momentum={self.momentum}, eps={self.eps}, refresh_every={self.refresh_every}"

    def _check(self, x: Tensor) -> None:
        if not 2 <= x.dim() <= 5:
            raise ValueError(f"expected input with 2 to 5 dimensions, got shape {tuple(x.shape)}")
        if x.shape[1] != self.num_features:
            raise ValueError(f"expected {self.num_features} features in dimension 1, got shape {tuple(x.shape)}")
        if not x.is_floating_point():
            raise ValueError(f"expected floating-point input, got {x.dtype}")
        # A rerun during backward would start from moments that have moved, and give a wrong gradient silently.
        if self.training and not torch.compiler.is_compiling() and ModuleTracker().is_bw:
            raise RuntimeError("RunningBatchNorm cannot be recomputed: move it out of the checkpointed region")

    def _refresh(self, x: Tensor, old_mean: Tensor, old_var: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new moments without their graph, and return them with it."""
        samples, count = x.shape[0], x.numel() // self.num_features
        step = 1 - (1 - self.momentum) / math.sqrt(max(samples - 1, 1))
        # Moments loaded from a BatchNorm come with no count: take their batches to have been like this one.
        uncounted = (self.running_count == 0) & (self.num_samples_tracked > 0)
        kept = (1 - step) * self.running_count.masked_fill(uncounted, count).to(x.dtype)
        total = kept + step * count
        old_share = kept / total
        new_share = 1 - old_share

        # Equal to averaging sums and sums of squares, but E[x²] - E[x]² would cancel when the mean is large.
        batch_var, batch_mean = torch.var_mean(x, dim=[0, *range(2, x.dim())], correction=0)
        shift = batch_mean - old_mean
        mean = old_mean + new_share * shift
        var = torch.lerp(batch_var, old_var, old_share) + old_share * new_share * shift * shift

        with torch.no_grad():
            # Training reads these, so one overflow under mixed precision would otherwise spoil every later step.
            finite = var.isfinite().all()
            for buffer, value in ((self.running_mean, mean), (self.running_var, var), (self.running_count, total)):
                buffer.copy_(torch.where(finite, value, buffer))
            self.num_samples_tracked.add_(finite, alpha=samples)
        return mean, var

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `half()` must leave the moments in float32: counts and variances pass float16's 65,504 easily.
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, old in before.items():
            new = self.get_buffer(name)
            if new.is_floating_point() and new.element_size() < 4:
                setattr(self, name, old.to(new.device, torch.float32))
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # A BatchNorm's checkpoint lacks our two counters.
        batches = state_dict.get(prefix + "num_batches_tracked")
        if batches is not None and prefix + "running_count" not in state_dict:
            state_dict[prefix + "running_count"] = torch.zeros((), device=batches.device)
            state_dict.setdefault(prefix + "num_samples_tracked", (batches > 0) * _EARLY_SAMPLES)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
