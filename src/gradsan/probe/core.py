"""Builds the probe's parts, giving each the tools that it asks for, and switches between the two tiers."""

import inspect
from importlib import import_module
from typing import Any, TypeVar

from gradsan.common import debug
from gradsan.history.log import History
from gradsan.probe import private, sequences
from gradsan.probe.graph.templates import Templates
from gradsan.probe.guard import Guard
from gradsan.probe.hooks.clipping import Clipping
from gradsan.probe.hooks.compiler import Compiler
from gradsan.probe.hooks.constructors import Constructors
from gradsan.probe.hooks.engine import Engine
from gradsan.probe.hooks.functions import FunctionHooks
from gradsan.probe.hooks.light import Light
from gradsan.probe.hooks.mode import Modes
from gradsan.probe.hooks.mode_scope import ModeScope
from gradsan.probe.hooks.mode_stack import ModeStack
from gradsan.probe.hooks.optimizers import Optimizers
from gradsan.probe.hooks.profiler import Profiler
from gradsan.probe.hooks.saved_tensor_hooks import SavedTensorHooks
from gradsan.probe.hooks.waits import Waits
from gradsan.probe.listener import Listener
from gradsan.probe.python.patches import Patches
from gradsan.probe.record.writes import Writes
from gradsan.probe.sensor import Sensor, Sensors
from gradsan.probe.state.stacks import Stacks
from gradsan.probe.state.tensors import Tensors
from gradsan.probe.state.tier import Tier
from gradsan.settings import Settings

T = TypeVar("T")
SENSOR_PACKAGE = "gradsan.probe.sensors."


class Probe:
    def __init__(self, history: History, listener: Listener, settings: Settings) -> None:
        self._parts: dict[type, Any] = {History: history, Listener: listener, Settings: settings}
        self._parts[Stacks] = Stacks(settings.include)
        self._history = history
        # While the process rests, the sequence number at which it began to.
        self._rests_since: int | None = None
        self.guard, self.sensors, self.patches = self.part(Guard), self.part(Sensors), self.part(Patches)
        self._parts[Tensors] = Tensors(history, lambda value: self.sensors.computed(value))
        self.tier, self.modes, self.light = self.part(Tier), self.part(Modes), self.part(Light)

    def part(self, kind: type[T]) -> T:
        """The one object of this type. A parameter of its constructor that has no default asks for another part."""
        if kind not in self._parts:
            asked = [each for each in inspect.signature(kind).parameters.values() if each.default is each.empty]
            self._parts[kind] = kind(*(self.part(each.annotation) for each in asked))
        part: T = self._parts[kind]
        return part

    def start(self) -> None:
        for loss, api in private.missing.items():
            self.guard.go_without(api, loss)
        hooks: list[Any] = [
            Engine,
            Optimizers,
            Clipping,
            Writes,
            Constructors,
            FunctionHooks,
            ModeScope,
            Compiler,
            ModeStack,
            Profiler,
        ]
        for hook in hooks + [SavedTensorHooks] * SavedTensorHooks.is_needed:
            self.guard.install(hook.subject, self.part(hook).install)
        self.sensors.add(self.part(Waits))
        # A hook stops the probe by undoing the patches.
        self.patches.on_undo(self._leave)
        self.tier.is_close = True
        self.modes.current.sync()

    def add_sensors(self, *names: str) -> None:
        """Start the sensors in these modules of `probe.sensors`, unless they run already."""
        for name in names:
            module = import_module(SENSOR_PACKAGE + name)
            [kind] = [kind for kind in Sensor.__subclasses__() if kind.__module__ == module.__name__]
            if kind not in self._parts and not (kind.hooks_nodes and private.NODE_CHECKS in private.missing):
                debug.log(f"sensor {name} is on")
                self.guard.install(kind.subject, self.part(kind).install)
                self.sensors.add(self.part(kind))

    def stop(self) -> None:
        self._leave()
        self.patches.undo()

    def _leave(self) -> None:
        self.tier.is_close = self.tier.can_be_close = False
        self.modes.current.sync()
        self.light.remove()

    def watch_lightly(self) -> None:
        if self.tier.is_close:
            debug.log(f"step {self._history.step}: watching lightly")
            self.tier.is_close = False
            self.guard.run(self.part(Templates).settle)
            self.guard.run(self.sensors.window_ended)
            self.guard.run(self.part(Stacks).shown_warnings.share)
            self.modes.current.sync()
        if self.patches.is_active:
            self.guard.run(self.light.install)

    def rest(self) -> None:
        """Watch lightly although no step has ended, since the process does not train."""
        if self.tier.is_close:
            self._rests_since = sequences.next_sequence()
            self.watch_lightly()

    def watch_closely(self, *, is_midway: bool) -> None:
        # A rest in which no node was made has missed no part of the step's graph.
        is_midway &= self._rests_since != sequences.next_sequence()
        self._rests_since = None
        debug.log(f"step {self._history.step}: watching closely{', as the program does something new' * is_midway}")
        self.light.remove()
        self.tier.is_close, self.tier.close_since = self.tier.can_be_close, self._history.step + is_midway
        self._history.forget_calls()
        self.guard.run(self.part(Stacks).shown_warnings.share)
        self.guard.run(self.part(Tensors).catch_up)
        self.guard.run(self.sensors.catch_up)
        self.modes.current.sync()
