"""Puts the probe's parts together, and keeps their faults from reaching the program."""

import sys
import threading
from collections.abc import Callable, Iterable
from functools import partial
from types import FrameType
from typing import Any, Protocol, TypeVar

from gradsan.history.events import Applied, Backward, Update
from gradsan.history.failures import Failure
from gradsan.history.log import History
from gradsan.probe import private
from gradsan.probe.graph.templates import Templates
from gradsan.probe.hooks.constructors import Births
from gradsan.probe.hooks.engine import Engine
from gradsan.probe.hooks.functions import Functions
from gradsan.probe.hooks.light import Light
from gradsan.probe.hooks.mode import Mode
from gradsan.probe.hooks.mode_scope import Transparency
from gradsan.probe.hooks.optimizers import Optimizers
from gradsan.probe.hooks.saved_tensor_hooks import Packing
from gradsan.probe.lacks import announce
from gradsan.probe.python.patches import Patches
from gradsan.probe.record.calls import Calls
from gradsan.probe.record.failures import Failures
from gradsan.probe.record.marks import inherit_marks
from gradsan.probe.record.properties import Properties
from gradsan.probe.record.writes import Writes
from gradsan.probe.sensors.checkpoints import Checkpoints
from gradsan.probe.sensors.ctx_attributes import Attributes
from gradsan.probe.sensors.ddp import Replicas
from gradsan.probe.sensors.gradients import Gradients
from gradsan.probe.sensors.nonfinite import Finiteness
from gradsan.probe.sensors.overwrites import Overwrites
from gradsan.probe.state.names import Names
from gradsan.probe.state.stacks import Stacks
from gradsan.probe.state.tensors import Tensors
from gradsan.probe.state.threads import Threads
from gradsan.settings import Settings

T = TypeVar("T")


class Listener(Protocol):
    """Whom the probe tells what it sees."""

    def concerns(self, error: BaseException, *, in_backward: bool = False) -> bool:
        """Whether an error is autograd's."""

    def failed(self, error: BaseException, failure: Failure) -> None: ...

    def backward_ended(self, backward: Backward) -> None: ...

    def updated(self, update: Update, *, is_step: bool) -> None: ...

    def observed(self, event: object) -> None:
        """Something happened that a rule may follow."""

    def saw_news(self, *, is_shape: bool = False) -> bool:
        """In a light step, the program does something new. Returns whether it is watched closely from now on."""

    def unseen(self, what: str) -> None: ...

    def broke(self, part: str, fault: Exception) -> None:
        """A part of gradsan failed and is switched off."""


class Probe:
    def __init__(self, history: History, listener: Listener, settings: Settings) -> None:
        self.history, self.listener, self.settings = history, listener, settings
        self.latest_applied: Applied | None = None
        # Whether each call is being recorded.
        self.is_close = False
        # Since which step, counting only whole ones.
        self._close_since = 0
        # What to do in the program's own flow at the next safe moment: stop it, or start the debugger.
        self.requests: list[Callable[[], None]] = []
        self._local = threading.local()
        self._broken: set[str] = set()
        self.threads = Threads()
        self.patches = Patches()
        self.stacks = Stacks(settings.include)
        self.tensors = Tensors(history, partial(inherit_marks, self))
        self.names = Names(self.stacks, self.tensors)
        self.calls = Calls(self)
        self.writes = Writes(self)
        self.properties = Properties(self)
        self.failures = Failures(self)
        self.functions = Functions(self)
        self.engine = Engine(self)
        self.optimizers = Optimizers(self)
        self.checkpoints = Checkpoints(self)
        self.replicas = Replicas(self)
        self.gradients = Gradients(self)
        self.overwrites = Overwrites(self)
        self.attributes = Attributes(self)
        self.finiteness = Finiteness(self)
        self.light = Light(self)
        self.templates = Templates(self)

    @property
    def mode(self) -> Mode:
        """This thread's mode."""
        try:
            mode: Mode = self._local.mode
        except AttributeError:
            mode = self._local.mode = Mode(self)
        return mode

    def start(self) -> None:
        self._do_without_missing()
        for function in (Probe.guarded, Probe.act_on_requests, Probe.mode.fget, Mode.pause, Mode.resume):  # type: ignore[attr-defined]
            private.keep_from_compiler(function, callees_too=True)
        parts = {
            "backward passes": self.engine,
            "optimizers": self.optimizers,
            "in-place modules": self.writes,
            "hidden writes": self.overwrites,
            "new parameters": Births(self),
            "custom Functions": self.functions,
            "checkpoints": self.checkpoints,
            "DistributedDataParallel": self.replicas,
            "threads and compiled regions": Transparency(self),
        }
        if private.ARE_SAVES_OPAQUE and private.SAVED_TENSORS not in private.missing:
            parts["saved-tensor hooks"] = Packing(self)
        for name, part in parts.items():
            self._attempt(name, part.install)  # type: ignore[attr-defined]
        self.is_close = True
        self.mode.sync()

    def _do_without_missing(self) -> None:
        for loss, api in private.missing.items():
            self.lacks(api, loss)
        actions: list[Callable[..., Any]] = []
        if private.NODE_CHECKS in private.missing:
            actions += [Overwrites.inspect, Attributes.inspect, Attributes.after_forward, Checkpoints.inspect]
            actions += [Finiteness.inspect, Finiteness.glance]
        self._broken.update(action.__qualname__ for action in actions)

    def lacks(self, api: str, loss: str) -> None:
        self.listener.unseen(announce(api, loss))

    def stop(self) -> None:
        self.is_close = False
        self.mode.sync()
        self.light.remove()
        self.patches.undo()

    @property
    def has_seen_whole_step(self) -> bool:
        return self.is_close and self._close_since <= self.history.step

    def watch_lightly(self) -> None:
        if self.is_close:
            self.is_close = False
            self.guarded(self.templates.settle)
            self.guarded(self.finiteness.count_bad_weights)
            self.mode.sync()
        if self.patches.is_active:
            self.guarded(self.light.install)

    def watch_closely(self, *, is_midway: bool) -> None:
        """Come back from the light tier."""
        self.light.remove()
        self.is_close = self.patches.is_active and "recording calls" not in self._broken
        self._close_since = self.history.step + is_midway
        self.history.forget_calls()
        for part in (self.gradients, self.overwrites, self.finiteness):
            self.guarded(part.catch_up)
        self.mode.sync()

    def hook_module(self, name: str, part: str, action: Callable[[Any], None]) -> None:
        self.patches.when_imported(name, lambda module: self._attempt(part, lambda: action(module)))

    def _attempt(self, part: str, action: Callable[[], None]) -> None:
        try:
            action()
        except private.Missing as api:
            self.lacks(str(api), f"checks of {part}")
        except Exception as fault:
            self.listener.broke(part, fault)

    def guarded(self, action: Callable[..., T], *args: Any) -> T | None:
        """Run a piece of our own work, unseen by any mode. If it fails, it is not tried again."""
        part = action.__qualname__
        if part in self._broken:
            return None
        try:
            with private.without_overrides():
                return action(*args)
        except Exception as fault:
            self.give_up(part, fault)
            return None

    def give_up(self, part: str, fault: Exception) -> None:
        # Close to the recursion limit any call can fail. That says nothing about the part.
        if not isinstance(fault, RecursionError):
            self._broken.add(part)
            self.is_close &= part != "recording calls"
            self.listener.broke(part, fault)

    def relayed(self, function: Callable[..., T], args: Any, kwargs: Any) -> T:
        """Call from an interceptor as if from the program's line."""
        return self.relayed_from(sys._getframe(2).f_back, function, args, kwargs)

    def relayed_from(self, frame: FrameType | None, function: Callable[..., T], args: Any, kwargs: Any) -> T:
        if frame is None:
            return function(*args, **kwargs)
        entry = self.stacks.entry(frame)
        result: T = (entry.relay or self.stacks.relay_for(entry, frame))(function, args, kwargs)
        return result

    def observe_all(self, events: Iterable[object]) -> None:
        for event in events:
            self.listener.observed(event)

    def act_on_requests(self) -> None:
        while self.requests:
            self.requests.pop(0)()
