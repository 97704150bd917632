"""`gradsan.why`: the path of a gradient, or the place where it is cut."""

from collections.abc import Sequence
from typing import Any

import torch

from gradsan.common.units import counted
from gradsan.findings.model import Event, Finding
from gradsan.history.log import History
from gradsan.history.tracing import ancestors
from gradsan.history.values import Value
from gradsan.probe import private, sequences
from gradsan.probe.graph.nodes import name_of
from gradsan.probe.graph.walk import DEEPEST, Walk, walk_graph
from gradsan.probe.state.names import Names
from gradsan.probe.state.tensors import Tensors, describe
from gradsan.render.excerpt import location, story
from gradsan.render.text import Line, plain
from gradsan.rules.shared.cuts import cut_words, escapes_into, switch_of
from gradsan.rules.shared.words import node_words, op_words, quoted
from gradsan.session.monitor import Monitor
from gradsan.session.watcher import active_monitor
from gradsan.source.syntax import Syntax, innermost
from gradsan.torchfacts.operators import UNSEEN

_FLAT = frozenset({"Round", "Floor", "Ceil", "Trunc", "Sign", "Sgn"})
_MOST_SHOWN = 12
_MOST_WRITES = 3


class Answer:
    """Print it. `flows` says whether a gradient other than a constant zero can reach the tensor."""

    def __init__(self, flows: bool, text: str) -> None:
        self.flows = flows
        self._text = text

    def __bool__(self) -> bool:
        return self.flows

    def __repr__(self) -> str:
        return self._text


def why(loss: torch.Tensor, tensor: torch.Tensor) -> Answer:
    for name, thing in (("loss", loss), ("tensor", tensor)):
        if not isinstance(thing, torch.Tensor):
            hint = "; pass one of its parameters" if isinstance(thing, torch.nn.Module) else ""
            raise TypeError(f"gradsan.why needs a tensor as `{name}`, not {type(thing).__name__}{hint}")
    with private.without_overrides():
        return _Question(loss, tensor, active_monitor()).answer()


class _Question:
    def __init__(self, loss: torch.Tensor, tensor: torch.Tensor, monitor: Monitor | None) -> None:
        self._loss, self._tensor, self._monitor = loss, tensor, monitor
        self._base = private.base_of(tensor)
        self._root, self._value = self._known(loss), self._known(tensor)
        self._name = self._name_of(tensor) or "the tensor"
        self._events: list[tuple[Syntax, str]] = []
        self._notes: list[str] = []

    def _known(self, tensor: torch.Tensor) -> Value | None:
        return self._monitor.probe.part(Tensors).known(tensor) if self._monitor else None

    def _name_of(self, tensor: torch.Tensor) -> str | None:
        value = self._known(tensor)
        if self._monitor is None or value is None:
            return None
        name = value.leaf and self._monitor.probe.part(Names).of_leaf(value.leaf)
        name = name or (innermost(value.stack).assigned_name() if value.op is not UNSEEN else None)
        return quoted(name) if name else None

    def answer(self) -> Answer:
        walk = walk_graph([self._loss.grad_fn])
        targets = self._targets(walk)
        path = _shortest_path(walk, targets, avoid=_FLAT)
        flows = path is not None or (self._loss is self._tensor and self._tensor.requires_grad)
        if flows:
            headline = f"the gradient reaches {self._name}"
            self._tell_path(path or [])
        elif (path := _shortest_path(walk, targets)) is not None:
            flat = next(node for node in path if name_of(node) in _FLAT)
            headline = (
                f"the gradient of {self._name} is zero: the derivative of {node_words(flat.name())} is zero everywhere"
            )
            self._tell_path(path)
        elif walk.is_cut_off:
            headline = f"{self._name} is not within {DEEPEST:,} nodes of the loss, and gradsan looks no deeper"
        else:
            headline = f"no gradient reaches {self._name}: {self._reason()}"
        self._describe(flows)
        return Answer(flows, plain(self._lines(headline)))

    def _targets(self, walk: Walk) -> set[Any]:
        tensor = self._tensor
        if self._base is not None and private.version_of(tensor) > 0:
            # Asking a view for its node after a write would rebuild that node, and change the gradient's bits.
            made = range(self._value.first, self._value.last) if self._value else ()
            nodes = {node for node, number in zip(walk.nodes, walk.sequences, strict=True) if number in made}
            own = {node for node in walk.accumulators if node.variable is tensor}
            if nodes or own:
                return nodes | own
            self._notes.append("its memory was written, so this is the answer for the tensor that it views")
            tensor = self._base
        return {node for node in walk.accumulators if node.variable is tensor} | ({tensor.grad_fn} - {None})

    def _tell_path(self, path: list[Any]) -> None:
        """From the loss back, as the gradient goes."""
        makers = self._monitor.history.makers() if self._monitor else {}
        calls = list(dict.fromkeys(makers.get(sequences.sequence_of(node)) for node in path))
        if None in calls or not calls:
            names = _shortened([node_words(node.name()) for node in path], "...")
            self._notes.insert(0, f"from the loss back: {', '.join(names) or 'it is the loss itself'}")
        by_place: dict[Syntax, list[str]] = {}
        for call in filter(None, calls):
            by_place.setdefault(innermost(call.stack), []).append(op_words(call.op.name))
        events = [(syntax, ", ".join(_shortened(names, "..."))) for syntax, names in by_place.items()]
        self._events += _shortened(events)
        if len(events) > _MOST_SHOWN:
            self._notes.append(f"{counted(len(events) - _MOST_SHOWN, 'place')} in the middle of the path left out")

    def _reason(self) -> str:
        tensor, leaf = self._tensor, self._value and self._value.leaf
        if not tensor.requires_grad:
            if leaf and leaf.frozen_at:
                self._events.append((innermost(leaf.frozen_at), "this freezes it"))
            elif self._value is not None and self._value.is_cut:
                self._tell_cut(self._value)
            return "it does not require grad"
        if self._monitor is not None and self._root is not None and self._root.inputs:
            cut = _cut_between(self._root, tensor, self._monitor.history)
            if cut is not None:
                return self._tell_cut(cut)
            if self._base is not None and any(value() is self._base for value in ancestors([self._root])):
                return "the loss uses the tensor that it views, but not this view"
            if self._monitor.probe.tier.has_seen_whole_step:
                return "the loss was not computed from it"
        return "the loss's graph does not lead to it" if self._loss.grad_fn else "the loss has no graph"

    def _tell_cut(self, cut: Value) -> str:
        switch = switch_of(cut)
        if switch is not None:
            self._events += [(switch[0], "grad is switched off here"), (switch[1], "so this builds no graph")]
            return "grad is switched off on the way"
        self._events.append((innermost(cut.stack), "the graph is cut here"))
        return cut_words(cut)

    def _describe(self, flows: bool) -> None:
        tensor, notes = self._tensor, self._notes
        is_written_view = self._base is not None and private.version_of(tensor) > 0
        is_leaf = not tensor.requires_grad or (
            bool(self._value and self._value.leaf) if is_written_view else tensor.is_leaf
        )
        notes.append(f"it is {describe(tensor)}, and {'a leaf' if is_leaf else 'not a leaf'}")
        if flows and not is_leaf and not tensor.retains_grad:
            notes[-1] += ", so its `.grad` stays None unless you call `retain_grad()` on it before backward"
        if self._base is not None:
            notes.append(f"it is a view of {self._name_of(self._base) or f'a {describe(self._base)} tensor'}")
        notes += self._writers()
        if self._monitor is None:
            notes.append("with the forward pass inside `gradsan.watch()`, this would show the lines, cuts and writers")
        elif self._root is None or not self._root.inputs:
            notes.append(
                "the loss was computed before the watch, long ago or in a light step, so its lines are unknown"
            )

    def _writers(self) -> list[str]:
        storage, version = private.storage_of(self._tensor), private.version_of(self._tensor)
        places: dict[str, None] = {}
        if self._monitor is not None:
            history, leaf = self._monitor.history, self._value and self._value.leaf
            # The same number may have stood for other memory before this tensor was made.
            owner = self._tensor if self._base is None else self._base
            since = leaf.made_clock if leaf else _first_clock(owner, history)
            writes = [w for w in history.writes if w.storage == storage and w.clock > since]
            events = [(write.clock, op_words(write.op), write.stack) for write in writes]
            updates = (update for update in history.updates if leaf and update.optimizer in leaf.optimizers)
            events += [(update.clock, update.optimizer.name, update.stack) for update in updates]
            for _, what, stack in sorted(events, key=lambda event: -event[0]):
                writer = what.replace("this assignment", "an assignment")
                places[f"{writer} wrote to it at {location(innermost(stack).place)}"] = None
        if places:
            return list(places)[:_MOST_WRITES]
        return [f"it was written in place {counted(version, 'time')}" if version > 0 else "no write to it is on record"]

    def _lines(self, headline: str) -> list[Line]:
        lines: list[Line] = [[(headline, "")]]
        if self._events:
            events = [Event(syntax.place, label) for syntax, label in self._events]
            margin = max(2, *(len(str(event.place.end_line or event.place.line)) for event in events))
            bar: Line = [(" " * margin + " |", "")]
            told = story(Finding("", "note", "", events[0].place, events), margin)
            lines += [[(" " * margin + f"--> {location(events[0].place)}", "")], bar, *told, bar]
        return lines + [[(f"note: {note}", "")] for note in self._notes]


def _shortened(items: list[Any], *gap: str) -> list[Any]:
    half = _MOST_SHOWN // 2
    return items if len(items) <= _MOST_SHOWN else [*items[:half], *gap, *items[-half:]]


def _shortest_path(walk: Walk, targets: set[Any], avoid: frozenset[str] = frozenset()) -> list[Any] | None:
    """The nodes from the root up to, not including, a target."""
    pending: list[Any] = list(walk.nodes)[:1]
    parents: dict[Any, Any] = dict.fromkeys(pending)
    for node in pending:
        if node in targets:
            path = []
            while (node := parents[node]) is not None:
                path.append(node)
            return path[::-1]
        for child, _ in node.next_functions if node in walk.nodes and name_of(node) not in avoid else ():
            if child is not None and child not in parents:
                parents[child] = node
                pending.append(child)
    return None


def _cut_between(root: Value, tensor: torch.Tensor, history: History) -> Value | None:
    behind: Sequence[Value] = list(ancestors([root]))
    behind = [*behind, *ancestors(escapes_into(behind, history, anywhere=True))]
    # In time order, each value's inputs come before it.
    carriers: set[Value] = set()
    for value in sorted(behind, key=lambda value: value.clock):
        if value() is tensor and value.tracked:
            carriers.add(value)
        elif not carriers.isdisjoint(value.inputs):
            if value.is_cut:
                return value
            carriers.add(value)
    return None


def _first_clock(tensor: torch.Tensor, history: History) -> int:
    return min((value.clock for value in history.calls() if value() is tensor), default=0)
