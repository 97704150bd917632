"""Takes checksums of the weights and their gradients, and notes the optimizers' options, to compare between ranks."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from gradsan.history.events import Update
from gradsan.history.log import History
from gradsan.history.ranks import Acted, Declared, Exchanged, Fingerprint, Fingerprints, Sampled
from gradsan.history.values import Backward, Leaf, Stack
from gradsan.probe import private, private_distributed
from gradsan.probe.graph.walk import Pass
from gradsan.probe.guard import Guard
from gradsan.probe.listener import Outlet
from gradsan.probe.private_distributed import Groups
from gradsan.probe.python.patches import Patches
from gradsan.probe.read.fingerprints import Checksums, Row, norms_of
from gradsan.probe.read.readings import Readings
from gradsan.probe.record.taps import Taps
from gradsan.probe.sensor import Sensor
from gradsan.probe.state.tensors import Tensors, groups_of
from gradsan.probe.state.threads import Threads
from gradsan.probe.state.tier import Tier

# So many of a close step's passes are sampled. Otherwise one in `_PERIOD` is, and waits for a close step to be read.
_PASSES_OF_STEP, _PERIOD = 8, 32
_MOST_WAITING = 64
_MOST_LEAVES = 4096


@dataclass(eq=False)
class WeightFingerprints(Sensor):
    subject = "replicas"
    groups: Groups
    guard: Guard
    history: History
    outlet: Outlet
    patches: Patches
    readings: Readings
    taps: Taps
    tensors: Tensors
    threads: Threads
    tier: Tier
    _checksums: Checksums = field(default_factory=Checksums)
    # Each parameter that was met, and whether it may have replicas.
    _leaves: weakref.WeakKeyDictionary[Leaf, bool] = field(default_factory=weakref.WeakKeyDictionary)
    _has_joined: bool = False
    _passes: int = 0
    _sampled: int = -1
    _samples_of_step: int = 0
    _has_gap: bool = False
    # Since the last sample.
    _computed: Row = field(default_factory=dict)
    _applied: Row = field(default_factory=dict)
    _options: dict[str, str] = field(default_factory=dict)
    _waiting: list[tuple[Fingerprint, dict[str, Row]]] = field(default_factory=list)

    def install(self) -> None:
        self.patches.intercept(private_distributed.groups_module(), private_distributed.GROUP_CHANGE, self._regroup)
        self.patches.intercept(torch.nn.parallel.DistributedDataParallel, "__init__", self._wrap)
        schedulers = torch.optim.lr_scheduler
        kinds = [kind for kind in vars(schedulers).values() if isinstance(kind, type) and "step" in vars(kind)]
        stepped = [(kind, "step") for kind in kinds if issubclass(kind, schedulers.LRScheduler)]
        self.taps.add(stepped, self._schedule)
        self.taps.add([(torch.optim.Optimizer, "load_state_dict")], self._load)
        self.taps.add([(torch.optim.Optimizer, "add_param_group")], self._build)

    def _schedule(self, name: str, stack: Stack, args: Any, kwargs: Any) -> None:
        if self.tier.is_close:
            self._tell("schedule", getattr(args[0], "optimizer", None), stack)

    def _load(self, name: str, stack: Stack, args: Any, kwargs: Any) -> None:
        self._tell("state", args[0], stack)

    def _build(self, name: str, stack: Stack, args: Any, kwargs: Any) -> Callable[[Any], None]:
        def built(_: Any) -> None:
            numbers = [each for group in groups_of(args[0])[-1:] for each in group.values() if type(each) is float]
            self._tell("optimizer", args[0], stack, " ".join(map(repr, numbers)))

        return built

    def _tell(self, kind: str, optimizer: Any, stack: Stack, detail: str = "") -> None:
        record = self.history.optimizers.get(id(optimizer))
        if record is not None and record.live() is optimizer:
            self.outlet.emit(Acted(kind, record.leaves, stack, detail))

    def _regroup(self, original: Any, args: Any, kwargs: Any) -> Any:
        self.guard.run(self._leave)
        return original(*args, **kwargs)

    def _leave(self) -> None:
        self.concluding()
        self.groups.forget()
        self._has_joined, self._passes, self._sampled = False, 0, -1

    def _wrap(self, original: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        self.guard.run(self._add_model, args[0])

    def _add_model(self, model: Any) -> None:
        """Its frozen parameters are replicas too."""
        self._add(map(self.tensors.leaf_of, model.parameters()))

    def _add(self, leaves: Iterable[Leaf]) -> None:
        for leaf in leaves:
            if leaf not in self._leaves and (leaf.is_parameter or leaf.optimizers) and len(self._leaves) < _MOST_LEAVES:
                peers = self.groups.replicas_of(leaf.tensor())
                self._leaves[leaf] = peers != ""
                if peers:
                    self.outlet.emit(Declared("dtensor", [leaf], peers))
                if mesh := self.groups.mesh_of(leaf.tensor()):
                    self.outlet.emit(Declared("sharded", [leaf], mesh), Exchanged(are_activations=True))

    def close_pass_starting(self, run: Pass) -> None:
        if run.backward.outer is None and private_distributed.has_peers():
            self._add([*self.history.held_leaves(), *run.backward.reached])
            if self._samples_of_step < _PASSES_OF_STEP or self._passes % _PERIOD == 0:
                self._samples_of_step += 1
                self._sample()

    def routine_pass_starting(self, roots: Any) -> None:
        self._has_gap = True
        if self._passes % _PERIOD == 0 and self._has_joined and private.may_read_values():
            self._sample()

    def light_pass_starting(self, run: Pass) -> None:
        if run.backward.outer is None:
            self.routine_pass_starting(run.roots)

    def _sample(self) -> None:
        if self._sampled == self._passes:
            return
        if not self._has_joined:
            self._has_joined = True
            self.outlet.emit(self.groups.membership())
        self._sampled = self._passes
        self.outlet.emit(Sampled(self._passes))
        weights = [(leaf, leaf.tensor()) for leaf, is_wanted in list(self._leaves.items()) if is_wanted]
        rows = {"weights": self._checksums.of(weights), "norms": norms_of(weights)}
        rows |= {"computed": self._computed, "applied": self._applied}
        counts = self.groups.collectives()
        taken = Fingerprint(self.history.step, self._passes, counts, self._options, not self._has_gap, {})
        self._waiting.append((taken, rows))
        self._computed, self._applied, self._options, self._has_gap = {}, {}, {}, not self.tier.is_close
        if len(self._waiting) > _MOST_WAITING:
            del self._waiting[_PASSES_OF_STEP:-1:2]

    def _gradients(self, leaves: Iterable[Leaf]) -> Row:
        if not (self._has_joined and private.may_read_values()):
            return {}
        own = (leaf for leaf in leaves if self._leaves.get(leaf) and not self.threads.is_foreign(leaf))
        return self._checksums.of((leaf, getattr(leaf.tensor(), "grad", None)) for leaf in own)

    def pass_ended(self, backward: Backward, roots: Any) -> None:
        if backward.outer is None:
            self._passes += 1
            if backward.is_close:
                self._computed |= self._gradients(backward.reached)

    def applying(self, optimizer: Any, update: Update) -> None:
        self._applied |= self._gradients(update.optimizer.leaves)
        for number, group in enumerate(update.groups[:_PASSES_OF_STEP]):
            if any(map(self._leaves.get, group.leaves)):
                where = f"param_groups[{number}]." * (len(update.groups) > 1)
                numbers = {name: x for name, x in group.options.items() if x and type(x) in (int, float, tuple)}
                self._options |= {where + name: repr(option) for name, option in numbers.items()}

    def window_ended(self) -> None:
        self._has_gap, self._computed, self._applied = True, {}, {}

    def step_ended(self) -> None:
        self._samples_of_step = 0
        self._send()

    def concluding(self) -> None:
        self._send()
        self.readings.wait()

    def _send(self) -> None:
        if self._waiting and private.may_read_values():
            waiting, self._waiting = self._waiting, []
            scalars = [scalar for _, rows in waiting for row in rows.values() for scalar in row.values()]
            self.readings.ask(scalars, self._answer, waiting)

    def _answer(self, waiting: list[tuple[Fingerprint, dict[str, Row]]], numbers: list[int]) -> None:
        rest, taken = iter(numbers), []
        for each, rows in waiting:
            read = {name: {leaf: next(rest) & 0xFFFFFFFF for leaf in row} for name, row in rows.items()}
            taken.append(replace(each, rows=read))
        self.outlet.emit(Fingerprints(taken))
