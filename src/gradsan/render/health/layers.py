"""Puts parameters together as layers, and reduces a series to what holds late in the run."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, takewhile
from statistics import median_low

from gradsan.findings.health import Health, ParameterHealth, Series, joined

_OWN_PARAMETER = re.compile(r"(?<=.)[._](weight|bias)$")
_MOST_LISTED = 3


@dataclass(eq=False)
class Layer:
    name: str
    parameters: list[ParameterHealth]
    # How it stands out, if it does.
    oddity: str = ""

    @cached_property
    def whole(self) -> ParameterHealth:
        return joined(self.name, self.parameters) if self.parameters[1:] else self.parameters[0]

    @property
    def state(self) -> str:
        return self.parameters[0].state

    @property
    def path(self) -> tuple[str, ...]:
        return tuple(self.name.split("."))


def layers_of(health: Health) -> list[Layer]:
    """In the order of the module tree. A weight and its bias are one layer, unless only one of them trains."""
    modules: dict[str, list[ParameterHealth]] = {}
    for parameter in health.parameters:
        modules.setdefault(_OWN_PARAMETER.sub("", parameter.name), []).append(parameter)
    layers = []
    for name, parameters in modules.items():
        are_alike = len({parameter.state for parameter in parameters}) == 1
        layers += [Layer(name, parameters)] if are_alike else [Layer(each.name, [each]) for each in parameters]
    ranks: dict[tuple[str, ...], int] = {}

    def place(layer: Layer) -> list[tuple[int, int]]:
        parts = enumerate(layer.path, 1)
        return [(0, int(p)) if p.isdecimal() else (1, ranks.setdefault(layer.path[:n], len(ranks))) for n, p in parts]

    return sorted(layers, key=place)


def late(series: Series, steps: Sequence[int]) -> float | None:
    """The median over the last quarter of the steps that it spans."""
    known = _known(series, steps)
    return _median([number for step, number in known if step >= 0.75 * known[-1][0]])


def late_measure(parameter: ParameterHealth, name: str, steps: Sequence[int]) -> float | None:
    """Of the steps in which it was not idle."""
    pairs = zip(getattr(parameter, name), parameter.gradient_norm, strict=False)
    return late([None if norm == 0 else number for number, norm in pairs], steps)


def usual(series: Series) -> float | None:
    return _median([number for number in series if number is not None])


def early(series: Series, steps: Sequence[int]) -> float | None:
    """The first value."""
    return next((number for _, number in _known(series, steps)), None)


def _known(series: Series, steps: Sequence[int]) -> list[tuple[int, float]]:
    return [(step, number) for step, number in zip(steps, series, strict=False) if number is not None]


def _median(numbers: list[float]) -> float | None:
    finite = list(filter(math.isfinite, numbers))
    return (median_low(finite) if 2 * len(finite) > len(numbers) else math.nan) if numbers else None


def numbers_words(chosen: Sequence[str], siblings: Sequence[str]) -> str:
    """Some of a container's numbered children, as in `{0…4,9}`."""
    wanted = set(chosen)
    runs = [list(run) for is_chosen, run in groupby(siblings, wanted.__contains__) if is_chosen]
    words = [",".join(run) if len(run) < 3 else f"{run[0]}…{run[-1]}" for run in runs]
    words = words if len(words) <= _MOST_LISTED else [*words[:2], "…", words[-1]]
    return "{" + ",".join(words) + "}" if chosen[1:] else chosen[0]


def names_words(layers: Sequence[Layer], among: Sequence[Layer]) -> str:
    """A short way to name them all, as in `model.blocks.{0…5}.mlp`."""
    paths = [layer.path for layer in layers]
    start = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))
    if all(len(path) > start and path[start].isdecimal() for path in paths):
        below = (each.path[start] for each in among if each.path[:start] == paths[0][:start] and each.path[start:])
        numbers = numbers_words(list(dict.fromkeys(path[start] for path in paths)), list(dict.fromkeys(below)))
        rests = {path[start + 1 :] for path in paths}
        return ".".join([*paths[0][:start], numbers, *(rests.pop() if len(rests) == 1 else ["*"])])
    if start and len(layers) <= _MOST_LISTED and all(path[start:] for path in paths):
        return ".".join([*paths[0][:start], "{" + ",".join(".".join(path[start:]) for path in paths) + "}"])
    if start > 1 and len(layers) > 2:
        return ".".join([*paths[0][:start], "*"])
    return " and ".join(layer.name for layer in layers) if len(layers) <= 2 else f"{layers[0].name} and others"
