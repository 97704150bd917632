"""Records the ways of making a tensor that a function mode does not see."""

import sys
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from gradsan.history.values import Handle
from gradsan.probe import private
from gradsan.probe.part import Part
from gradsan.probe.state.tensors import PLAIN
from gradsan.torchfacts.operators import Op

_PARAMETER, _VARIABLE, _FROM_NUMPY = Op("Parameter"), Op("Variable"), Op("from_numpy")


@dataclass(eq=False)
class Constructors(Part):
    subject = "new parameters"
    _count: int = 0

    def install(self) -> None:
        self.patches.intercept(torch.nn.Parameter, "__new__", self._wrap)
        self.patches.intercept(torch, "from_numpy", self._from_numpy)
        # `swap_tensors` refuses a tensor with weak references. Ours can stay: they only label it.
        self.patches.replace(torch.utils, "weakref", _WeakrefWithoutHandles())
        self.guard.install("`Variable(...)`", self._install_variable)

    def _install_variable(self) -> None:
        kind = private.resolve(private.VARIABLE_TYPE)
        self.patches.replace(kind, "__call__", type.__call__)
        self.patches.intercept(kind, "__call__", self._wrap)

    def _wrap(self, original: Any, args: Any, kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        op = _PARAMETER if issubclass(args[0], torch.nn.Parameter) else _VARIABLE
        self.guard.run(self._note, made, op, (*args[1:2], kwargs.get("data")))
        return made

    def _from_numpy(self, original: Any, args: Any, kwargs: Any) -> Any:
        made = self.stacks.call_from(sys._getframe(1).f_back, original, args, kwargs)
        self.guard.run(self._note, made, _FROM_NUMPY, ())
        return made

    def _note(self, made: Any, op: Op, sources: Any) -> None:
        if not isinstance(made, torch.Tensor) or not (self.tier.is_close or op is _PARAMETER):
            return
        count, stack = self.stacks.count, self.stacks.here()
        if not self.tier.is_close and self.stacks.count != count:
            self.outlet.look_closer()
        value = self.tensors.note(made, op, stack, self.tensors.values_in(sources, stack))
        if op is _FROM_NUMPY:
            self.sensors.shared_with_array(value)
        elif value.inputs:
            value.share_memory_with(value.inputs[0])
        if value.tracked or (op is _PARAMETER and type(made) in PLAIN):
            value.leaf = self.tensors.leaf_of(made, stack)
            if op is _PARAMETER:
                self._count += 1
                value.leaf.number = self._count
                self.sensors.parameter_made(value.leaf, value.inputs)
            if not value.tracked:
                value.leaf.frozen_by = value


class _WeakrefWithoutHandles:
    def __getattr__(self, name: str) -> Any:
        return getattr(weakref, name)

    @staticmethod
    def getweakrefs(thing: Any) -> list[Any]:
        return [reference for reference in weakref.getweakrefs(thing) if not isinstance(reference, Handle)]
