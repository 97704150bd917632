"""How large a difference rounding may cause. docs/compare.md gives the reasons for each term."""

import math
from collections import defaultdict
from collections.abc import Iterable

from gradsan.compare.pairs import Pair, Stage, middle
from gradsan.compare.patterns import factor_between

# The least tolerance is the dtype's epsilon to this power.
_POWERS = {"batch": 0.7, "output": 0.7, "loss": 0.7, "gradient": 0.6, "update": 0.5}
# A difference may be this many times what was measured.
_MARGIN = 4
# Where nothing was measured: how much further apart outputs may be than the weights.
_GAIN = 30
# If most gradients are this far apart, and rounding can explain it, later steps say nothing.
CHAOS = 0.25


def nudge_for(epsilon: float) -> float:
    """A little more than two ways of computing differ by. In 16 bits, a sum is rounded once, and in more, often."""
    return epsilon / 4 if epsilon > 1e-4 else 8 * epsilon


def _by_dtypes(stage: Stage, pair: Pair, largest_gradient: float) -> float:
    if pair.what == "weights":
        return max(pair.epsilon, nudge_for(pair.epsilon))
    if pair.what == "update":
        return float(pair.epsilon ** _POWERS["update"]) + 2 * pair.resolution / (pair.scale or 1.0)
    least = float(max(stage.epsilon, pair.epsilon) ** _POWERS[pair.what]) if pair.epsilon or pair.is_pooled else 0.0
    # A gradient that cancels to nothing, like that of a bias before BatchNorm, is noise beside the largest.
    noise = largest_gradient * min(32 * stage.epsilon, 1e-3) / (pair.scale or 1.0)
    return max(least, noise) if pair.what == "gradient" else least


def _forward_gap(stage: Stage) -> float:
    """0 if the two forwards have the same bits. An output that differs beyond rounding excuses nothing."""
    pairs = [pair for pair in stage.pairs if pair.what in ("output", "loss")]
    is_equal = not stage.drift and stage.is_split_alike and all(pair.has_equal_bits for pair in pairs)
    rounded = middle(pair.gap for pair in pairs if not pair.differs)
    return 0.0 if is_equal else max(stage.drift, rounded, min(stage.epsilon, 1e-4))


class Sensitivity:
    """How far a side moves from itself, when it is run again and when its weights are nudged."""

    def __init__(self) -> None:
        # By side and step, then by what it is of and its name.
        self._gaps: dict[tuple[int, int], dict[tuple[str, str], float]] = defaultdict(lambda: defaultdict(float))

    def add(self, side: int, twins: Iterable[Stage]) -> None:
        largest: dict[tuple[str, str], float] = defaultdict(float)
        for stage in twins:
            now: list[tuple[tuple[str, str], float]]
            now = [((pair.what, pair.names[0]), pair.gap) for pair in stage.pairs if pair.gap < math.inf]
            now += [((what, ""), middle(pair.gap for pair in stage.pairs if pair.what == what)) for what in _POWERS]
            for key, gap in [*now, (("weights", ""), stage.drift)]:
                largest[key] = max(largest[key], gap)
            gaps = self._gaps[side, stage.numbers[0]]
            gaps |= {key: max(gap, gaps[key]) for key, gap in largest.items()}

    def of(self, stage: Stage, what: str, names: tuple[str, str] = ("", "")) -> float:
        """One tensor may have moved little by chance, so it is given the typical gap of its kind at least."""
        sides = [(self._gaps[side, stage.numbers[side]], names[side]) for side in (0, 1)]
        return max(gaps[what, name] for gaps, own in sides for name in (own, ""))


class Tolerances:
    """With an empty `sensitivity` they follow from the dtypes alone. With None they allow for what it may be."""

    def __init__(self, sensitivity: Sensitivity | None, *, is_exact: bool = False) -> None:
        self._sensitivity, self._is_exact = sensitivity, is_exact
        self._has_parted = False
        # By what and name, the largest gap that has passed.
        self._passed: dict[tuple[str, str], float] = defaultdict(float)

    def judge(self, stage: Stage) -> None:
        """Sets the tolerance of each pair. Call it for each step in turn."""
        forward = largest = 0.0
        for pair in stage.pairs:
            if pair.what == "gradient" and not largest:
                forward, largest = _forward_gap(stage), max(each.scale for each in stage.only("gradient")) or 1.0
            if self._is_exact:
                pair.tolerance = math.inf if pair.has_equal_bits or pair.is_pooled else -1.0
            else:
                # Once a fault has moved the weights, their distance excuses nothing.
                more = 0.0 if self._has_parted else self._beyond_dtypes(stage, pair, forward)
                pair.tolerance = max(_by_dtypes(stage, pair, largest), more)
            self._has_parted |= pair.differs and pair.decides
            if not pair.differs and not pair.is_input:
                key = pair.what, pair.names[0]
                self._passed[key] = max(self._passed[key], pair.gap)
        self._passed |= {("weights", name): gap for name, gap in stage.drifts.items()}

    def _beyond_dtypes(self, stage: Stage, pair: Pair, forward: float) -> float:
        if pair.what == "weights":
            # A model that is loaded anew keeps the distance that it had.
            return _MARGIN * (self._passed["weights", pair.names[0]] + self._passed["update", pair.names[0]])
        if pair.what == "update":
            return self._of_update(stage, pair)
        if pair.what == "gradient":
            return self._of_gradient(stage, pair, forward)
        if self._sensitivity is not None:
            return self._measured(stage, pair, stage.drift, "weights")
        cancelling = _of_small_loss(stage, pair) if pair.what == "loss" else 0.0
        return max(cancelling, min(_GAIN * stage.drift, 0.5), self._as_before(pair))

    def _measured(self, stage: Stage, pair: Pair, cause: float, of: str, names: tuple[str, str] = ("", "")) -> float:
        """Scaled up if the sides are further apart in what the pair is computed from than the nudged runs were."""
        assert self._sensitivity is not None
        nudged = self._sensitivity.of(stage, of, names)
        return _MARGIN * self._sensitivity.of(stage, pair.what, pair.names) * max(cause / nudged if nudged else 1, 1)

    def _as_before(self, pair: Pair) -> float:
        return _MARGIN * self._passed[pair.what, pair.names[0]]

    def _of_gradient(self, stage: Stage, pair: Pair, forward: float) -> float:
        # Rounding takes some inputs of a ReLU or a maximum to the other side of the kink.
        kinks = 0.0 if _is_systematic(pair) else min(30 * math.sqrt(forward), 0.1)
        if self._sensitivity is not None:
            # On equal weights the nudges find the kinks too, and an output that differs is the likelier reason.
            is_suspect = not stage.drift and any(each.differs for each in stage.only("output"))
            return max(kinks * (not is_suspect), self._measured(stage, pair, forward, "output"))
        spread = _MARGIN * math.sqrt(max(forward, stage.epsilon / 2)) if forward else 0.0
        # A bias's gradient is a sum that mostly cancels. A fault would show in its weight's too.
        return max(kinks, min(spread, 0.45) * (3 if _is_odd_vector(pair) else 1), self._as_before(pair))

    def _of_update(self, stage: Stage, pair: Pair) -> float:
        gradients = self._passed["gradient", pair.names[0]]
        steppings = [each for moment in pair.moments for each in moment.step.optimizers]
        has_gradients = all(name in each.gradients for each, name in zip(pair.moments, pair.names, strict=True))
        if has_gradients and not gradients:
            return 0.0
        is_linear = bool(steppings) and all(each.kind == "SGD" for each in steppings)
        flips = 0.0 if is_linear or _is_systematic(pair) else _of_flipped_signs(pair, gradients)
        if self._sensitivity is not None:
            return max(flips, self._measured(stage, pair, gradients, "gradient", pair.names))
        gradients = gradients if has_gradients else min(_GAIN * stage.drift, 0.04)
        if is_linear:
            return 2 * _MARGIN * gradients
        # Adam makes a full step of a gradient that is only noise, as in a part of some biases.
        return 2.0 if _is_odd_vector(pair) else max(flips, _MARGIN * math.sqrt(gradients))


def _of_flipped_signs(pair: Pair, gradients: float) -> float:
    """Adam's first steps go by the gradient's signs. About this share of them flips, but a small tensor has few."""
    size = max(each.size for each in pair.sketches if each)
    return _MARGIN * math.sqrt(gradients + 1 / size) if size * gradients > 1e-3 else 0.0


def _of_small_loss(stage: Stage, pair: Pair) -> float:
    """It may be the small difference of terms as large as the model's outputs."""
    outputs = (each for each in stage.only("output") if each.calls and not each.calls[0].depth)
    sizes = [each.norm / math.sqrt(each.size) for output in outputs for each in output.sketches if each and each.size]
    return float(stage.epsilon ** _POWERS["loss"]) * max(sizes, default=1.0) / (pair.scale or 1.0)


def _is_odd_vector(pair: Pair) -> bool:
    return any(each and len(each.shape) < 2 for each in pair.sketches) and not _is_systematic(pair)


def _is_systematic(pair: Pair) -> bool:
    ours, theirs = pair.sketches
    return ours is None or theirs is None or (ours.size > 1 and factor_between(ours, theirs) is not None)
