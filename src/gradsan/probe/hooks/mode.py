"""The function mode that sees each PyTorch call of one thread."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode, handle_torch_function

from gradsan.history.stacks import Stack
from gradsan.probe import private
from gradsan.probe.private import next_sequence
from gradsan.probe.python.tracebacks import drop_own_frames
from gradsan.probe.record.ops import classify
from gradsan.torchfacts.operators import WRITING_KEYWORDS, Op, Role

if TYPE_CHECKING:
    from gradsan.probe.core import Probe

_DETOUR = handle_torch_function.__code__
_MOST_OPS = 20_000
_ops: dict[Any, Op] = {}
_getframe = sys._getframe
_IGNORE, _WRITE, _PROPERTY = Role.IGNORE, Role.WRITE, Role.PROPERTY


class Mode(TorchFunctionMode):
    def __init__(self, probe: "Probe") -> None:
        super().__init__()
        self.probe = probe
        # PyTorch takes a mode off the stack while it handles a call, and puts it back itself.
        self.is_handling = False
        # How many blocks are running that the mode must stay out of.
        self.pauses = 0
        self.grad_switched_off: Stack = ()
        # The program's frame, while a wrapper of the light tier stands between it and the call.
        self.caller: Any = None
        # Whether it is on the stack, not counting the time in which it handles a call.
        self._is_on = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs is None:
            kwargs = {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        probe = self.probe
        op = frame = pending = None
        call = _call
        if probe.is_close:
            try:
                op = _ops.get(func) or _remember(func)
                frame = self.caller or _getframe().f_back
                if frame is not None and frame.f_code is _DETOUR:
                    frame = frame.f_back and frame.f_back.f_back
                if frame is not None:
                    stacks = probe.stacks
                    entry = stacks.entries.get(id(frame.f_code) + frame.f_lasti) or stacks.entry(frame)
                    call = entry.relay or stacks.relay_for(entry, frame)
                role = op.role
                if role is _WRITE or role is _PROPERTY or (kwargs and not WRITING_KEYWORDS.isdisjoint(kwargs)):
                    pending = probe.writes.before(op, func, args, kwargs, frame)
            except Exception as fault:
                probe.give_up("recording calls", fault)
        first = next_sequence()
        was_handling, self.is_handling = self.is_handling, True
        try:
            result = call(func, args, kwargs)
        except BaseException as error:
            probe.guarded(probe.failures.in_call, error, args, kwargs, pending, frame)
            drop_own_frames(error)
            raise
        finally:
            self.is_handling = was_handling
        if op is not None and op.role is not _IGNORE and probe.is_close:
            try:
                if op.role is _PROPERTY:
                    probe.properties.after(self, op, args, kwargs, result, pending, frame)
                elif pending:
                    probe.writes.after(self, op, args, kwargs, pending, first)
                else:
                    probe.calls.after(self, op, args, kwargs, result, first, frame)
            except Exception as fault:
                probe.give_up("recording calls", fault)
        return result

    def sync(self) -> None:
        """Put the mode on this thread's stack or take it off, as the probe now wants it."""
        is_wanted = self.probe.is_close and not self.pauses
        if self.is_handling or not (self._is_on or is_wanted):
            return
        if is_wanted and not private.mode_count():
            self._is_on = True
            private.push_mode(self)
            return
        if not is_wanted and private.mode_count() == 1 and private.mode_at(0) is self:
            self._is_on = False
            private.pop_mode()
            return
        modes = private.mode_stack()
        others = [mode for mode in modes if mode is not self]
        self._is_on = is_wanted
        if is_wanted != (len(others) < len(modes)):
            # Below the program's modes, which pop by position; above `torch.device`, which insists on the bottom.
            at = int(bool(others) and type(others[0]).__name__ == "DeviceContext")
            private.set_mode_stack([*others[:at], self, *others[at:]] if is_wanted else others)

    def pause(self) -> None:
        self.pauses += 1
        self.sync()

    def resume(self) -> None:
        self.pauses -= 1
        self.sync()

    @contextmanager
    def reentered(self) -> Iterator[None]:
        """See the program's own code again, inside a call that the mode stays out of."""
        before = self.pauses, self.is_handling, self._is_on
        self.pauses, self.is_handling = 0, False
        self.sync()
        try:
            yield
        finally:
            self.pause()
            self.pauses, self.is_handling, self._is_on = before


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _remember(function: Any) -> Op:
    if len(_ops) > _MOST_OPS:
        _ops.clear()
    op = classify(function)
    # A closure of the program's may hold its tensors.
    if getattr(function, "__closure__", None) is None or (function.__module__ or "").startswith("torch"):
        _ops[function] = op
    return op
