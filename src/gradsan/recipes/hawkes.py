"""The log-likelihood of a Hawkes process, as a custom Function with an analytic backward."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

__all__ = ["hawkes_log_likelihood"]

# Below this value of beta * age the closed forms cancel, and this many terms of the series are exact in float64.
_SERIES_BELOW = 0.01
_SERIES_TERMS = 7


def hawkes_log_likelihood(
    times: Tensor | Sequence[float],
    mu: Tensor | float,
    alpha: Tensor | float,
    beta: Tensor | float,
    end: Tensor | float | None = None,
) -> Tensor:
    """Return the log-likelihood of events at `times`, observed from 0 to `end` (default: the last event).

    The rate at time t is `mu + alpha * sum(exp(-beta * (t - s)))` over the earlier events s. Of two events at the
    same time, the first counts as earlier. Every tensor argument is differentiable, to any order.

    Raises:
        ValueError: unless all values are finite, `times` is sorted and not negative, `mu > 0`, `alpha >= 0`,
            `beta > 0`, and `end` is at or after the last event.
    """
    given = [x.dtype for x in (times, mu, alpha, beta, end) if isinstance(x, Tensor) and x.is_floating_point()]
    dtype = functools.reduce(torch.promote_types, given) if given else torch.get_default_dtype()
    if not isinstance(times, Tensor):
        times = torch.tensor(times, dtype=torch.float64)
    if times.is_complex():
        raise ValueError(f"times must be real, got {times.dtype}")
    # Near the optimum each gradient is a small difference of large sums. MPS has no float64.
    wide = times.to(torch.float32 if times.device.type == "mps" else torch.float64)
    _check_times(wide.detach())

    last = wide[-1] if len(wide) else wide.new_zeros(())
    if end is None:
        end = last
    elif not isinstance(end, Tensor) and times.is_floating_point() and times.new_tensor(end).item() == last.item():
        # float32 rounds an event at 0.1 up, past end=0.1.
        end = max(end, last.item())

    mu, alpha = _scalar("mu", mu, wide), _scalar("alpha", alpha, wide)
    beta, end = _scalar("beta", beta, wide), _scalar("end", end, wide)
    if mu <= 0:
        raise ValueError(f"mu must be positive, got {mu.item()}")
    if alpha < 0:
        raise ValueError(f"alpha must not be negative, got {alpha.item()}")
    if beta <= 0:
        raise ValueError(f"beta must be positive, got {beta.item()}")
    if end < last:
        limit = f"the last event, at {last.item()}" if len(wide) else "the start, at 0"
        raise ValueError(f"end is {end.item()}, before {limit}")

    result: Tensor = _HawkesLogLikelihood.apply(wide, mu, alpha, beta, end)  # type: ignore[no-untyped-call]
    return result.to(dtype)


def _check_times(times: Tensor) -> None:
    if times.dim() != 1:
        raise ValueError(f"times must have one dimension, got shape {tuple(times.shape)}")
    for bad, rule in ((~times.isfinite(), "be finite"), (times < 0, "not be negative")):
        if bad.any():
            i = int(bad.nonzero()[0])
            raise ValueError(f"times must {rule}, but times[{i}] is {times[i].item()}")
    if (falls := times.diff() < 0).any():
        i = int(falls.nonzero()[0])
        raise ValueError(
            f"times must be sorted, but times[{i}] is {times[i].item()} and times[{i + 1}] is {times[i + 1].item()}"
        )


def _scalar(name: str, value: Tensor | float, like: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        value = like.new_tensor(value)
    if value.numel() != 1 or value.is_complex():
        raise ValueError(f"{name} must be one real number, got {value.dtype} of shape {tuple(value.shape)}")
    if not value.detach().isfinite():
        raise ValueError(f"{name} must be finite, got {value.item()}")
    return value.to(like).reshape(())


class _HawkesLogLikelihood(torch.autograd.Function):
    @staticmethod
    def forward(times: Tensor, mu: Tensor, alpha: Tensor, beta: Tensor, end: Tensor) -> Tensor:
        _, _, excitation = _excitation(times, beta)
        return (mu + alpha * excitation).log().sum() - mu * end - alpha * _integral(end - times, beta).sum()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        # Inputs only: an intermediate saved from forward has no graph, so second derivatives would be silently wrong.
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        times, mu, alpha, beta, end = ctx.saved_tensors
        needs_times, needs_mu, needs_alpha, needs_beta, needs_end = ctx.needs_input_grad
        gaps, decay, excitation = _excitation(times, beta)
        rate = mu + alpha * excitation
        age = end - times

        d_times = d_mu = d_alpha = d_beta = d_end = None
        if needs_times:
            # A later event is further from those before it, and nearer to those after it.
            onward = decay.roll(-1)
            after = _scan(onward.flip(0), (onward / rate.roll(-1)).flip(0)).flip(0)
            d_times = alpha * (beta * (after - excitation / rate) + (-beta * age).exp())
        if needs_mu:
            d_mu = rate.reciprocal().sum() - end
        if needs_alpha:
            d_alpha = (excitation / rate - _integral(age, beta)).sum()
        if needs_beta:
            d_beta = alpha * (_scan(decay, -gaps * excitation) / rate - _integral_by_beta(age, beta)).sum()
        if needs_end:
            d_end = -mu - alpha * (-beta * age).exp().sum()
        return tuple(None if d is None else grad * d for d in (d_times, d_mu, d_alpha, d_beta, d_end))


def _excitation(times: Tensor, beta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gap before each event, the decay over it, and R[i] = decay[i] * (1 + R[i - 1])."""
    gaps = times.diff(prepend=times[:1])
    # Nothing precedes the first event.
    decay = torch.cat([torch.zeros_like(gaps[:1]), (-beta * gaps[1:]).exp()])
    return gaps, decay, _scan(decay, decay)


def _scan(a: Tensor, b: Tensor) -> Tensor:
    """Solve x[i] = a[i] * x[i - 1] + b[i], with x[0] = b[0], by merging neighbours: O(n) work, O(log n) calls.

    Unlike cumsum(exp(beta * t)) or its logarithm, this neither overflows nor loses digits as beta * t grows.
    """
    n = len(a)
    if n < 2:
        return b
    odd = _scan(a[1::2] * a[:-1:2], a[1::2] * b[:-1:2] + b[1::2])
    even = torch.cat([b[:1], a[2::2] * odd[: (n - 1) // 2] + b[2::2]])
    return torch.cat([torch.stack([even[: n // 2], odd], dim=1).flatten(), even[n // 2 :]])


def _integral(age: Tensor, beta: Tensor) -> Tensor:
    """Return the integral of exp(-beta * s) from 0 to `age`."""
    small, young, safe_beta = _split(age, beta)
    series = _polynomial(-beta * young, [1 / math.factorial(k + 1) for k in range(_SERIES_TERMS)])
    return torch.where(small, young * series, -(-safe_beta * age).expm1() / safe_beta)


def _integral_by_beta(age: Tensor, beta: Tensor) -> Tensor:
    small, young, safe_beta = _split(age, beta)
    series = _polynomial(-beta * young, [(k + 1) / math.factorial(k + 2) for k in range(_SERIES_TERMS)])
    exponent = -safe_beta * age
    closed = (age * exponent.exp() + exponent.expm1() / safe_beta) / safe_beta
    return torch.where(small, -young.square() * series, closed)


def _split(age: Tensor, beta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # Each branch gets harmless values where it is not chosen: an infinity there would turn into a NaN gradient.
    small = beta * age < _SERIES_BELOW
    return small, torch.where(small, age, 0.0), torch.where(small, 1.0, beta)


def _polynomial(x: Tensor, coefficients: list[float]) -> Tensor:
    total = torch.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total
