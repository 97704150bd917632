"""Turns live frames into sites, and knows which of them are the user's."""

import builtins
import os
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterable
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from itertools import islice
from types import FrameType, FunctionType
from typing import Any

from gradsan.history.sites import Site, Stack

_DEEPEST = 8
_MOST_SITES = 200_000
_RESUMABLE = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_NEVER_THE_USER = {"torch", "gradsan"}
_PYTHON_FOLDERS = tuple(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "scripts"))

# On one line, so that moving its first line moves its call.
_relay = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731
RELAY_NAME = "<gradsan relay>"


class _Memo(dict[Site, Stack]):
    """The stacks that end in one chain of callers. It rides in a frame's `f_trace`, since frames have no other slot."""

    __slots__ = ("outer",)

    def __init__(self, outer: Stack) -> None:
        self.outer = outer

    def __call__(self, *_: object) -> None:
        """Python calls this if the program starts tracing later."""


class Stacks:
    def __init__(self, included: Collection[str]) -> None:
        self._included = tuple(f"{name.replace('-', '_')}." for name in included)
        # Bytecode lies inside its code object, so the object's id plus an offset names one instruction.
        # Code objects themselves hash slowly, and compare equal across files.
        self.sites: dict[int, Site] = {}
        # A call's offset changes once Python has specialised it, but its place in the source does not.
        self._by_position: dict[object, Site] = {}
        # How many of the user's sites have been seen. It rises when the program runs new code.
        self.count = 0
        self._no_callers = _Memo(())
        self._memos: dict[Stack, _Memo] = {}
        self._registries: dict[str, dict[Any, Any]] = {}

    def site(self, frame: FrameType) -> Site:
        return self.sites.get(id(frame.f_code) + frame.f_lasti) or self._intern(frame, frame.f_lasti, frame.f_lineno)

    def _intern(self, frame: FrameType, offset: int, line: int | None) -> Site:
        if len(self.sites) > _MOST_SITES:
            self.sites.clear()
            self._by_position.clear()
            self._memos.clear()
        code = frame.f_code
        position = next(islice(code.co_positions(), max(offset, 0) // 2, None), None)
        key = id(code), position if position and None not in position else offset
        if key in self._by_position:
            site = self.sites[id(code) + offset] = self._by_position[key]
            return site
        module = str(frame.f_globals.get("__name__", ""))
        # A mode or subclass only passes its caller's call on.
        is_user = code.co_name not in {"__torch_function__", RELAY_NAME} and self.is_user(code.co_filename, module)
        self.count += is_user
        site = Site(code, offset, line or code.co_firstlineno, module.partition(".")[0], is_user)
        self.sites[id(code) + offset] = self._by_position[key] = site
        return site

    def is_user(self, path: str, module: str) -> bool:
        if f"{module}.".startswith(self._included):
            return True
        if module.partition(".")[0] in _NEVER_THE_USER:
            return False
        if path.startswith("<"):
            return module == "__main__"
        return _LIBRARY_FOLDERS.isdisjoint(path.split(os.sep)) and not path.startswith(_PYTHON_FOLDERS)

    def above(self, frame: FrameType | None) -> Stack:
        """The user's frames from this one outwards."""
        sites, start = self.sites, frame
        while frame is not None:
            site = sites.get(id(frame.f_code) + frame.f_lasti) or self.site(frame)
            if site.is_user:
                memo = frame.f_trace
                if type(memo) is not _Memo:
                    memo = self._memo_for(frame)
                return memo.get(site) or memo.setdefault(site, (site, *memo.outer)[:_DEEPEST])
            frame = frame.f_back
        return _best_of(map(self.site, _outwards(start)))

    def _memo_for(self, frame: FrameType) -> "_Memo":
        """A frame's callers stay put while it runs, so they are looked up once. That halves the cost of a call."""
        sites, pending, outer = self.sites, [frame], self._no_callers
        caller = frame.f_back
        while caller is not None:
            site = sites.get(id(caller.f_code) + caller.f_lasti) or self.site(caller)
            if site.is_user:
                pending.append(caller)
                if type(caller.f_trace) is _Memo or len(pending) > _DEEPEST:
                    outer = caller.f_trace if type(caller.f_trace) is _Memo else outer
                    break
            caller = caller.f_back
        memo, is_lasting = outer, caller is None or outer is not self._no_callers or type(caller.f_trace) is _Memo
        for at in reversed(range(len(pending))):
            each = pending[at]
            if type(each.f_trace) is not _Memo:
                # A generator is resumed by other callers, and a debugger needs the slot itself.
                is_lasting &= not each.f_code.co_flags & _RESUMABLE
                if is_lasting and each.f_trace is None and sys.gettrace() is None:
                    each.f_trace = memo
            if at:
                site = self.site(each)
                stack = memo.get(site) or memo.setdefault(site, (site, *memo.outer)[:_DEEPEST])
                known = self._memos.get(stack)
                memo = self._memos.setdefault(stack, _Memo(stack)) if known is None else known
        return memo

    def here(self) -> Stack:
        return self.above(sys._getframe(1))

    def of_error(self, error: BaseException, frame: FrameType | None = None) -> Stack:
        """The user's frames from the raising line outwards, through the traceback and then from `frame`."""
        sites, entry = [], error.__traceback__
        while entry is not None:
            known = self.sites.get(id(entry.tb_frame.f_code) + entry.tb_lasti)
            if entry.tb_frame.f_code.co_name != RELAY_NAME:
                sites.append(known or self._intern(entry.tb_frame, entry.tb_lasti, entry.tb_lineno))
            entry = entry.tb_next
        return _best_of([*reversed(sites), *map(self.site, _outwards(frame))])

    def relay_for(self, site: Site, frame: FrameType) -> Callable[..., Any]:
        code = _relay.__code__.replace(co_filename=site.code.co_filename, co_firstlineno=site.line, co_name=RELAY_NAME)
        # Not the caller's own globals: holding those would keep its tensors alive.
        shown = frame.f_globals.get("__warningregistry__") or self._registries.setdefault(site.code.co_filename, {})
        namespace = {"__name__": frame.f_globals.get("__name__", "<string>"), "__warningregistry__": shown}
        # PyTorch's C++ imports modules through the calling frame's builtins.
        site.relay = FunctionType(code, {**namespace, "__builtins__": builtins})
        return site.relay


def _outwards(frame: FrameType | None) -> Iterable[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _best_of(sites: Iterable[Site]) -> Stack:
    """The user's sites; failing that, those of the installed program; failing that, PyTorch's."""
    every = [site for site in sites if site.package != "gradsan" and site.code.co_name != RELAY_NAME]
    installed = [site for site in every if site.package != "torch" and site.package not in sys.stdlib_module_names]
    return tuple([site for site in every if site.is_user] or installed or every)[:_DEEPEST]
