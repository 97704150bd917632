"""Follows an optimizer's state from where it is saved to the parameters that it is loaded onto."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch

from gradsan.history.events import Update
from gradsan.history.log import History, Recent
from gradsan.history.update_evidence import StateDiscarded, StateMisplaced
from gradsan.history.values import Leaf, Optimizer, Stack
from gradsan.probe import private
from gradsan.probe.listener import Outlet
from gradsan.probe.read.movements import fingerprints, is_measurable
from gradsan.probe.record.taps import Taps
from gradsan.probe.sensor import Sensor
from gradsan.probe.state.tensors import groups_of, values_of

# These have the shape of their parameter.
_MOMENTS = ("exp_avg", "momentum_buffer", "square_avg", "sum")
_SAVES_KEPT, _MOST_COMPARED = 16, 64
# A line that asks for the state in so many steps in a row only reads it, as for the learning rate.
_EVERY_STEP = 8


@dataclass(frozen=True)
class _Save:
    stack: Stack
    # Stands for the state, also after a trip through a file.
    signature: list[float]
    # By position, for the parameters that could be taken for each other: the leaf, and what stands for its values.
    leaves: dict[int, tuple[weakref.ref[Leaf], float]]


@dataclass(frozen=True)
class _Load:
    stack: Stack
    save: _Save | None
    # Each position whose saved name is that of another, and that other.
    renamed: dict[int, int]


def _moment(state: Any) -> Any:
    moments = (private.local_part(state.get(name)) for name in _MOMENTS) if state else ()
    return next(filter(is_measurable, moments), None)


def _signature(saved: Any) -> list[float]:
    moments = (_moment(state) for state in saved.get("state", {}).values() if isinstance(state, dict))
    with private.unobserved():
        return fingerprints(islice((each for each in moments if each is not None), 4))


def _fingerprints(leaves: Sequence[Leaf]) -> dict[int, float]:
    """By position, for the first few leaves that have another of their shape."""
    shapes = Counter(leaf.description for leaf in leaves)
    twins = ((at, values_of(leaf)) for at, leaf in enumerate(leaves) if shapes[leaf.description] > 1)
    chosen = dict(islice(((at, tensor) for at, tensor in twins if is_measurable(tensor)), _MOST_COMPARED))
    with private.unobserved():
        return dict(zip(chosen, fingerprints(chosen.values()), strict=True))


def _names(groups: Any) -> list[str]:
    return [name for group in groups for name in group.get("param_names", ())]


@dataclass(eq=False)
class OptimizerStates(Sensor):
    subject = "saved optimizer state"
    history: History
    outlet: Outlet
    taps: Taps
    _saves: Recent[_Save] = field(default_factory=lambda: Recent(_SAVES_KEPT))
    _loads: dict[Optimizer, _Load] = field(default_factory=dict)
    # The line that last asked for the state, the step, and in how many steps in a row it has.
    _asking: tuple[Stack, int, int] = (), -1, 0
    # For each line that builds optimizers: the last one, if it has taken one step and no more, and has state.
    _newcomers: dict[Stack, Optimizer] = field(default_factory=dict)
    _first: Update | None = None

    def install(self) -> None:
        self.taps.add([(torch.optim.Optimizer, name) for name in ("state_dict", "load_state_dict")], self._observe)

    def _observe(self, method: str, stack: Stack, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        record = self.history.optimizers.get(id(args[0]))
        if record is None or record.live() is not args[0] or not private.may_read_values():
            return None
        if method == "state_dict":
            asker, step, count = self._asking
            self._asking = (
                stack,
                self.history.step,
                count + 1 if asker == stack and self.history.step <= step + 1 else 0,
            )
            return (lambda saved: self._saved(record, stack, saved)) if self._asking[2] < _EVERY_STEP else None
        saved = args[1] if len(args) > 1 else kwargs.get("state_dict")
        if isinstance(saved, dict):
            signature = _signature(saved)
            save = next((each for each in reversed(self._saves) if each.signature == signature), None)
            ours, theirs = _names(groups_of(args[0])), _names(saved.get("param_groups", ()))
            places = {name: at for at, name in enumerate(ours)} if sorted(ours) == sorted(theirs) else {}
            renamed = {at: places[name] for at, name in enumerate(theirs) if places and ours[at] != name}
            self._loads = {each: load for each, load in self._loads.items() if each.live() is not None}
            self._loads[record] = _Load(stack, save, renamed)
        return None

    def _saved(self, record: Optimizer, stack: Stack, saved: Any) -> None:
        if signature := _signature(saved):
            leaves = {at: (weakref.ref(record.leaves[at]), mark) for at, mark in _fingerprints(record.leaves).items()}
            self._saves.append(_Save(stack, signature, leaves))

    def applying(self, optimizer: Any, update: Update) -> None:
        record, load = update.optimizer, self._loads.pop(update.optimizer, None)
        # By now the model's own weights have been loaded too.
        if load is not None and private.may_read_values():
            owners = load.renamed or _owners_by_shape(optimizer, record) or _owners(load.save, record.leaves)
            swaps = [(record.leaves[at], record.leaves[other]) for at, other in owners.items()]
            if swaps := [pair for pair in swaps if optimizer.state.get(pair[0].tensor())]:
                self.outlet.emit(StateMisplaced(update, load.save.stack if load.save else (), load.stack, swaps))
        previous = self._newcomers.pop(record.made_at, None)
        self._first = update if not record.stepped_clock and not getattr(optimizer, "state", True) else None
        if not (self._first and previous and previous.leaves == record.leaves):
            return
        # Weights that were replaced in between start a new problem, as in federated learning.
        if all(leaf.written_clock < previous.stepped_clock for leaf in record.leaves):
            self.outlet.emit(StateDiscarded(update))

    def stepped(self, update: Update) -> None:
        if self._loads:
            self._loads.pop(update.optimizer, None)
        if update is self._first and update.optimizer.is_builtin and len(self._newcomers) < _MOST_COMPARED:
            states = getattr(update.optimizer.live(), "state", {}).values()
            if any(_moment(state) is not None for state in states):
                self._newcomers[update.optimizer.made_at] = update.optimizer


def _owners(save: _Save | None, leaves: list[Leaf]) -> dict[int, int]:
    """For each position whose state was saved from the parameter at another: that other position."""
    if save is None:
        return {}
    places, marks = {leaf: at for at, leaf in enumerate(leaves)}, _fingerprints(leaves)
    counts = Counter(marks.values())
    by_mark = {mark: at for at, mark in marks.items() if counts[mark] == 1}
    found = {at: places.get(leaf(), by_mark.get(mark)) for at, (leaf, mark) in save.leaves.items()}  # type: ignore[arg-type]
    return {at: other for at, other in found.items() if other is not None and other != at and at < len(leaves)}


def _owners_by_shape(optimizer: Any, record: Optimizer) -> dict[int, int]:
    """The same, for state that has the shape of another parameter and not of its own."""
    tensors = [leaf.tensor() for leaf in record.leaves]
    if not (record.is_builtin and record.is_plain) or any(tensor is None for tensor in tensors):
        return {}
    shapes: list[Any] = [getattr(tensor, "shape", None) for tensor in tensors]
    moments = [_moment(optimizer.state.get(tensor)) for tensor in tensors]
    odd = {at: each.shape for at, each in enumerate(moments) if each is not None and each.shape != shapes[at]}
    places = {shapes[at]: at for at in odd}
    return {at: places[shape] for at, shape in odd.items() if shape in places}
