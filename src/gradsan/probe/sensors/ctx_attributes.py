"""Watches the tensors that a custom Function keeps as `ctx` attributes, which have no version check."""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any

from gradsan.history.events import Update, Write
from gradsan.history.evidence import ChangedSave, SavesCompared
from gradsan.history.failures import Function
from gradsan.history.log import History
from gradsan.history.values import Handle, Stack, Value
from gradsan.probe import private
from gradsan.probe.graph.outlines import Outline
from gradsan.probe.graph.walk import Pass
from gradsan.probe.guard import Guard
from gradsan.probe.listener import Outlet
from gradsan.probe.read.readings import Readings
from gradsan.probe.read.samples import Sample, can_sample
from gradsan.probe.sensor import Sensor
from gradsan.probe.state.names import Names
from gradsan.probe.state.quota import Quota
from gradsan.probe.state.tensors import Tensors, describe, size_of, tensors_in
from gradsan.torchfacts.nodes import CHECKPOINT

_KEY = "gradsan.attributes"
_MOST_TENSORS = 16


@dataclass
class _Kept:
    function: Function
    maker: Value
    name: str
    tensor: Handle
    sample: Sample

    def has_changed(self) -> Any:
        """Left on the device. None if that cannot be read."""
        tensor = self.tensor()
        with private.unobserved():
            is_readable = tensor is not None and can_sample(tensor)
            return self.sample.differs(tensor, self.sample.region, []) if is_readable else None


@dataclass
class _Comparison:
    # The node's `id`, and the edges that got a gradient.
    key: int
    edges: list[int]
    storage: int
    # Whether the tensor had changed both before the pass and after its node.
    has_changed: Any
    # All but the culprit and the affected leaves.
    found: ChangedSave


@dataclass(eq=False)
class CtxAttributes(Sensor):
    hooks_nodes = True
    guard: Guard
    history: History
    outlet: Outlet
    readings: Readings
    tensors: Tensors
    _quota: Quota = field(default_factory=Quota)
    _any_kept: bool = False

    def function_applied(self, function: Function, ctx: Any, maker: Value, result: Any) -> None:
        read = function.backward.co_names if function.backward and function.name != CHECKPOINT else ()
        held = [(name, t) for name, thing in vars(ctx).items() if name in read for t in tensors_in((thing,), 1)]
        if held and self._quota.grants(maker.stack, maker.step) and private.may_read_values():
            with private.unobserved():
                usable = [(name, tensor) for name, tensor in held[:_MOST_TENSORS] if can_sample(tensor)]
                ctx.metadata[_KEY] = [_Kept(function, maker, name, Handle(t), Sample(t)) for name, t in usable]
            self._any_kept = True

    def close_pass_starting(self, run: Pass) -> None:
        comparisons: list[_Comparison] = []
        for node in run.walk.nodes if self._any_kept else ():
            for kept in node.metadata.pop(_KEY, ()) if private.function_of(node) else ():
                if (had_changed := kept.has_changed()) is not None:
                    before = private.version_of(kept.tensor()), had_changed
                    run.walk.after(node, partial(self.guard.run, self._confirm, run, comparisons, kept, *before))
        if self._any_kept:
            run.endings.append(lambda: self._ask(run, comparisons))

    def _confirm(
        self, run: Pass, found: list[_Comparison], kept: _Kept, version: int, had_changed: Any, outgoing: Any, _: Any
    ) -> None:
        tensor = kept.tensor()
        # One that backward writes to is a buffer for its results.
        if tensor is None or private.version_of(tensor) != version or (has_changed := kept.has_changed()) is None:
            return
        node = private.current_node()
        edges = [at for at, gradient in enumerate(outgoing[: len(node.next_functions)]) if gradient is not None]
        facts = run.backward, "", kept.maker, kept.name, describe(tensor), size_of(tensor)
        save = ChangedSave(*facts, "ctx", (), self.tensors.known_leaf(tensor), (), function=kept.function)
        with private.unobserved():
            found.append(_Comparison(id(node), edges, private.storage_of(tensor), had_changed & has_changed, save))

    def _ask(self, run: Pass, comparisons: list[_Comparison]) -> None:
        if comparisons:
            scalars = [each.has_changed for each in comparisons]
            self.readings.ask(scalars, self._answer, comparisons, Outline(run.walk, self.tensors))

    def _answer(self, comparisons: list[_Comparison], outline: Outline, numbers: list[Any]) -> None:
        for each in compress(comparisons, numbers):
            affected = tuple(outline.leaves_below(each.key, each.edges))
            self.outlet.emit(replace(each.found, culprit=self._culprit(each.found, each.storage), affected=affected))
        if any(numbers):
            self.outlet.emit(SavesCompared())

    def _culprit(self, save: ChangedSave, storage: int) -> Write | Update | Stack:
        since = save.maker.clock if save.maker else 0
        later: list[Write | Update] = [write for write in self.history.writes if write.storage == storage]
        later += [update for update in self.history.updates if Names.leaf_in(storage, update.optimizer.leaves)]
        return min((e for e in later if e.clock > since), key=lambda event: event.clock, default=())
