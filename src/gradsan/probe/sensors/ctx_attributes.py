"""Watches the tensors that a custom Function keeps as `ctx` attributes, which have no version check."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gradsan.history.events import Update, Write
from gradsan.history.evidence import ChangedSave
from gradsan.history.failures import Function
from gradsan.history.log import History
from gradsan.history.values import Handle, Stack, Value
from gradsan.probe import private
from gradsan.probe.graph.walk import Pass
from gradsan.probe.guard import Guard
from gradsan.probe.listener import Outlet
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

    def has_changed(self) -> bool:
        tensor = self.tensor()
        with private.unobserved():
            return tensor is not None and can_sample(tensor) and self.sample.differs(tensor, self.sample.region, [])


@dataclass(eq=False)
class CtxAttributes(Sensor):
    hooks_nodes = True
    guard: Guard
    history: History
    outlet: Outlet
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
        for node in run.walk.nodes if self._any_kept else ():
            for kept in filter(_Kept.has_changed, node.metadata.pop(_KEY, ()) if private.function_of(node) else ()):
                version = private.version_of(kept.tensor())
                run.walk.after(node, partial(self.guard.run, self._confirm, run, kept, version))

    def _confirm(self, run: Pass, kept: _Kept, version: int, outgoing: Any, _: Any) -> None:
        tensor = kept.tensor()
        # One that backward writes to is a buffer for its results.
        if tensor is None or private.version_of(tensor) != version or not kept.has_changed():
            return
        edges = zip(private.current_node().next_functions, outgoing, strict=False)
        below = run.walk.variables_below(child for (child, _), gradient in edges if gradient is not None)
        facts = run.backward, "", kept.maker, kept.name, describe(tensor), size_of(tensor)
        owner, affected = self.tensors.known_leaf(tensor), tuple(map(self.tensors.leaf_of, below))
        found = ChangedSave(*facts, "ctx", self._culprit(kept, tensor), owner, affected, function=kept.function)
        run.endings.append(lambda: self.outlet.emit(found))

    def _culprit(self, kept: _Kept, tensor: Any) -> Write | Update | Stack:
        storage = private.storage_of(tensor)
        later: list[Write | Update] = [write for write in self.history.writes if write.storage == storage]
        later += [update for update in self.history.updates if Names.leaf_in(storage, update.optimizer.leaves)]
        return min((e for e in later if e.clock > kept.maker.clock), key=lambda event: event.clock, default=())
