"""Follows optimizers: what they hold, and when they step."""

import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradsan.history.events import Group, Update
from gradsan.history.log import drop_dead
from gradsan.history.values import Leaf, Optimizer, Stack
from gradsan.probe import private, sequences
from gradsan.probe.hooks.light import Light
from gradsan.probe.hooks.mode import Modes
from gradsan.probe.listener import Listener, Requests
from gradsan.probe.part import Part
from gradsan.probe.python.tracebacks import drop_own_frames
from gradsan.probe.record.failures import Failures
from gradsan.probe.state.tensors import PLAIN, groups_of
from gradsan.settings import Settings

_PLAIN_OPTIONS = frozenset({bool, int, float, str, type(None)})


@dataclass(eq=False)
class Optimizers(Part):
    subject = "optimizers"
    failures: Failures
    light: Light
    listener: Listener
    modes: Modes
    requests: Requests
    settings: Settings
    # The calls of `step` that a close step has seen.
    _known: set[Stack] = field(default_factory=set)

    def install(self) -> None:
        self.patches.intercept(torch.optim.Optimizer, "add_param_group", self._add_group)
        self.patches.intercept(torch.optim.Optimizer, "zero_grad", self._zero_grad)

        def before(optimizer: Any, args: Any, kwargs: Any) -> Any:
            if is_dynamo_compiling() or (len(args) == 1 and not kwargs and self._begin_routine(optimizer)):
                return None
            return self.guard.run(self._before, optimizer, args, kwargs)

        def after(optimizer: Any, args: Any, kwargs: Any) -> None:
            if not is_dynamo_compiling():
                self.end(optimizer)

        for register, hook in ((register_optimizer_step_pre_hook, before), (register_optimizer_step_post_hook, after)):
            private.keep_from_compiler(hook, callees_too=True)
            self.patches.on_undo(register(hook).remove)

    def begin_compiled(self, optimizer: Any) -> bool:
        """A graph is about to update its parameters. Returns whether that is a step which no hook has announced."""
        if id(optimizer) in self.threads.current.steps:
            return False
        self.guard.run(self._before, optimizer, (optimizer,), {})
        return True

    def end(self, optimizer: Any) -> None:
        self.guard.run(self._after, optimizer)
        if self.requests:
            self.requests.act()

    def _zero_grad(self, original: Any, args: Any, kwargs: Any) -> Any:
        """Run it unwatched and tell the sensors once, which saves two recorded calls for each parameter."""
        if not self.tier.is_close:
            return original(*args, **kwargs)
        mode = self.modes.current
        mode.pause()
        try:
            return original(*args, **kwargs)
        finally:
            self.guard.run(self._cleared, args[0])
            mode.resume()

    def _cleared(self, optimizer: Any) -> None:
        self.sensors.grads_cleared(self.record_of(optimizer, False).leaves)

    def _add_group(self, original: Any, args: Any, kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        except ValueError as error:
            group = args[1] if len(args) > 1 else kwargs.get("param_group")
            self.guard.run(self.failures.elsewhere, error, list(group.values()) if isinstance(group, dict) else ())
            raise
        self.guard.run(self.record_of, args[0], True)
        if not self.tier.is_close:
            self.guard.run(self.listener.look_closer)

    def record_of(self, optimizer: Any, refresh: bool) -> Optimizer:
        history = self.history
        record = history.optimizers.get(id(optimizer))
        if record is None or record.live() is not optimizer:
            drop_dead(history.optimizers, lambda known: known.live())
            record = Optimizer(type(optimizer).__name__, self.stacks.here(), weakref.ref(optimizer))
            record.made_clock = history.tick()
            record.is_builtin = type(optimizer).step.__module__.startswith("torch.optim")
            history.optimizers[id(optimizer)] = record
            refresh = True
        parameters = [parameter for group in groups_of(optimizer) for parameter in group["params"]] if refresh else []
        if refresh and list(map(id, parameters)) != [id(leaf.tensor()) for leaf in record.leaves]:
            record.leaves = [self.tensors.leaf_of(parameter) for parameter in parameters]
            record.is_plain = all(type(parameter) in PLAIN for parameter in parameters)
            for leaf in record.leaves:
                if record not in leaf.optimizers:
                    leaf.optimizers = [*(other for other in leaf.optimizers[-8:] if other.live() is not None), record]
        return record

    def _begin_routine(self, optimizer: Any) -> bool:
        """The short form of `_before`, for a light step of one of PyTorch's optimizers from a known line."""
        history = self.history
        record, steps = history.optimizers.get(id(optimizer)), self.threads.current.steps
        if not self.light.is_installed or steps or record is None or record.live() is not optimizer:
            return False
        stack = self.stacks.above(sys._getframe(2).f_back)
        if stack not in self._known or not (record.is_builtin and record.is_plain) or private.mode_count():
            return False
        update = Update(record, stack, sequences.next_sequence(), history.tick(), history.step)
        steps[id(optimizer)] = update, False
        self.light.is_bypassed = record.has_stepped = True
        self.sensors.stepping(update)
        return True

    def _before(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if self.threads.current.steps:
            self._abandon(optimizer)
        # A step inside a backward pass may run on the engine's own thread.
        if private.current_node() is None:
            self.threads.note_training()
        stack = self.stacks.here()
        is_new = stack not in self._known
        if is_new and (self.tier.is_close or self.listener.look_closer() or self.settings.watch_steps):
            self._known.add(stack)
        record = self.record_of(optimizer, self.tier.is_close)
        update = Update(record, stack, sequences.next_sequence(), self.history.tick(), self.history.step)
        # PyTorch's own optimizers hold no surprises, and watching their many small calls is slow.
        is_builtin = record.is_builtin
        self.threads.current.steps[id(optimizer)] = update, is_builtin
        record.has_stepped = True
        if is_builtin:
            self.modes.current.pause()
            self.light.is_bypassed = record.is_plain and not private.mode_count()
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._watched(args[1], optimizer, update), *args[2:]), kwargs
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._watched(kwargs["closure"], optimizer, update)}
        self._applying(optimizer, update)
        return None

    def _applying(self, optimizer: Any, update: Update) -> None:
        self.sensors.stepping(update)
        if self.tier.is_close:
            leaves = iter(update.optimizer.leaves)
            update.groups = tuple(_copy_of(group, leaves) for group in groups_of(optimizer))
            self.threads.claim(update.optimizer.leaves)
            self.sensors.applying(optimizer, update)

    def _watched(self, closure: Any, optimizer: Any, update: Update) -> Any:
        """Wrap a step's closure so that its calls are seen. Lightning runs the whole training step in one."""

        def watched(*args: Any, **kwargs: Any) -> Any:
            self.threads.current.closures += 1
            self.light.is_bypassed = False
            try:
                with self.modes.current.reentered():
                    loss = closure(*args, **kwargs)
            except BaseException as error:
                self._abandon(optimizer)
                drop_own_frames(error)
                raise
            finally:
                self.threads.current.closures -= 1
            update.sequence, update.clock = sequences.next_sequence(), self.history.tick()
            self.guard.run(self._applying, optimizer, update)
            return loss

        private.keep_from_compiler(watched, callees_too=False)
        return watched

    def _abandon(self, optimizer: Any) -> Update | None:
        """Undo what `_before` set up. Also needed after a step that raised, when PyTorch calls no hook."""
        update, paused = self.threads.current.steps.pop(id(optimizer), (None, False))
        self.light.is_bypassed = False
        if paused:
            self.modes.current.resume()
        return update

    def _after(self, optimizer: Any) -> None:
        update = self._abandon(optimizer)
        if update is not None:
            self.history.updates.append(update)
            record = update.optimizer
            record.stepped_at, record.stepped_clock, record.stepped_step = update.stack, update.clock, update.step
            self.sensors.weights_updated()
            self.sensors.stepped(update)
            # An optimizer that wraps another makes one step, not two.
            outer = self.threads.current.steps
            is_inner = outer and any(
                set(update.optimizer.leaves[:1]) <= set(u.optimizer.leaves) for u, _ in outer.values()
            )
            self.listener.updated(update, is_step=not is_inner and private.current_node() is None)


def _copy_of(group: dict[str, Any], leaves: Iterator[Leaf]) -> Group:
    """The record of a param group. Takes its leaves from the front of `leaves`."""
    options = {
        name: option
        for name, option in group.items()
        if type(option) in _PLAIN_OPTIONS or (type(option) is tuple and _PLAIN_OPTIONS.issuperset(map(type, option)))
    }
    return Group(tuple(islice(leaves, len(group["params"]))), options)
