"""How each parameter trained, as plain data. These classes are also the schema of a report's `health`."""

import json
import math
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, Literal

# One entry for each of `Health.steps`, or none at all. An entry is None where nothing was measured.
Series = list[float | None]
State = Literal["trained", "frozen", "idle", "cut off", "in no optimizer"]
MEASURES = ("gradient_norm", "weight_norm", "update", "zeros", "lost")


@dataclass
class ParameterHealth:
    name: str
    # As in `float32[32, 256]`.
    description: str = ""
    # Its elements in the shards that were measured.
    size: int = 0
    # Towards the end of the run.
    state: State = "trained"
    # Each state, and the step at which it was first seen.
    states: list[tuple[int, State]] = field(default_factory=list)
    # Its key in `Health.learning_rates`.
    group: str = ""
    # Which of its parts were measured, of how many.
    shards: list[int] = field(default_factory=lambda: [0])
    shard_count: int = 1
    # As the optimizer gets it: unscaled and clipped.
    gradient_norm: Series = field(default_factory=list)
    weight_norm: Series = field(default_factory=list)
    # The norm of one step's change, over `weight_norm`.
    update: Series = field(default_factory=list)
    # The share of the gradient's elements that are 0.
    zeros: Series = field(default_factory=list)
    # The share of the other elements whose weight stayed the same.
    lost: Series = field(default_factory=list)

    def state_at(self, step: int) -> State | None:
        return next((state for since, state in reversed(self.states) if since <= step), None)


@dataclass
class Health:
    # The steps that were sampled.
    steps: list[int] = field(default_factory=list)
    # In the order of the forward pass.
    parameters: list[ParameterHealth] = field(default_factory=list)
    # By optimizer: the sum of what `backward` was called on since the step before, unscaled.
    losses: dict[str, Series] = field(default_factory=dict)
    # By param group.
    learning_rates: dict[str, Series] = field(default_factory=dict)
    # Over the parameters in optimizers, or all if there is no optimizer.
    gradient_norm: Series = field(default_factory=list)
    # What `clip_grad_norm_` returned.
    unclipped_norm: Series = field(default_factory=list)
    loss_scale: Series = field(default_factory=list)
    # From each sampled step up to the next: the clips, those that changed a gradient, and the steps a scaler skipped.
    clips: list[int] = field(default_factory=list)
    clipped: list[int] = field(default_factory=list)
    skipped: list[int] = field(default_factory=list)
    # Empty outside a distributed run.
    ranks: list[int] = field(default_factory=list)
    # What is left out.
    notes: list[str] = field(default_factory=list)


def check_shapes(health: Health) -> None:
    """Raises ValueError unless the series of a stored report fit its steps."""
    if not health.steps or health.steps[0] < 0 or health.steps != sorted(set(health.steps)):
        raise ValueError("the steps of its health are not in order")
    series: list[Sized] = [*health.losses.values(), *health.learning_rates.values()]
    series += [getattr(health, name) for name in ("gradient_norm", "unclipped_norm", "loss_scale", "clips", "skipped")]
    series += [getattr(parameter, name) for parameter in health.parameters for name in MEASURES]
    if {*map(len, series)} - {0, len(health.steps)} or len(health.clipped) != len(health.clips):
        raise ValueError("a series of its health does not have one entry for each step")


def spelled_out(data: object) -> Any:
    """As JSON can hold it: dataclasses as objects, and NaN and Inf as strings."""
    return json.loads(json.dumps(data, default=vars), parse_constant=str)


def rounded(number: float | None, digits: int = 4) -> float | None:
    return None if number is None else float(f"{number:.{digits}g}")


def trimmed(series: Iterable[float | None]) -> Series:
    """Empty if nothing was measured."""
    entries = list(series)
    return [] if entries.count(None) == len(entries) else entries


def prevailing_state(parameter: ParameterHealth, steps: Sequence[int]) -> State:
    """An expert or a dropped layer has a gradient only now and then, and is trained all the same."""
    late = [parameter.state_at(step) for step in steps if step >= 0.75 * steps[-1]]
    last = parameter.states[-1][1]
    is_recurring = [state for _, state in parameter.states].count("trained") > 2
    return "trained" if last in {"idle", "cut off"} and (is_recurring or "trained" in late) else last


def total_norm(norms: Iterable[Series]) -> Series:
    columns = ([norm for norm in column if norm is not None] for column in zip(*filter(None, norms), strict=True))
    return [math.hypot(*column) if column else None for column in columns]


def weighted_mean(pairs: Iterable[tuple[Series, Sequence[float | None]]]) -> Series:
    """Of several series, each given with its weights."""
    means: Series = []
    for column in zip(*(zip(*pair, strict=True) for pair in pairs if pair[0] and pair[1]), strict=True):
        terms = [(number, weight) for number, weight in column if number is not None and weight]
        total = sum(weight for _, weight in terms)
        means.append(sum(number * weight for number, weight in terms) / total if total else None)
    return trimmed(means)


def joined(name: str, parts: Sequence[ParameterHealth]) -> ParameterHealth:
    """The series of several tensors as if they were one, such as a layer's weight and bias, or a weight's shards."""
    first = next((part for part in parts if part.state == "trained"), parts[0])
    whole = ParameterHealth(name, first.description, sum(part.size for part in parts), first.state, first.states)
    whole.group = first.group
    whole.gradient_norm = total_norm(part.gradient_norm for part in parts)
    whole.weight_norm = total_norm(part.weight_norm for part in parts)
    changes = total_norm(_product(part.update, part.weight_norm) for part in parts)
    whole.update = _product(changes, [1 / norm if norm else norm for norm in whole.weight_norm])
    whole.zeros = weighted_mean((part.zeros, [part.size] * len(part.zeros)) for part in parts)
    whole.lost = weighted_mean((part.lost, [part.size * (1 - (z or 0)) for z in part.zeros]) for part in parts)
    return whole


def _product(left: Series, right: Series) -> Series:
    return [None if a is None or b is None else a * b for a, b in zip(left, right, strict=False)]


def global_norm(parameters: Sequence[ParameterHealth]) -> Series:
    held = [each for each in parameters if each.group] or parameters
    return list(map(rounded, total_norm(each.gradient_norm for each in held)))
