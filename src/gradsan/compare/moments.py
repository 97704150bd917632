"""Replays a trace: each lane's weights before and after each step, with shards put together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gradsan.compare.sketches import Sketch, assembled
from gradsan.compare.trace import Lane, Step, Trace


@dataclass(eq=False)
class Moment:
    """One step of one lane."""

    lane: Lane
    step: Step
    before: dict[str, Sketch]
    gradients: dict[str, Sketch | None]
    after: dict[str, Sketch]


def moments_of(trace: Trace) -> list[list[Moment]]:
    """By step, then by lane. What follows the last whole step counts as one more."""
    weights: list[dict[str, Sketch]] = [{} for _ in trace.lanes]
    found = []
    for number in range(min(trace.steps + 1, max((len(lane.steps) for lane in trace.lanes), default=0))):
        steps = [lane.steps[number] if number < len(lane.steps) else Step() for lane in trace.lanes]
        if number == trace.steps and any(step.is_whole for step in steps):
            break
        states = []
        for field in ("weights", "updated"):
            for held, step in zip(weights, steps, strict=True):
                held |= getattr(step, field)
            parts = [{n: held[n] for n in s.parameters if n in held} for held, s in zip(weights, steps, strict=True)]
            states.append([{name: each for name, each in whole.items() if each} for whole in _whole(parts)])
        gradients = _whole([step.gradients for step in steps])
        found.append(list(map(Moment, trace.lanes, steps, states[0], gradients, states[1])))
    return found


def _whole(lanes: Sequence[Mapping[str, Sketch | None]]) -> list[dict[str, Sketch | None]]:
    shards: dict[str, list[Sketch]] = {}
    for name, sketch in (item for lane in lanes for item in lane.items()):
        if sketch and sketch.corner is not None:
            shards.setdefault(name, []).append(sketch)
    wholes = {name: assembled(parts) for name, parts in shards.items()}
    return [{name: wholes.get(name, sketch) for name, sketch in lane.items()} for lane in lanes]
