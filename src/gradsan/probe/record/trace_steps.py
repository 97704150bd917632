"""Gathers the sketches of one thread's steps, and finishes a step when the next one begins."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from gradsan.compare.sketches import Sketch, have_equal_bits
from gradsan.compare.trace import Call, Step
from gradsan.history.values import Handle, Leaf
from gradsan.probe import private
from gradsan.probe.read.host import fetch
from gradsan.probe.read.sketches import Detail, Pending, Sketcher
from gradsan.probe.record.trace_names import TraceNames

_MOST_TENSORS, _DEEPEST = 6, 3


def keyed_tensors(thing: Any, key: str = "", depth: int = _DEEPEST) -> Iterator[tuple[str, Any]]:
    """The first few tensors in tuples, lists and dicts, each with its path there."""
    kind = type(thing)
    if issubclass(kind, torch.Tensor):
        yield key, thing
    elif depth and issubclass(kind, dict | tuple | list):
        items = dict.items(thing) if issubclass(kind, dict) else enumerate(thing)
        found = (
            pair
            for name, item in islice(items, 8 * _MOST_TENSORS)
            if isinstance(name, int | str)
            for pair in keyed_tensors(item, f"{key}.{name}" if key else str(name), depth - 1)
        )
        yield from islice(found, _MOST_TENSORS)


@dataclass(eq=False)
class _Weight:
    """The last look at a parameter."""

    leaf: Leaf
    version: int
    seen: Pending


@dataclass(eq=False)
class OpenStep:
    """Its `record` gets the sketches when it is closed."""

    record: Step = field(default_factory=Step)
    # The parameters that take part.
    names: dict[Leaf, str] = field(default_factory=dict)
    # The ids of the outermost modules whose parameters are among those.
    models: set[int] = field(default_factory=set)
    calls: Counter[tuple[str, bool]] = field(default_factory=Counter)
    # What the step has sketched, by id, with its version then.
    known: dict[int, tuple[Handle, int, Pending]] = field(default_factory=dict)
    # The parameters that an optimizer has stepped, and those that the program has written to since.
    stepped: set[Leaf] = field(default_factory=set)
    written: set[Leaf] = field(default_factory=set)
    # Each sketch, and where it goes.
    waiting: list[tuple[Pending, dict[str, Any], str]] = field(default_factory=list)
    # Scalars on a device, and what to call with their values once the sketches are in place.
    questions: list[tuple[list[Any], Callable[..., None]]] = field(default_factory=list)
    clips: int = 0


class TracedSteps:
    def __init__(self, names: TraceNames, prepare: Callable[[int, Leaf], bool]) -> None:
        self._names, self._prepare, self._sketcher = names, prepare, Sketcher()
        self._weights: dict[str, _Weight] = {}
        self.open, self.count = OpenStep(), 0
        self._updates_by_hand = False
        # In any one step so far.
        self.most_modules = 0
        # Outermost first.
        self.running: list[Call] = []

    def sketch(
        self, tensors: Mapping[str, Any], into: dict[str, Any], *, may_reuse: bool = False, detail: Detail = "plain"
    ) -> None:
        """A layer's input is mostly the output of the one before. But a batch may be refilled unseen."""
        known = self.open.known
        for key, tensor in tensors.items():
            version, before = private.version_of(tensor), known.get(id(tensor))
            if may_reuse and before and before[0]() is tensor and before[1] == version >= 0:
                self._expect(before[2], into, key)
            elif pending := self._sketcher.add([tensor], detail)[0]:
                known[id(tensor)] = Handle(tensor), version, pending
                self._expect(pending, into, key)

    def _expect(self, pending: Pending, into: dict[str, Any], key: str) -> None:
        self.open.waiting.append((pending, into, key))

    def use(self, leaves: Iterable[Leaf]) -> None:
        """These parameters take part in the step."""
        step = self.open
        new = [leaf for leaf in dict.fromkeys(leaves) if leaf not in step.names and _is_ready(leaf)]
        if not new:
            return
        unseen = []
        for leaf, name in zip(new, self._names.of_leaves(new, step.record.parameters), strict=True):
            step.names[leaf], step.record.parameters[name] = name, self._names.place(leaf.made_at)
            is_changed = self._prepare(self.count, leaf)
            if is_changed or name not in self._weights or self._weights[name].leaf is not leaf:
                unseen.append(leaf)
        self._look(unseen, step.record.weights)

    def forget_dry_run(self, model: str) -> None:
        """A program may call its model once for the shapes, and set the weights afterwards."""
        step = self.open
        is_early = not (self.count or step.record.losses) and step.calls[model, True] < 2 and torch.is_grad_enabled()
        if is_early and self._look_again(step.record.weights):
            step.record.calls.clear()

    def _look(self, leaves: Iterable[Leaf], into: dict[str, Sketch]) -> None:
        tensors = {leaf: leaf.tensor() for leaf in leaves if leaf in self.open.names}
        found = self._sketcher.add(tensors.values(), "precise") if tensors else ()
        for (leaf, tensor), seen in zip(tensors.items(), found, strict=True):
            if seen is not None:
                self._weights[self.open.names[leaf]] = _Weight(leaf, private.version_of(tensor), seen)
                self._expect(seen, into, self.open.names[leaf])

    def _look_again(self, into: dict[str, Sketch]) -> list[str]:
        """Returns the names of those that have changed. Reading all of a frozen model would take too long."""
        step, before = self.open, {}
        for leaf, name in step.names.items():
            if (weight := self._weights.get(name)) and (tensor := leaf.tensor()) is not None:
                is_settled = leaf in step.stepped or not tensor.requires_grad
                if not is_settled or leaf in step.written or private.version_of(tensor) != weight.version:
                    before[name] = weight
        now: dict[str, Sketch] = {}
        self._look([weight.leaf for weight in before.values()], now)
        self._finish()
        changed = [name for name, sketch in now.items() if not have_equal_bits(sketch, before[name].seen.sketch)]
        into |= {name: now[name] for name in changed}
        return changed

    def note_gradients(self, leaves: Iterable[Leaf]) -> list[str]:
        """Returns the names of those that the step did not have yet."""
        step = self.open
        grads = {step.names[leaf]: getattr(leaf.tensor(), "grad", None) for leaf in leaves if leaf in step.names}
        grads = {name: grad for name, grad in grads.items() if name not in step.record.gradients}
        for (name, grad), pending in zip(grads.items(), self._sketcher.add(grads.values()), strict=True):
            if grad is None or pending is not None:
                step.record.gradients[name] = None
            if pending is not None:
                self._expect(pending, step.record.gradients, name)
        return list(grads)

    def note_updates(self, leaves: Sequence[Leaf], *, sees_writes: bool) -> None:
        """An optimizer has stepped them."""
        self._look(leaves, self.open.record.updated)
        self.open.written.difference_update(leaves)
        self.open.stepped.update(leaves if sees_writes else ())

    def _finish(self) -> None:
        self._sketcher.finish()
        for pending, into, key in self.open.waiting:
            into[key] = pending.sketch
        self.open.waiting.clear()

    def close(self, *, looks_again: bool) -> Step:
        step = self.open
        if looks_again:
            step.record.by_hand = self._look_again(step.record.updated)
        self._finish()
        numbers = iter(fetch([scalar for scalars, _ in step.questions for scalar in scalars]))
        for scalars, answer in step.questions:
            answer(*islice(numbers, len(scalars)))
        # As `compare/lanes.py` counts: the passes before an update by hand are one step.
        if step.record.by_hand and not (step.record.optimizers or self._updates_by_hand):
            self._updates_by_hand, self.count = True, 0
        self.count += step.record.is_whole and not (self._updates_by_hand and step.record.is_only_a_pass)
        self.open, self.most_modules = OpenStep(), max(self.most_modules, len({name for name, _ in step.calls}))
        return step.record


def _is_ready(leaf: Leaf) -> bool:
    tensor = leaf.tensor()
    return tensor is not None and not is_lazy(tensor)
