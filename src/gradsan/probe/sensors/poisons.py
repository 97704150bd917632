"""Finds NaN and Inf in what lasts from step to step, where no applied gradient put it: weights, buffers and state."""

import weakref
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from gradsan.common.units import dtype_words
from gradsan.history.events import Write
from gradsan.history.log import History, drop_dead
from gradsan.history.update_evidence import Poisoned
from gradsan.history.values import GRADIENT_OF, Handle, Leaf, Optimizer, Stack, Value
from gradsan.probe import private
from gradsan.probe.graph.walk import Pass
from gradsan.probe.guard import Guard
from gradsan.probe.listener import Outlet
from gradsan.probe.python.patches import Patches
from gradsan.probe.read.births import Births
from gradsan.probe.read.readings import Readings
from gradsan.probe.read.scores import NAN, badness_of
from gradsan.probe.read.summaries import flagged, is_loss_finite, nonfinite_among, totals_of
from gradsan.probe.sensor import Sensor
from gradsan.probe.state.tensors import PLAIN, Tensors, values_of
from gradsan.probe.state.tier import Tier
from gradsan.torchfacts.operators import MAKING_NONFINITE, STEPPING, name_set

_AVERAGING = STEPPING | name_set("lerp_ copy_ div_ __itruediv__ set.data")
_RISKY = frozenset({*MAKING_NONFINITE, "copy_", "set.data"})
_STATISTICS = "running statistics"
_MOST_STATES = 2048


def _kind(level: int) -> Literal["NaN", "Inf"]:
    return "NaN" if level == NAN else "Inf"


@dataclass(eq=False, slots=True)
class _Buffer:
    """One that the program updates as it trains."""

    tensor: Handle
    name: str
    stack: Stack
    sound_step: int
    found: Poisoned | None = None

    @property
    def level(self) -> int:
        """Elsewhere an Inf may be a mask, or the start of a running minimum."""
        [level] = badness_of([self.tensor()])
        return level if level == NAN or self.name == _STATISTICS else 0


@dataclass(eq=False)
class Poisons(Sensor):
    subject = "buffers"
    watches = frozenset({"batch_norm"})
    births: Births
    guard: Guard
    history: History
    outlet: Outlet
    patches: Patches
    readings: Readings
    tensors: Tensors
    tier: Tier
    # By the tensor's id: all that are registered, with their names, and those that are updated.
    _registered: dict[int, tuple[Handle, str]] = field(default_factory=dict)
    _buffers: dict[int, _Buffer] = field(default_factory=dict)
    _pending: list[_Buffer] = field(default_factory=list)
    _reported: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    _sound_step: int = 0

    def install(self) -> None:
        self.patches.intercept(torch.nn.Module, "register_buffer", self._register, is_known_to_compiler=True)

    def _register(self, original: Any, args: Any, kwargs: Any) -> None:
        old = vars(args[0]).get(private.BUFFERS, {}).get(args[1]) if len(args) > 2 and type(args[1]) is str else None
        original(*args, **kwargs)
        if len(args) > 2 and type(args[2]) is torch.Tensor and (old is None or self.tier.is_close):
            self.guard.run(self._registering, args[1], old, args[2])

    def _registering(self, name: str, old: Any, new: Any) -> None:
        if len(self._registered) % 1024 == 1023:
            drop_dead(self._registered, lambda each: each[0]())
            drop_dead(self._buffers, lambda each: each.tensor())
        self._registered[id(new)] = Handle(new), name
        value = self.tensors.known(new)
        # `self.mean = 0.9 * self.mean + ...` registers a new tensor.
        if old is not None and old is not new and value is not None and len(value.inputs) > 1:
            buffer = self._buffers.pop(id(old), None)
            if buffer is not None and buffer.tensor() is old:
                buffer.tensor, self._buffers[id(new)] = Handle(new), buffer
            self._updated(new, f"`{name}`", value.stack, (value,))

    def called(self, name: str, value: Value, args: Any, kwargs: Any) -> None:
        if kwargs.get("training") is True and len(args) > 2 and type(args[2]) in PLAIN:
            self._updated(args[2], _STATISTICS, value.stack, value.inputs[:1])

    def written(self, write: Write, sources: tuple[Value, ...]) -> None:
        if sources and write.op in _AVERAGING and self.history.backwards:
            tensor = write.aliases[-1]()
            handle, name = self._registered.get(id(tensor), (None, ""))
            # A plain copy of NaN may be a marker.
            if handle is not None and handle() is tensor and tensor is not None and any(x.inputs for x in sources):
                self._updated(tensor, f"`{name}`", write.stack, sources)

    def _updated(self, tensor: Any, name: str, stack: Stack, sources: tuple[Value, ...]) -> None:
        buffer, step = self._buffers.get(id(tensor)), self.history.step
        if buffer is None or buffer.tensor() is not tensor:
            buffer = self._buffers[id(tensor)] = _Buffer(Handle(tensor), name, stack, step)
        if buffer.found is None and not self.history.ruined and private.may_read_values():
            found = Poisoned("buffer", "NaN", "write", stack, step, name=name)
            self.readings.ask(totals_of([tensor]), self._check_buffer, buffer, found, sources)

    def _check_buffer(self, buffer: _Buffer, found: Poisoned, sources: tuple[Value, ...], totals: list[Any]) -> None:
        if buffer.found is not None or self.history.ruined:
            return
        if not (flagged(totals) and (level := buffer.level)):
            buffer.sound_step = found.step
            return
        buffer.found = replace(found, kind=_kind(level), birth=self.births.behind(sources, is_counterpart=False))
        self._pending.append(buffer)

    def _settle_buffers(self, *, before_step: float) -> None:
        """A step later it is clear whether the weights went the same way, and whether the program has cleaned up."""
        due = [buffer for buffer in self._pending if buffer.found and buffer.found.step < before_step]
        self._pending = [buffer for buffer in self._pending if buffer not in due]
        for buffer in due:
            buffer.found = buffer.found if buffer.level else None
        # The layers after the first got it from there.
        if not self.history.ruined and (first := next((each.found for each in due if each.found), None)):
            self.outlet.emit(first)

    def close_pass_starting(self, run: Pass) -> None:
        if run.backward.outer is None:
            if self._pending:
                self._settle_buffers(before_step=self.history.step - 1)
            if not self.history.ruined and run.loss.is_finite is False:
                self._check_weights(self.history.held_leaves() + list(run.backward.reached))

    def light_pass_starting(self, run: Pass) -> None:
        if not (self.history.ruined or is_loss_finite(run.roots)):
            self._check_weights(self.history.held_leaves())

    def _check_weights(self, leaves: list[Leaf]) -> None:
        leaves = list(dict.fromkeys(leaf for leaf in leaves if leaf.optimizers or leaf.is_parameter))
        leaves = [leaves[at] for at in nonfinite_among(map(values_of, leaves))]
        levels = dict(zip(leaves, badness_of(list(map(values_of, leaves))), strict=True))
        # A weight of -Inf may be a mask, but not once a step in half precision has been taken on it.
        leaves = [leaf for leaf in leaves if levels[leaf] == NAN or (leaf.applied and _dtype(leaf) == "float16")]
        if leaves and (found := self._how_poisoned(leaves[0], _kind(levels[leaves[0]]))):
            self.history.ruined = leaves
            self.outlet.emit(replace(found, leaves=leaves))

    def _how_poisoned(self, leaf: Leaf, kind: Literal["NaN", "Inf"]) -> Poisoned | None:
        """None if a gradient may have done it, unseen in a light step."""
        history, storage = self.history, private.storage_of(leaf.tensor())
        update = next((each for each in reversed(history.updates) if each.optimizer in leaf.optimizers), None)
        since = leaf.grad_clock if self.tier.close_since < history.step else update.clock if update else 0
        writes = [write for write in history.writes if write.clock > since and write.op in _RISKY]
        writes = [x for x in writes if x.storage == storage or (x.aliases and GRADIENT_OF.on(x.aliases[0]) is leaf)]
        found = Poisoned("weights", kind, "made", leaf.made_at, history.step, dtype=_dtype(leaf))
        if writes:
            return replace(found, how="write", stack=writes[-1].stack, step=writes[-1].step)
        if update is None:
            return None if leaf.grad_clock else found
        if self.tier.is_close and self.tier.close_since <= update.step:
            return replace(found, how="step", stack=update.stack, step=update.step, optimizer=update.optimizer)
        return None

    def _ask_about_states(self) -> None:
        for record in list(self.history.optimizers.values()):
            if totals := totals_of(held for *_, held in self._states(record)):
                self.readings.ask(totals, self._check_states, record, self._sound_step, self.history.step)
        self._sound_step = self.history.step

    def _states(self, record: Optimizer) -> list[tuple[Leaf, str, Any]]:
        optimizer = record.live()
        if optimizer is None or optimizer in self._reported or not (record.stepped_clock and record.is_plain):
            return []
        states = [(leaf, getattr(optimizer, "state", {}).get(leaf.tensor())) for leaf in record.leaves[:_MOST_STATES]]
        entries = [
            (leaf, str(k), held) for leaf, state in states if isinstance(state, dict) for k, held in state.items()
        ]
        # The program's own optimizer may start a running minimum at Inf.
        return [
            x for x in entries if type(x[2]) is torch.Tensor and x[2].dim() and (record.is_builtin or "avg" in x[1])
        ]

    def _check_states(self, record: Optimizer, sound_step: int, step: int, totals: list[Any]) -> None:
        entries = self._states(record) if flagged(totals) and not self.history.ruined else []
        if bad := [entries[at] for at in nonfinite_among(held for *_, held in entries)]:
            leaves = list(dict.fromkeys(leaf for leaf, *_ in bad))
            if not nonfinite_among(map(values_of, leaves)):
                self._reported.add(record.live())
                kind, dtype = _kind(badness_of([bad[0][2]])[0]), dtype_words(bad[0][2].dtype)
                found = Poisoned("state", kind, "step", record.stepped_at, step, leaves, record)
                self.outlet.emit(replace(found, name=bad[0][1], dtype=dtype, sound_step=sound_step))

    def catch_up(self) -> None:
        if buffers := [buffer for buffer in self._buffers.values() if buffer.found is None]:
            totals = totals_of(buffer.tensor() for buffer in buffers)
            self.readings.ask(totals, self._check_old_buffers, buffers, self.history.step)

    def _check_old_buffers(self, buffers: list[_Buffer], step: int, totals: list[Any]) -> None:
        for buffer in (buffers[at] for at in flagged(totals)):
            if buffer.found is None and (level := buffer.level):
                found = Poisoned("buffer", _kind(level), "write", buffer.stack, step, name=buffer.name)
                buffer.found = replace(found, sound_step=buffer.sound_step)
                self._pending.append(buffer)

    def window_ended(self) -> None:
        if not self.history.ruined and private.may_read_values():
            self._settle_buffers(before_step=self.history.step + 1)
            self._ask_about_states()

    def concluding(self) -> None:
        if self.tier.is_close and not self.history.ruined and private.may_read_values():
            self._check_weights([leaf for leaf in self.history.held_leaves() if leaf.grad_clock])
        self.window_ended()
        self.readings.wait()


def _dtype(leaf: Leaf) -> str:
    return dtype_words(getattr(leaf.tensor(), "dtype", ""))
