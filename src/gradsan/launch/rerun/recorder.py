"""Writes a few numbers for each loss and gradient, enough to tell whether two runs agree."""

import json
import math
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch

from gradsan.history.events import Applied, Backward
from gradsan.history.values import Leaf
from gradsan.launch.sink import current_rank
from gradsan.probe import private
from gradsan.probe.state.tensors import is_readable
from gradsan.rules.base import Context, Tracker
from gradsan.torchfacts.operators import AUTOGRAD_GRAD

_PROJECTED = 1 << 16


def signature(tensor: Any) -> list[float] | None:
    """The norm, and a projection on a fixed direction, scaled so that it is about as large."""
    with private.unobserved():
        tensor = getattr(tensor, "_local_tensor", tensor)
        if tensor is not None and tensor.is_sparse:
            tensor = tensor.coalesce().values()
        if tensor is None or not is_readable(tensor):
            return None
        values = tensor.detach().resolve_conj().flatten()
        values = (torch.view_as_real(values).flatten() if values.is_complex() else values).float()
        part = values[:: math.ceil(len(values) / _PROJECTED) or 1].cpu().double()
        direction = torch.arange(len(part), dtype=torch.float64, device="cpu").square().add(0.5).cos()
        return [float(values.norm()), float(part @ direction)]


def _name(leaf: Leaf) -> str | None:
    """Something that stands for the same leaf in another run."""
    if leaf.number:
        return f"parameter {leaf.number}"
    if leaf.optimizers:
        return f"{leaf.description} {leaf.optimizers[0].leaves.index(leaf)}"
    return None


class Recorder(Tracker):
    events = (Applied,)

    def __init__(self, context: Context, folder: str, most_passes: int, end: Callable[[], None]) -> None:
        super().__init__(context)
        self._folder, self._passes_left, self._end = folder, most_passes, end
        self._latest: Backward | None = None

    def backward_ended(self, backward: Backward) -> None:
        self._latest = backward
        gradients = self._gradients(backward.reached, unnamed=True)
        if not backward.accumulates:
            results = [
                v for v in self.context.history.page[-1000:] if v.op is AUTOGRAD_GRAD and v.clock > backward.clock
            ]
            gradients = {f"result {at}": signature(value()) for at, value in enumerate(results)}
        self._write("pass", backward.step, [signature(root()) for root in backward.roots], gradients)
        self._passes_left -= 1
        if self._passes_left == 0:
            self._end()

    def observed(self, event: object) -> None:
        if isinstance(event, Applied):
            self._write("update", event.step, [], self._gradients(event.leaves, unnamed=False))

    def raised(self) -> None:
        history = self.context.history
        backward = history.backwards[-1] if history.backwards else None
        is_in_backward = backward is not None and backward is not self._latest and backward.outer is None
        roots = backward.roots if backward is not None and is_in_backward else ()
        self._latest = backward
        self._write("error", history.step, [signature(root()) for root in roots], {})

    def _gradients(self, leaves: Iterable[Leaf], *, unnamed: bool) -> dict[str, list[float] | None]:
        names = {leaf: _name(leaf) for leaf in leaves}
        inputs = [leaf for leaf, name in names.items() if name is None and unnamed]
        names |= {leaf: f"input {at}" for at, leaf in enumerate(sorted(inputs, key=lambda leaf: leaf.born_clock))}
        with private.without_overrides():
            return {name: signature(getattr(leaf.tensor(), "grad", None)) for leaf, name in names.items() if name}

    def _write(self, kind: str, step: int, losses: list[Any], gradients: dict[str, Any]) -> None:
        record = {"kind": kind, "step": step, "losses": losses, "gradients": gradients}
        with open(os.path.join(self._folder, f"{current_rank() or 0}.jsonl"), "a", encoding="ascii") as file:
            file.write(json.dumps(record) + "\n")
