"""Writes a sketch of each loss and gradient of each pass, enough to tell whether two runs agree."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from gradsan.history.values import Applied, Backward, Leaf, Value
from gradsan.launch.rerun.crash_record import record_crash
from gradsan.launch.sink import current_rank
from gradsan.probe import private
from gradsan.probe.read.sketches import sketches_of
from gradsan.probe.state.tensors import gradient_of
from gradsan.rules.base import Context, Detector, handles
from gradsan.torchfacts.operators import AUTOGRAD_GRAD


def _name(leaf: Leaf) -> str | None:
    """Something that stands for the same leaf in another run."""
    if leaf.number:
        return f"parameter {leaf.number}"
    if leaf.optimizers:
        return f"{leaf.description} {leaf.optimizers[0].leaves.index(leaf)}"
    return None


class Recorder(Detector):
    def __init__(self, context: Context, folder: str, most_passes: int, end: Callable[[], None]) -> None:
        super().__init__(context)
        self._folder, self._passes_left, self._end = folder, most_passes, end
        self._latest: Backward | None = None
        # Passes by their clocks, and what calls backward or updates, each numbered in the order of its first use.
        self._passes: dict[int, int] = {}
        self._actors: dict[str, dict[object, int]] = {"pass": {}, "update": {}, "error": {}}
        sys.excepthook = partial(record_crash, folder, os.getcwd(), sys.excepthook)

    @handles(Backward)
    def backward_ended(self, backward: Backward) -> None:
        self._latest = backward
        gradients = self._gradients(backward.reached, unnamed=True)
        if not backward.accumulates:
            recent = self.context.history.page[-1000:]
            results = (value for value in recent if value.op is AUTOGRAD_GRAD and value.clock > backward.clock)
            gradients = {f"result {at}": value() for at, value in enumerate(results)}
        self._passes[backward.clock] = len(self._passes)
        self._write("pass", backward.step, backward.roots, gradients, backward.stack)
        self._passes_left -= 1
        if self._passes_left == 0:
            self._end()

    @handles(Applied)
    def applied(self, event: Applied) -> None:
        passes = {
            name: [self._passes[each.clock] for each in leaf.contributions if each.clock in self._passes]
            for leaf in event.leaves
            if (name := _name(leaf))
        }
        self._write("update", event.step, (), self._gradients(event.leaves, unnamed=False), event.by, passes=passes)

    def raised(self) -> None:
        history = self.context.history
        backward = history.backwards[-1] if history.backwards else None
        is_in_backward = backward is not None and backward is not self._latest and backward.outer is None
        roots = backward.roots if backward is not None and is_in_backward else ()
        self._latest = backward
        self._write("error", history.step, roots, {}, None)

    def _gradients(self, leaves: Iterable[Leaf], *, unnamed: bool) -> dict[str, Any]:
        names = {leaf: _name(leaf) for leaf in leaves}
        inputs = [leaf for leaf, name in names.items() if name is None and unnamed]
        names |= {leaf: f"input {at}" for at, leaf in enumerate(sorted(inputs, key=lambda leaf: leaf.made_clock))}
        with private.without_overrides():
            return {name: gradient_of(leaf) for leaf, name in names.items() if name}

    def _write(
        self, kind: str, step: int, roots: Sequence[Value], gradients: dict[str, Any], by: object, **more: object
    ) -> None:
        numbers = dict(zip(gradients, sketches_of(gradients.values()), strict=True))
        record = {"kind": kind, "step": step, "losses": sketches_of([root() for root in roots]), "gradients": numbers}
        record |= {"by": self._actors[kind].setdefault(by, len(self._actors[kind])), **more}
        with open(os.path.join(self._folder, f"{current_rank() or 0}.jsonl"), "a", encoding="ascii") as file:
            file.write(json.dumps(record, default=vars) + "\n")
