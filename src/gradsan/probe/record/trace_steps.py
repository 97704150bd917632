"""Gathers the sketches of one thread's steps, and finishes a step when the next one begins."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from gradsan.compare.sketches import Sketch
from gradsan.compare.trace import Call, Step
from gradsan.history.values import Handle, Leaf
from gradsan.probe import private
from gradsan.probe.read import sketches
from gradsan.probe.read.host import fetch
from gradsan.probe.read.sketches import Pending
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
    # Each sketch, and what to do with it. After those, the same for scalars on a device.
    waiting: list[tuple[Pending, Callable[[Sketch], object]]] = field(default_factory=list)
    questions: list[tuple[list[Any], Callable[..., None]]] = field(default_factory=list)
    clips: int = 0


class TracedSteps:
    def __init__(self, names: TraceNames, prepare: Callable[[int, Leaf], bool]) -> None:
        self._names, self._prepare = names, prepare
        self._weights: dict[str, _Weight] = {}
        self.open, self.count = OpenStep(), 0
        self._updates_by_hand = False
        # Outermost first.
        self.running: list[Call] = []

    def sketch(self, tensors: Mapping[str, Any], into: dict[str, Any], *, may_reuse: bool = False) -> None:
        """A layer's input is mostly the output of the one before. But a batch may be refilled unseen."""
        known = self.open.known
        for key, tensor in tensors.items():
            version, before = private.version_of(tensor), known.get(id(tensor))
            if may_reuse and before and before[0]() is tensor and before[1] == version >= 0:
                pending: Pending | None = before[2]
            else:
                [pending] = sketches.begin([tensor])
            if pending is not None:
                known[id(tensor)] = Handle(tensor), version, pending
                self.open.waiting.append((pending, partial(into.__setitem__, key)))

    def use(self, leaves: Iterable[Leaf]) -> None:
        """These parameters take part in the step."""
        step = self.open
        new = [leaf for leaf in dict.fromkeys(leaves) if leaf not in step.names and _is_ready(leaf)]
        unseen = {}
        for leaf, name in zip(new, self._names.of_leaves(new, step.record.parameters), strict=True):
            step.names[leaf], step.record.parameters[name] = name, self._names.place(leaf.made_at)
            is_changed = self._prepare(self.count, leaf)
            if is_changed or name not in self._weights or self._weights[name].leaf is not leaf:
                unseen[name] = leaf
        for name, pending in self._look(unseen):
            step.waiting.append((pending, partial(step.record.weights.__setitem__, name)))

    def forget_dry_run(self, model: str) -> None:
        """A program may call its model once for the shapes, and set the weights afterwards."""
        step = self.open
        is_early = not (self.count or step.record.losses) and step.calls[model, True] < 2 and torch.is_grad_enabled()
        if is_early and (changed := self._changed_by_hand()):
            step.record.calls.clear()
            for name, pending in self._look({step.names[leaf]: leaf for leaf in changed}):
                step.waiting.append((pending, partial(step.record.weights.__setitem__, name)))

    def _look(self, leaves: Mapping[str, Leaf]) -> Iterator[tuple[str, Pending]]:
        tensors = [leaf.tensor() for leaf in leaves.values()]
        for (name, leaf), tensor, seen in zip(leaves.items(), tensors, sketches.begin(tensors, "precise"), strict=True):
            if seen is not None:
                self._weights[name] = _Weight(leaf, private.version_of(tensor), seen)
                yield name, seen

    def note_gradients(self, leaves: Iterable[Leaf]) -> list[str]:
        """Returns the names of those that the step did not have yet."""
        step = self.open
        grads = {step.names[leaf]: getattr(leaf.tensor(), "grad", None) for leaf in leaves if leaf in step.names}
        grads = {name: grad for name, grad in grads.items() if name not in step.record.gradients}
        for (name, grad), pending in zip(grads.items(), sketches.begin(grads.values()), strict=True):
            if grad is None or pending is not None:
                step.record.gradients[name] = None
            if pending is not None:
                step.waiting.append((pending, partial(step.record.gradients.__setitem__, name)))
        return list(grads)

    def note_updates(self, leaves: Iterable[Leaf]) -> list[str]:
        step, names = self.open, []
        for name, pending in self._look({step.names[leaf]: leaf for leaf in leaves if leaf in step.names}):
            step.waiting.append((pending, partial(step.record.updated.__setitem__, name)))
            names.append(name)
        return names

    def _changed_by_hand(self) -> list[Leaf]:
        """Reading all of a large frozen model in each step would take too long, so there the version decides."""
        seen = [self._weights[name] for name in self.open.names.values() if name in self._weights]
        live = [(weight, tensor) for weight in seen if (tensor := weight.leaf.tensor()) is not None]
        live = [(each, t) for each, t in live if t.requires_grad or private.version_of(t) != each.version]
        now = sketches.begin([tensor for _, tensor in live], "checksum")
        sketches.finish([*now, *(weight.seen for weight, _ in live), *(pending for pending, _ in self.open.waiting)])
        pairs = zip(live, now, strict=True)
        return [weight.leaf for (weight, _), each in pairs if each and each.checksum != weight.seen.checksum]

    def close(self, *, looks_again: bool) -> Step:
        step = self.open
        if looks_again:
            step.record.by_hand = self.note_updates(self._changed_by_hand())
        sketches.finish(pending for pending, _ in step.waiting)
        for pending, deliver in step.waiting:
            if pending.sketch is not None:
                deliver(pending.sketch)
        numbers = iter(fetch([scalar for scalars, _ in step.questions for scalar in scalars]))
        for scalars, answer in step.questions:
            answer(*islice(numbers, len(scalars)))
        # As `compare/lanes.py` counts: the passes before an update by hand are one step.
        if step.record.by_hand and not (step.record.optimizers or self._updates_by_hand):
            self._updates_by_hand, self.count = True, 0
        self.count += step.record.is_whole and not (self._updates_by_hand and step.record.is_only_a_pass)
        self.open = OpenStep()
        return step.record


def _is_ready(leaf: Leaf) -> bool:
    tensor = leaf.tensor()
    return tensor is not None and not is_lazy(tensor)
