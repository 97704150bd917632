"""Knows the program's custom autograd Functions."""

import inspect
import weakref
from types import CodeType
from typing import Any

import torch

from gradsan.history.failures import Function
from gradsan.probe.state.stacks import Stacks


class Functions:
    def __init__(self, stacks: Stacks) -> None:
        self._stacks = stacks
        self._described: weakref.WeakKeyDictionary[type, Function] = weakref.WeakKeyDictionary()
        # An ordered set, newest last.
        self._differentiated: weakref.WeakKeyDictionary[type, None] = weakref.WeakKeyDictionary()

    def describe(self, kind: Any) -> Function:
        if kind not in self._described:
            forwards = [code for name in ("forward", "setup_context") if (code := _code_of(kind, name))]
            is_user = bool(forwards) and self._stacks.is_user(forwards[0].co_filename, kind.__module__)
            backward = _code_of(kind, "backward") or _code_of(kind, "vjp")
            self._described[kind] = Function(kind.__name__, forwards, backward, is_user)
        return self._described[kind]

    def note_backward(self, kind: Any) -> Function:
        self._differentiated.pop(kind, None)
        self._differentiated[kind] = None
        return self.describe(kind)

    def differentiated(self) -> list[Function]:
        """The Functions whose backward has run, newest first."""
        kinds = (kind() for kind in reversed(self._differentiated.keyrefs()))
        return [self.describe(kind) for kind in kinds if kind is not None]


def _code_of(kind: Any, name: str) -> CodeType | None:
    method = inspect.unwrap(getattr(kind, name))
    is_inherited = getattr(method, "__module__", "") == torch.autograd.Function.__module__
    return None if is_inherited else getattr(method, "__code__", None)
