"""Puts what the processes and threads of a run have written into lanes that are the same in each run."""

import json
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import msgspec

from gradsan.compare.trace import Lane, Step


def lanes_in(folder: Path, most_steps: int) -> list[Lane]:
    """A process that starts after another of its rank, as a resumed run does, continues that one's lane."""
    processes: dict[tuple[int | None, str], dict[str, Lane]] = defaultdict(dict)
    for path in sorted(folder.glob("*.steps")):
        # A killed process may leave half a line.
        for line in path.read_bytes().split(b"\n")[:-1]:
            part = msgspec.convert(json.loads(line), Lane)
            lane = processes[part.rank, part.process].setdefault(part.name, replace(part, places={}, steps=[]))
            lane.places |= part.places
            # What a process did after its last step is no part of the next one's training.
            if lane.steps and not lane.steps[-1].is_whole:
                lane.steps.pop()
            lane.steps += part.steps
    lanes = [lane for threads in processes.values() for lane in _by_optimizer(list(threads.values()))]
    for lane in lanes:
        lane.steps = _accumulated(lane.steps)[:most_steps]
    training = [lane for lane in lanes if any(step.is_whole or step.losses for step in lane.steps)]
    return sorted(training or lanes, key=lambda lane: (lane.rank or 0, _by_number(f"{lane.process} {lane.name}")))


def _by_number(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)


def _by_optimizer(threads: list[Lane]) -> list[Lane]:
    """Which of several threads does what may be chance, so only each optimizer's gradients and updates are kept."""
    stepping = [lane for lane in threads if any(step.optimizers for step in lane.steps)]
    if len(stepping) < 2:
        return threads
    places = {key: place for lane in stepping for key, place in lane.places.items()}
    lanes: dict[int, Lane] = {}
    steps = (step for lane in stepping for step in lane.steps if step.optimizers)
    for step in sorted(steps, key=lambda step: step.optimizers[0].clock):
        number = step.optimizers[0].number
        lane = lanes.setdefault(number, replace(stepping[0], name=f"optimizer {number}", places=places, steps=[]))
        lane.steps.append(replace(step, calls=[], losses=[]))
    return list(lanes.values())


def _accumulated(steps: list[Step]) -> list[Step]:
    """With no optimizer each pass ends a step, but those before an update by hand are one."""
    if not any(step.by_hand for step in steps):
        return steps
    merged: list[Step] = []
    for step in steps:
        if merged and not merged[-1].is_whole:
            last = merged.pop()
            step.calls, step.losses = last.calls + step.calls, last.losses + step.losses
            step.parameters, step.weights = last.parameters | step.parameters, step.weights | last.weights
            step.gradients = last.gradients | step.gradients
        step.is_whole &= not step.is_only_a_pass
        merged.append(step)
    return merged
