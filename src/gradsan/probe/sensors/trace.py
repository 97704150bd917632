"""Records the first steps of a run for `gradsan compare`. It serves no rule."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch

from gradsan.common.units import dtype_words
from gradsan.compare.sketches import EPSILONS, Sketch
from gradsan.compare.trace import Call, Loss, Step, Stepping
from gradsan.history.events import Update, Write
from gradsan.history.log import History
from gradsan.history.tracing import ancestors
from gradsan.history.values import Backward, Leaf, Stack, Value
from gradsan.probe import private, private_distributed
from gradsan.probe.graph.walk import Pass
from gradsan.probe.read.randomness import generator_states
from gradsan.probe.read.sketches import Detail
from gradsan.probe.read.tallies import copy_of_number
from gradsan.probe.record.module_calls import ModuleCalls
from gradsan.probe.record.shards import Shards
from gradsan.probe.record.taps import Taps
from gradsan.probe.record.trace_names import TraceNames, parameters_of
from gradsan.probe.record.trace_steps import TracedSteps, keyed_tensors
from gradsan.probe.sensor import Sensor
from gradsan.probe.state.stacks import Stacks
from gradsan.probe.state.tensors import Tensors, groups_of
from gradsan.probe.state.threads import Threads
from gradsan.probe.state.tier import Tier
from gradsan.settings import Settings
from gradsan.torchfacts.operators import CRITERIA

# Of one module in one step, with grad and without. An evaluation may call it thousands of times.
_MOST_CALLS = {True: 64, False: 8}
_MOST_LOSSES = 256
_FULL_STEPS, _FEW_MODULES = 2, 24
_CUDNN_CALLS = ("conv", "lstm", "gru", "rnn_")


@dataclass(eq=False)
class Tracer(Sensor):
    subject = "the trace"
    watches = CRITERIA
    history: History
    module_calls: ModuleCalls
    names: TraceNames
    settings: Settings
    shards: Shards
    stacks: Stacks
    taps: Taps
    tensors: Tensors
    threads: Threads
    tier: Tier
    # Gets each step, with the name of its thread.
    deliver: Callable[[str, Step], None] = lambda thread, step: None
    # Called when the last step that was asked for has been delivered.
    finished: Callable[[], None] = lambda: None
    # Called before each parameter takes part in a step of this number. Returns whether it has changed the values.
    prepare: Callable[[int, Leaf], bool] = lambda step, leaf: False
    # It is also finished after so many passes.
    most_passes: float = math.inf
    # By process and thread, with the thread's name.
    _lanes: dict[tuple[int, int], tuple[str, TracedSteps]] = field(default_factory=dict)
    # By thread: the scale that a GradScaler has just applied.
    _scales: dict[int, Any] = field(default_factory=dict)

    def install(self) -> None:
        self.shards.install()
        self.module_calls.install(self._calling)
        self.names.install()
        self.taps.add([(torch.amp.GradScaler, name) for name in ("scale", "step")], self._scaler_called)

    @property
    def is_suspicious(self) -> bool:
        return self.module_calls.is_wanted

    def _lane(self, *, is_forward: bool = False) -> TracedSteps | None:
        """None once the trace is complete. A forward after an optimizer's step begins the next step."""
        if not self.module_calls.is_wanted or self.threads.current.is_checking or not private.may_read_values():
            return None
        key = os.getpid(), self.threads.acting
        if key not in self._lanes:
            self._lanes[key] = threading.current_thread().name, TracedSteps(self.names, self.prepare)
        thread, lane = self._lanes[key]
        if is_forward and lane.open.record.is_whole and not lane.running:
            # Another thread may have stepped the same weights since.
            looks_again = not (self.threads.are_several and lane.open.record.optimizers)
            self.deliver(thread, lane.close(looks_again=looks_again))
            training = [each for (pid, _), (_, each) in list(self._lanes.items()) if pid == key[0] and each.count]
            if all(each.count >= self.settings.trace_steps for each in training):
                self.module_calls.is_wanted = False
                self.finished()
        return lane if lane.count < self.settings.trace_steps else None

    def _calling(self, module: Any, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        if (lane := self._lane(is_forward=True)) is None:
            return None
        if len(lane.running) > 1 and self._is_brief(lane) and not vars(module).get(private.MODULES):
            return None
        step, outer = lane.open, lane.running[-1] if lane.running else None
        name, made = self.names.of_module(module, outer.name if outer else None)
        if outer is None and id(module) in step.models:
            lane.forget_dry_run(name)
        elif outer is None:
            step.models.add(id(module))
            lane.use(map(self.tensors.leaf_of, parameters_of(module)))
        # A wrapper such as DDP has the name of what it wraps.
        if outer is not None and name == outer.name:
            return None
        inner = private.unwrapped(module)
        call = Call(name, type(inner).__name__, len(lane.running), self.names.place(self.stacks.here()), made)
        call.has_grad, call.is_training = torch.is_grad_enabled(), bool(vars(inner).get("training"))
        step.calls[name, call.has_grad] += 1
        is_kept = step.calls[name, call.has_grad] <= _MOST_CALLS[call.has_grad]
        if is_kept:
            self._note_inputs(lane, call, keyed_tensors({**dict(enumerate(args)), **kwargs}))
        lane.running.append(call)
        states = generator_states()
        return lambda result: self._called(lane, call if is_kept else None, module, states, result)

    def _is_brief(self, lane: TracedSteps) -> bool:
        """The layers inside a model's blocks would take half of the trace's time, and most faults show at once."""
        return lane.count >= _FULL_STEPS and lane.most_modules > _FEW_MODULES and not self.settings.trace_in_full

    def _note_inputs(self, lane: TracedSteps, call: Call, tensors: Iterator[tuple[str, Any]]) -> None:
        if call.depth:
            lane.sketch(dict(islice(tensors, 1)), call.inputs, may_reuse=True)
            return
        given = dict(tensors)
        computed = {key: t for key, t in given.items() if t.requires_grad and not self.tensors.known_leaf(t)}
        lane.sketch(computed, call.inputs, may_reuse=True)
        lane.sketch({key: tensor for key, tensor in given.items() if key not in computed}, call.batch)

    def _called(self, lane: TracedSteps, call: Call | None, module: Any, states: int, result: Any) -> None:
        lane.running.pop()
        if not (lane.running or lane.count):
            # Lazy modules have their parameters only now.
            lane.use(map(self.tensors.leaf_of, parameters_of(module)))
        if call is not None and result is not None:
            call.drew = now if (now := generator_states()) != states else 0
            # A tuple's first member may stand alone in another version of the module.
            outputs = {key or "0": tensor for key, tensor in keyed_tensors(result)}
            # Batch norm gives the same sums and squares, however the batch is split.
            detail: Detail = "magnitudes" if "running_mean" in vars(module).get(private.BUFFERS, ()) else "plain"
            lane.sketch(outputs, call.outputs, may_reuse=True, detail=detail)
            lane.open.record.calls.append(call)

    def called(self, name: str, value: Value, args: Any, kwargs: Any) -> None:
        target = args[1] if len(args) > 1 else kwargs.get("target")
        if not isinstance(target, torch.Tensor) or target.requires_grad or private.current_node() is not None:
            return
        if (lane := self._lane(is_forward=True)) is not None and not lane.running:
            call = Call(name, name, 0, self.names.place(value.stack), has_grad=value.tracked)
            lane.open.calls[name, call.has_grad] += 1
            if lane.open.calls[name, call.has_grad] <= _MOST_CALLS[call.has_grad]:
                lane.sketch({"target": target}, call.batch)
                lane.open.record.calls.append(call)

    def _scaler_called(self, method: str, stack: Stack, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        if not args[0].is_enabled() or (lane := self._lane(is_forward=method == "scale")) is None:
            return None
        if method == "step":
            # Also if it skips the optimizer's.
            return lambda _: setattr(lane.open.record, "is_whole", True)
        return lambda _: self._scales.update({self.threads.acting: copy_of_number(private.scale_of(args[0]))})

    def close_pass_starting(self, run: Pass) -> None:
        backward = run.backward
        if backward.outer is None and (lane := self._lane(is_forward=True)) is not None:
            is_by_hand = not self.history.optimizers
            leaves = [*backward.reached, *filter(None, (value.leaf for value in backward.inputs))]
            lane.use(leaf for leaf in leaves if leaf.is_parameter or leaf.optimizers or is_by_hand)
            lane.open.record.dtypes = sorted({*lane.open.record.dtypes, *_dtypes(backward)})

    def pass_ended(self, backward: Backward, roots: Any) -> None:
        is_by_hand = not self.history.optimizers
        if backward.outer is not None or not (backward.accumulates or is_by_hand):
            return
        # An optimizer that has stepped inside this pass does not make it part of the next step.
        has_stepped = bool(self.history.updates) and self.history.updates[-1].clock > backward.clock
        if (lane := self._lane(is_forward=not has_stepped)) is None:
            return
        self.most_passes -= 1
        if not self.most_passes:
            self.finished()
        step, scale = lane.open, self._scales.pop(self.threads.acting, None)
        if len(step.record.losses) < _MOST_LOSSES:
            made = backward.roots[0] if backward.roots else None
            made = made.inputs[0] if made and scale is not None and made.inputs else made
            place = self.names.place(made.stack if made and made.stack else backward.stack)
            loss, values = Loss(place, self.names.place(backward.stack), []), dict[str, Sketch]()
            lane.sketch(dict(keyed_tensors(roots)), values)
            step.questions.append(([scale], partial(_unscale_loss, loss, values)))
            step.record.losses.append(loss)
        if is_by_hand:
            _end_by_hand(lane)

    def clipped_at(self, limit: float, norm: Any) -> None:
        if norm is not None and (lane := self._lane()) is not None:
            lane.open.clips += 1
            whole = private.local_part(norm) if private_distributed.is_replicated(norm) else None
            answer = partial(_note_clip, lane.open.record, limit, lane.open.clips)
            lane.open.questions.append(([copy_of_number(whole)], answer))

    def stepping(self, update: Update) -> None:
        with private.without_overrides():
            if (lane := self._lane()) is None:
                return
            step, live = lane.open, update.optimizer.live()
            groups = [list(map(self.tensors.leaf_of, group["params"])) for group in groups_of(live)]
            lane.use(leaf for group in groups for leaf in group)
            names = lane.note_gradients(leaf for group in groups for leaf in group)
            orders = [copy_of_number(getattr(live, name, None)) for name in ("grad_scale", "found_inf")]
            step.questions.append((orders, partial(_unscale_gradients, step.record, names)))
            members = ([step.names[leaf] for leaf in group if leaf in step.names] for group in groups)
            described = list(zip(members, map(_options, groups_of(live)), strict=True))
            has_state = any(getattr(live, "state", {}).values())
            made, place = update.optimizer.made_clock, self.names.place(update.stack)
            number = sum(each.made_clock < made for each in list(self.history.optimizers.values()))
            step.record.optimizers.append(
                Stepping(update.optimizer.name, place, described, has_state, number, update.clock)
            )

    def stepped(self, update: Update) -> None:
        with private.without_overrides():
            if (lane := self._lane()) is not None:
                groups = groups_of(update.optimizer.live())
                leaves = [self.tensors.leaf_of(each) for group in groups for each in group["params"]]
                lane.note_updates(leaves, sees_writes=self.tier.is_close)
                lane.open.record.is_whole = True

    def written(self, write: Write, sources: tuple[Value, ...]) -> None:
        if (leaf := write.leaf) is not None and (lane := self._lane()) is not None:
            lane.open.written.add(leaf)
            has_stepped = any(each.has_stepped for each in list(self.history.optimizers.values()))
            # The program has an optimizer, but only to clear the gradients.
            if not (has_stepped or lane.open.record.is_whole) and lane.open.record.losses and leaf in lane.open.names:
                _end_by_hand(lane)

    def concluding(self) -> None:
        if not private.may_read_values():
            return
        for (pid, _), (thread, lane) in list(self._lanes.items()):
            record = lane.open.record
            if pid == os.getpid() and lane.count < self.settings.trace_steps and (record.parameters or record.calls):
                # What follows the last optimizer's step may be the loading of other weights.
                is_by_hand = record.is_whole and not record.optimizers
                # `--steps` ends a program before it applies the last gradients by hand.
                record.is_whole &= not (is_by_hand and self.history.was_stopped)
                self.deliver(thread, lane.close(looks_again=is_by_hand))


def _end_by_hand(lane: TracedSteps) -> None:
    lane.note_gradients(leaf for leaf in lane.open.names if getattr(leaf.tensor(), "requires_grad", False))
    lane.open.record.is_whole = True


def _dtypes(backward: Backward) -> set[str]:
    calls = [value for value in ancestors(backward.roots) if value.tracked and value.leaf is None]
    setups = {value.setup for value in calls}
    found = {dtype_words(setup.dtype) for setup in setups}
    if any(setup.device.type == "cuda" and setup.dtype is torch.float32 for setup in setups):
        backends: Any = torch.backends
        uses_cudnn = any(value.op.name.startswith(_CUDNN_CALLS) for value in calls)
        if "tf32" in (backends.cuda.matmul.fp32_precision, uses_cudnn and backends.cudnn.conv.fp32_precision):
            found.add("tfloat32")
    return found & EPSILONS.keys()


def _options(group: dict[str, Any]) -> dict[str, str]:
    def is_plain(option: Any) -> bool:
        return type(option) in (bool, int, float, str) or (type(option) is tuple and all(map(is_plain, option)))

    return {name: repr(option) for name, option in group.items() if is_plain(option)}


def _unscale_loss(loss: Loss, values: dict[str, Sketch], scale: float | None) -> None:
    loss.values = [value.scaled(1 / (scale or 1)) for value in values.values()]


def _unscale_gradients(step: Step, names: list[str], scale: float | None, is_skipped: float | None) -> None:
    """A GradScaler leaves both the unscaling and the skipping to a fused optimizer."""
    for name in names:
        if is_skipped:
            step.gradients.pop(name, None)
        elif scale and (gradient := step.gradients.get(name)):
            step.gradients[name] = gradient.scaled(1 / scale)


def _note_clip(step: Step, limit: float, clips: int, norm: float | None) -> None:
    """Several clips have a factor each."""
    step.clipped_by = limit / (norm + 1e-6) if clips == 1 and norm and 0 < limit < norm < float("inf") else 1.0
