"""Lays two traces side by side, step by step and parameter by parameter."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from gradsan.compare.forward import forward_pairs
from gradsan.compare.matching import match_parameters, owner_of
from gradsan.compare.moments import Moment, moments_of
from gradsan.compare.pairs import Pair, Stage, What, gap_between, middle
from gradsan.compare.sketches import EPSILONS, Sketch, distance, have_equal_bits, norm_of
from gradsan.compare.trace import Trace

Both = tuple[Moment, Moment]


class Pairing:
    def __init__(self, ours: Trace, theirs: Trace, *, may_be_resumed: bool = True) -> None:
        self._matches: dict[object, dict[str, str]] = {}
        # For each side, its parameters that take part, and whether each has had a counterpart.
        self._is_matched: tuple[dict[str, bool], dict[str, bool]] = {}, {}
        # The first side's names of those that the other stores transposed, and of those that go by another path.
        self.transposed: set[str] = set()
        self.renamed: dict[str, str] = {}
        moments = moments_of(ours), moments_of(theirs)
        self._trained = {
            name for step in moments[0] for each in step for name, grad in each.gradients.items() if grad is not None
        }
        # The step of each side at which the other one begins, if that is a resumed run.
        self.offsets = (self._resumed_at(*moments), self._resumed_at(*moments[::-1])) if may_be_resumed else (0, 0)
        self.stages: list[Stage] = []
        for a, b in zip(*(range(self.offsets[side], len(moments[side])) for side in (0, 1)), strict=False):
            stage = Stage((a, b), (moments[0][a], moments[1][b]))
            is_whole = [all(each.step.is_whole for each in side) for side in stage.sides]
            # One side has ended. Unless it never took a step at all, that is no difference.
            if is_whole[0] != is_whole[1] and (self.stages or not (stage.passes(0) and stage.passes(1))):
                break
            self._fill(stage)
            self.stages.append(stage)

    def unmatched(self, side: int) -> list[str]:
        return [name for name, is_matched in self._is_matched[side].items() if not is_matched]

    def _resumed_at(self, earlier: list[list[Moment]], later: list[list[Moment]]) -> int:
        if not (earlier and later):
            return 0
        first, start = earlier[0][0], later[0][0]
        names = match_parameters(first.before, start.before)
        moving = {name: other for name, other in names.items() if any(s[0].gradients.get(name) for s in earlier)}
        gaps = [
            middle(gap_between(step[0].before.get(name), start.before[other]) for name, other in moving.items())
            for step in earlier
            if step[0].step.is_whole
        ]
        is_found = gaps and min(gaps) <= EPSILONS["float32"] < gaps[0]
        return gaps.index(min(gaps)) if is_found else 0

    def _match(self, ours: Moment, theirs: Moment) -> dict[str, str]:
        key = tuple(ours.before), tuple(theirs.before)
        if key not in self._matches:
            names = self._matches[key] = match_parameters(ours.before, theirs.before)
            for side, moment, matched in ((0, ours, set(names)), (1, theirs, set(names.values()))):
                known = self._is_matched[side]
                known |= {name: known.get(name, False) or name in matched for name in moment.step.parameters}
            for name, other in names.items():
                a, b = ours.before[name], theirs.before[other]
                is_flipped = len(a.shape) == 2 and a.shape[::-1] == b.shape != a.shape
                if is_flipped and gap_between(a, b.transposed()) <= 2 * max(a.epsilon, b.epsilon):
                    self.transposed.add(name)
                if name.partition(".")[2] != other.partition(".")[2]:
                    self.renamed[name] = other
        return self._matches[key]

    def _fill(self, stage: Stage) -> None:
        ours, theirs = stage.sides
        lanes = [(ours[at % len(ours)], theirs[at % len(theirs)]) for at in range(max(len(ours), len(theirs)))]
        names = self._match(*lanes[0])
        sketches = [
            (name, lanes[0][0].before[name], self._theirs(name, lanes[0][1].before[names[name]])) for name in names
        ]
        stage.drifts = {name: 0.0 if have_equal_bits(a, b) else gap_between(a, b) for name, a, b in sketches}
        apart = math.hypot(*(distance(a, b) for name, a, b in sketches if stage.drifts[name]))
        stage.drift = apart / (math.hypot(*(a.norm for _, a, _ in sketches)) or 1.0)
        parts: dict[What, dict[object, Pair]] = {"weights": {}, "gradient": {}, "update": {}}
        for both in lanes:
            for pair in self._parameter_pairs(both, is_first=not self.stages):
                # Most ranks hold the same.
                parts[pair.what].setdefault((pair.names, pair.sketches), pair)
        stage.pairs += [*parts["weights"].values(), *forward_pairs(stage, names)]
        stage.pairs += [*parts["gradient"].values(), *parts["update"].values()]

    def _theirs(self, name: str, sketch: Sketch) -> Sketch:
        return sketch.transposed() if name in self.transposed else sketch

    def _parameter_pairs(self, both: Both, *, is_first: bool) -> Iterator[Pair]:
        ours, theirs = both
        names = self._match(*both)
        for name, other in names.items():
            if is_first or name in ours.step.weights or other in theirs.step.weights:
                pair = _pair(
                    "weights", (name, other), ours.before[name], self._theirs(name, theirs.before[other]), both
                )
                pair.decides = name in self._trained
                yield pair
        undone = _clips_to_undo(both)
        for name in _from_the_loss(both, names):
            other = names[name]
            if name in ours.gradients and other in theirs.gradients:
                a, b = ours.gradients[name], theirs.gradients[other]
                a, b = a and a.scaled(1 / undone[0]), b and self._theirs(name, b).scaled(1 / undone[1])
                yield replace(_pair("gradient", (name, other), a, b, both), is_unclipped=undone != (1, 1))
            if ours.step.is_whole or theirs.step.is_whole:
                yield self._update(name, other, both)

    def _update(self, name: str, other: str, both: Both) -> Pair:
        (a, a_after), (b, b_after) = (
            (each.before[n], each.after[n]) for each, n in zip(both, (name, other), strict=True)
        )
        ours = None if have_equal_bits(a, a_after) else a_after.minus(a)
        theirs = None if have_equal_bits(b, b_after) else self._theirs(name, b_after.minus(b))
        pair = _pair("update", (name, other), ours, theirs, both)
        if have_equal_bits(a, b) and have_equal_bits(a_after, b_after):
            pair.gap, pair.has_equal_bits = 0.0, True
        pair.resolution = max(a_after.norm * a.epsilon, b_after.norm * b.epsilon)
        return pair


def _pair(what: What, names: tuple[str, str], ours: Sketch | None, theirs: Sketch | None, both: Both) -> Pair:
    is_equal = have_equal_bits(ours, theirs)
    return Pair(what, names, (ours, theirs), both, 0.0 if is_equal else gap_between(ours, theirs), is_equal, True)


def _clips_to_undo(both: Both) -> tuple[float, float]:
    """Clipping by norm spreads one gradient's fault to all, and hides a factor that all share."""
    ours, theirs = (each.step.clipped_by for each in both)
    norms = [math.hypot(*map(norm_of, each.gradients.values())) for each in both]
    if math.isclose(ours, theirs, rel_tol=1e-3) or not all(norms):
        return 1.0, 1.0
    # A side that seems not to clip may do so by hand.
    is_hidden = max(ours, theirs) == 1 and math.isclose(norms[0], norms[1], rel_tol=0.05)
    # Otherwise they differ in their limits, and not in what they clip.
    is_the_cause = abs(math.log(norms[0] / ours * theirs / norms[1])) > abs(math.log(ours / theirs)) / 2
    return (ours, theirs) if is_the_cause and not is_hidden else (1.0, 1.0)


def _from_the_loss(both: Both, names: Mapping[str, str]) -> list[str]:
    """In the order in which backward reaches them, by the side that shows more of its forward."""
    side = int(len(both[1].step.calls) > len(both[0].step.calls))
    # When each module was first at work, itself or through one inside it.
    began: dict[str, int] = {}
    for at, call in enumerate(both[side].step.calls):
        name = call.name
        while name and name not in began:
            began[name], name = at, owner_of(name)
    owners = {name: owner_of(other if side else name) for name, other in names.items()}
    listed = {owner: at for at, owner in enumerate(dict.fromkeys(owners[n] for n in both[0].before if n in owners))}

    def position(name: str) -> tuple[int, int]:
        owner = owners[name]
        while owner and owner not in began:
            owner = owner_of(owner)
        return -began.get(owner, -1), -listed[owners[name]]

    return sorted((name for name in both[0].before if name in names), key=position)
