"""Picks the layers that stand out. These are facts for a reader, and any of them may be meant."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gradsan.common.units import counted, number_words, share_words
from gradsan.findings.health import Health
from gradsan.render.health.layers import Layer, early, late_measure, names_words, usual

# Of the largest gradient norm in the same model.
_VANISHED = 1e-4
_GROWN = 1e3
_SMALL_UPDATE, _LARGE_UPDATE = 1e-6, 0.1
_MOST_LOST, _MOST_ZEROS = 0.5, 0.9
# Until then, a weight that started at 0 changes by a large part of itself.
_SETTLED_STEP = 20
# A scaler begins with these while it looks for its factor.
_USUAL_SKIPS = 16


@dataclass(frozen=True)
class Outlier:
    layers: list[Layer]
    # As in "model.{0…28} (15 layers)".
    names: str
    fact: str


def find_outliers(health: Health, layers: Sequence[Layer]) -> list[Outlier]:
    """Gravest first. It notes each layer's `oddity`, and a layer stands out in one way at most."""
    outliers = []
    for oddity, applies, tell in _kinds(health, layers):
        if odd := [layer for layer in layers if not layer.oddity and applies(layer)]:
            for layer in odd:
                layer.oddity = oddity
            names = names_words(odd, layers) + f" ({len(odd):,} layers)" * (len(odd) > 2)
            outliers.append(Outlier(odd, names, tell(odd)))
    return outliers


_Kind = tuple[str, Callable[[Layer], object], Callable[[list[Layer]], str]]


def _kinds(health: Health, layers: Sequence[Layer]) -> Iterator[_Kind]:
    steps, trained = health.steps, [layer for layer in layers if layer.state == "trained"]

    def lately(name: str) -> dict[Layer, float]:
        found = {layer: late_measure(layer.whole, name, steps) for layer in trained}
        return {layer: number for layer, number in found.items() if number is not None}

    gradients, updates, lost = lately("gradient_norm"), lately("update"), lately("lost")
    # A run that has converged loses its last updates.
    lost = {layer: share for layer, share in lost.items() if (usual(layer.whole.lost) or 0) >= _MOST_LOST}
    yield "not finite", _ends_nonfinite, lambda _: "the gradient is NaN or Inf"
    yield "cut off", lambda layer: layer.state == "cut off", lambda _: "cut off: feeds the loss, but gets no gradient"
    # A teacher or a target network has no gradient anywhere.
    fed = {layer.path[0] for layer in layers if layer.state == "trained" or any(layer.whole.gradient_norm)}
    yield (
        "no optimizer",
        lambda layer: layer.state == "in no optimizer" and layer.path[0] in fed,
        lambda _: "not frozen, but in no optimizer",
    )

    largest: dict[str, float] = {}
    for layer, norm in gradients.items():
        largest[layer.path[0]] = max(largest.get(layer.path[0], 0), norm)
    yield (
        "vanishing",
        lambda layer: layer in gradients and gradients[layer] < _VANISHED * largest[layer.path[0]],
        lambda odd: (
            f"the gradient vanishes, down to {number_words(min(map(gradients.__getitem__, odd)))} "
            f"against {number_words(largest[odd[0].path[0]])} elsewhere"
        ),
    )
    growth = {layer: norm / (early(layer.whole.gradient_norm, steps) or math.inf) for layer, norm in gradients.items()}
    first_largest = max((early(layer.whole.gradient_norm, steps) or 0 for layer in trained), default=0)
    yield (
        "growing",
        lambda layer: growth.get(layer, 0) > _GROWN and gradients[layer] > _GROWN * first_largest,
        lambda odd: f"the gradient has grown up to {number_words(max(map(growth.__getitem__, odd)))} times",
    )
    yield (
        "updates lost",
        lambda layer: lost.get(layer, 0) >= _MOST_LOST,
        lambda odd: f"{_range_words([lost[layer] for layer in odd])} of the updates leave the weight as it was",
    )
    yield (
        "barely moving",
        lambda layer: layer in updates and max(filter(None, layer.whole.update), default=0) < _SMALL_UPDATE,
        lambda _: "no step changes the weights by a millionth",
    )
    yield (
        "large updates",
        lambda layer: steps[-1] >= _SETTLED_STEP and updates.get(layer, 0) > _LARGE_UPDATE,
        lambda odd: f"each step changes the weights by {_range_words([updates[layer] for layer in odd])}",
    )
    # Most rows of an embedding have no gradient, but it has no bias.
    zeros = {x: min(late_measure(p, "zeros", steps) or 0 for p in x.parameters) for x in trained if x.parameters[1:]}
    yield (
        "mostly zeros",
        lambda layer: zeros.get(layer, 0) >= _MOST_ZEROS,
        lambda odd: f"{_range_words([zeros[layer] for layer in odd])} of the gradient is 0",
    )
    yield "idle", lambda layer: layer.state == "idle", lambda _: "idle: no gradient is applied, or only zeros"


def _ends_nonfinite(layer: Layer) -> bool:
    """In the last update that was not skipped."""
    pairs = zip(layer.whole.gradient_norm, layer.whole.update, strict=False)
    norms = [norm for norm, update in pairs if norm is not None and update is not None]
    return bool(norms) and not math.isfinite(norms[-1])


def _range_words(shares: list[float]) -> str:
    return " to ".join(dict.fromkeys([share_words(min(shares)), share_words(max(shares))]))


def is_mostly_skipped(health: Health) -> bool:
    return sum(health.skipped) > max(health.steps[-1], _USUAL_SKIPS)


def headline(health: Health, layers: Sequence[Layer]) -> str:
    if is_mostly_skipped(health):
        return f"the scaler skipped {sum(health.skipped):,} steps, more than it let through"
    if not layers:
        return "no update was seen"
    odd = sum(bool(layer.oddity) for layer in layers)
    moving = [layer for layer in layers if layer.state == "trained" and not layer.oddity]
    frozen = len(layers) - odd - len(moving)
    kept = "frozen" if frozen == sum(layer.state == "frozen" for layer in layers) else "fixed"
    total, train = f"of {counted(len(layers), 'layer')}", "trains" if len(moving) == 1 else "train"
    if odd:
        parts = [f"{odd:,} {total} stand{'s' * (odd == 1)} out", f"{len(moving):,} {train}" * bool(moving)]
        return ", ".join(filter(None, [*parts, f"{frozen:,} {'is' if frozen == 1 else 'are'} {kept}" * bool(frozen)]))
    if not moving:
        return f"all layers are {kept}"
    if frozen:
        sizes = [sum(each.size for layer in group for each in layer.parameters) for group in (moving, layers)]
        share = share_words(sizes[0] / (sizes[1] or 1))
        return f"{len(moving):,} {total} {train} ({share} of the weights); the rest are {kept}"
    if len(layers) == 2:
        return "both layers train; neither stands out"
    return f"all {len(layers):,} layers train; none stands out" if layers[1:] else "the only layer trains"
