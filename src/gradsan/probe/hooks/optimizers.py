"""Follows optimizers: what they hold, and when they step."""

import sys
import threading
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradsan.history.events import Update
from gradsan.history.log import drop_dead
from gradsan.history.stacks import Stack
from gradsan.history.values import Optimizer
from gradsan.probe import private
from gradsan.probe.python.tracebacks import drop_own_frames
from gradsan.probe.sensors.overwrites import fused_parameters
from gradsan.probe.state.tensors import PLAIN

if TYPE_CHECKING:
    from gradsan.probe.core import Probe


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]]


class _UnderWay(threading.local):
    def __init__(self) -> None:
        # This thread's steps, by optimizer, and whether each paused the mode.
        self.steps: dict[int, tuple[Update, bool]] = {}
        self.closures = 0


class Optimizers:
    def __init__(self, probe: "Probe") -> None:
        self._probe = probe
        self._under_way = _UnderWay()
        self._places: set[Stack] = set()
        self.any_made = False

    def install(self) -> None:
        patches = self._probe.patches
        patches.intercept(torch.optim.Optimizer, "add_param_group", self._add_group)
        patches.intercept(torch.optim.Optimizer, "zero_grad", self._zero_grad)

        def before(optimizer: Any, args: Any, kwargs: Any) -> Any:
            if is_dynamo_compiling() or (len(args) == 1 and not kwargs and self._begin_routine(optimizer)):
                return None
            return self._probe.guarded(self._before, optimizer, args, kwargs)

        def after(optimizer: Any, args: Any, kwargs: Any) -> None:
            if not is_dynamo_compiling():
                self._probe.guarded(self._after, optimizer)
                if self._probe.requests:
                    self._probe.act_on_requests()

        for register, hook in ((register_optimizer_step_pre_hook, before), (register_optimizer_step_post_hook, after)):
            private.keep_from_compiler(hook, callees_too=True)
            patches.on_undo(register(hook).remove)

    def _zero_grad(self, original: Any, args: Any, kwargs: Any) -> Any:
        """Clearing the ledger in one go saves two watched calls for each parameter."""
        probe = self._probe
        if not probe.is_close:
            return original(*args, **kwargs)
        mode = probe.mode
        mode.pause()
        try:
            return original(*args, **kwargs)
        finally:
            probe.guarded(self._cleared, args[0])
            mode.resume()

    def _cleared(self, optimizer: Any) -> None:
        self._probe.gradients.cleared(self.record_of(optimizer, False).leaves, sys._getframe())

    def _add_group(self, original: Any, args: Any, kwargs: Any) -> None:
        probe = self._probe
        try:
            original(*args, **kwargs)
        except ValueError as error:
            group = args[1] if len(args) > 1 else kwargs.get("param_group")
            probe.guarded(probe.failures.elsewhere, error, list(group.values()) if isinstance(group, dict) else ())
            raise
        probe.guarded(self.record_of, args[0], True)
        if not probe.is_close:
            probe.guarded(self._announce)

    def _announce(self) -> None:
        self._probe.listener.saw_news()

    def record_of(self, optimizer: Any, refresh: bool) -> Optimizer:
        history = self._probe.history
        record = history.optimizers.get(id(optimizer))
        if record is None or record.live() is not optimizer:
            drop_dead(history.optimizers, lambda known: known.live())
            record = Optimizer(type(optimizer).__name__, self._probe.stacks.here(), weakref.ref(optimizer))
            record.born_clock = history.tick()
            record.is_builtin = type(optimizer).step.__module__.startswith("torch.optim")
            history.optimizers[id(optimizer)] = record
            self.any_made = refresh = True
        parameters = parameters_of(optimizer) if refresh else []
        if refresh and list(map(id, parameters)) != [id(leaf.tensor()) for leaf in record.leaves]:
            record.leaves = [self._probe.tensors.leaf_of(parameter) for parameter in parameters]
            record.is_plain = all(type(parameter) in PLAIN for parameter in parameters)
            for leaf in record.leaves:
                if record not in leaf.optimizers:
                    leaf.optimizers = [*(other for other in leaf.optimizers[-8:] if other.live() is not None), record]
        return record

    def _begin_routine(self, optimizer: Any) -> bool:
        """A light step of one of PyTorch's optimizers, from a known place: the short form of `_before`."""
        probe, history = self._probe, self._probe.history
        record, steps = history.optimizers.get(id(optimizer)), self._under_way.steps
        if not probe.light.is_installed or steps or record is None or record.live() is not optimizer:
            return False
        stack = probe.stacks.above(sys._getframe(2).f_back)
        if stack not in self._places or not (record.is_builtin and record.is_plain) or private.mode_count():
            return False
        steps[id(optimizer)] = Update(record, stack, private.next_sequence(), history.tick(), history.step), False
        probe.light.is_bypassed = True
        return True

    def _before(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        probe, history = self._probe, self._probe.history
        if self._under_way.steps:
            self._abandon(optimizer)
        # A step inside a backward pass may run on the engine's own thread.
        if private.current_node() is None:
            probe.threads.note_training()
        stack = probe.stacks.here()
        if stack not in self._places and (probe.is_close or probe.listener.saw_news() or probe.settings.watch_steps):
            self._places.add(stack)
        record = self.record_of(optimizer, probe.is_close)
        update = Update(record, stack, private.next_sequence(), history.tick(), history.step)
        # PyTorch's own optimizers hold no surprises, and watching their many small calls is slow.
        is_builtin = record.is_builtin
        self._under_way.steps[id(optimizer)] = update, is_builtin
        record.has_stepped = True
        if is_builtin:
            probe.mode.pause()
            probe.light.is_bypassed = record.is_plain and not private.mode_count()
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._watched(args[1], optimizer, update), *args[2:]), kwargs
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._watched(kwargs["closure"], optimizer, update)}
        if probe.is_close:
            probe.guarded(self._applying, optimizer, update)
        return None

    @property
    def is_stepping(self) -> bool:
        """Whether an optimizer is at work in this thread, outside its closure."""
        return len(self._under_way.steps) > self._under_way.closures

    def _applying(self, optimizer: Any, update: Update) -> None:
        probe = self._probe
        if not probe.is_close:
            return
        probe.threads.claim(update.optimizer.leaves)
        fed = [leaf for leaf in update.optimizer.leaves if getattr(leaf.tensor(), "grad", None) is not None]
        probe.gradients.apply(fed, update.optimizer, update.stack)
        for parameter in fused_parameters(optimizer):
            if parameter.grad is not None:
                probe.overwrites.before("optimizer", update, parameter, update.stack)

    def _watched(self, closure: Any, optimizer: Any, update: Update) -> Any:
        """Lightning runs the whole training step as a closure."""
        probe = self._probe

        def watched(*args: Any, **kwargs: Any) -> Any:
            self._under_way.closures += 1
            probe.light.is_bypassed = False
            try:
                with probe.mode.reentered():
                    loss = closure(*args, **kwargs)
            except BaseException as error:
                self._abandon(optimizer)
                drop_own_frames(error)
                raise
            finally:
                self._under_way.closures -= 1
            update.sequence, update.clock = private.next_sequence(), probe.history.tick()
            probe.guarded(self._applying, optimizer, update)
            return loss

        private.keep_from_compiler(watched, callees_too=False)
        return watched

    def _abandon(self, optimizer: Any) -> Update | None:
        """PyTorch calls no hook after a step that raised."""
        update, paused = self._under_way.steps.pop(id(optimizer), (None, False))
        self._probe.light.is_bypassed = False
        if paused:
            self._probe.mode.resume()
        return update

    def _after(self, optimizer: Any) -> None:
        update = self._abandon(optimizer)
        if update is not None:
            self._probe.history.updates.append(update)
            if self._probe.finiteness.is_pending:
                self._probe.guarded(self._probe.finiteness.settle)
            # An optimizer that wraps another makes one step, not two.
            outer = self._under_way.steps
            is_inner = bool(outer) and any(
                set(update.optimizer.leaves[:1]) <= set(u.optimizer.leaves) for u, _ in outer.values()
            )
            self._probe.listener.updated(update, is_step=not is_inner and private.current_node() is None)
