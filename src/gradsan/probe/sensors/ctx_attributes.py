"""Watches the tensors that a custom Function keeps as `ctx` attributes, which have no version check."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gradsan.history.events import Update, Write
from gradsan.history.evidence import ChangedSave
from gradsan.history.failures import Function
from gradsan.history.stacks import Stack
from gradsan.history.values import Handle, Value
from gradsan.probe import private
from gradsan.probe.read.samples import Imprint, can_imprint
from gradsan.probe.state.quota import Quota
from gradsan.probe.state.tensors import describe, tensors_in

if TYPE_CHECKING:
    from gradsan.probe.core import Probe
    from gradsan.probe.hooks.engine import Pass

_KEY = "gradsan.attributes"
_MOST_TENSORS = 16


@dataclass
class _Kept:
    function: Function
    maker: Value
    name: str
    tensor: Handle
    imprint: Imprint


class Attributes:
    def __init__(self, probe: "Probe") -> None:
        self._probe = probe
        self._quota = Quota(probe.history)
        self._any_kept = False

    def after_forward(self, function: Function, ctx: Any, maker: Value) -> None:
        read = function.backward.co_names if function.backward else ()
        held = [(name, t) for name, thing in vars(ctx).items() if name in read for t in tensors_in((thing,), 1)]
        if not held or not self._quota.grants(maker.stack) or not private.may_read_values():
            return
        with private.unobserved():
            usable = [(name, tensor) for name, tensor in held[:_MOST_TENSORS] if can_imprint(tensor)]
            ctx.metadata[_KEY] = [_Kept(function, maker, name, Handle(t), Imprint(t)) for name, t in usable]
        self._any_kept = True

    def inspect(self, run: "Pass") -> None:
        for node in run.walk.nodes if self._any_kept else ():
            for kept in node.metadata.pop(_KEY, ()) if private.function_of(node) else ():
                if self._has_changed(kept):
                    self._follow(run, node, kept)

    def _has_changed(self, kept: _Kept) -> bool:
        tensor = kept.tensor()
        with private.unobserved():
            return tensor is not None and can_imprint(tensor) and kept.imprint.differs(tensor, kept.imprint.region, [])

    def _follow(self, run: "Pass", node: Any, kept: _Kept) -> None:
        version = private.version_of(kept.tensor())

        def confirm(outgoing: Any) -> None:
            tensor = kept.tensor()
            # One that backward writes to is a buffer for its results.
            if tensor is None or private.version_of(tensor) != version or not self._has_changed(kept):
                return
            tensors = self._probe.tensors
            edges = private.current_node().next_functions
            below = run.walk.variables_below(e[0] for e, g in zip(edges, outgoing, strict=False) if g is not None)
            size, affected = tensor.numel() * tensor.element_size(), [tensors.leaf_of(leaf) for leaf in below]
            facts = kept.name, describe(tensor), size, "ctx", self._culprit(kept, tensor), tensors.known_leaf(tensor)
            found = ChangedSave(run.backward, "", kept.maker, *facts, affected, function=kept.function)  # type: ignore[arg-type]
            run.endings.append(lambda _: self._probe.listener.observed(found))

        run.walk.after(node, lambda outgoing, _: self._probe.guarded(confirm, outgoing))

    def _culprit(self, kept: _Kept, tensor: Any) -> Write | Update | Stack:
        history, storage = self._probe.history, private.storage_of(tensor)
        writes = [write for write in history.writes if write.storage == storage]
        updates = [u for u in history.updates if self._probe.names.leaf_in(storage, u.optimizer.leaves)]
        later: list[Write | Update] = [*writes, *updates]
        return min((e for e in later if e.clock > kept.maker.clock), key=lambda event: event.clock, default=())
