"""Records the ways of making a tensor that a function mode does not see."""

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.variable import VariableMeta

from gradsan.history.values import Handle
from gradsan.probe.state.tensors import PLAIN
from gradsan.torchfacts.operators import Op

if TYPE_CHECKING:
    from gradsan.probe.core import Probe

_PARAMETER, _VARIABLE, _FROM_NUMPY = Op("Parameter"), Op("Variable"), Op("from_numpy")


class Births:
    def __init__(self, probe: "Probe") -> None:
        self._probe = probe
        self._count = 0

    def install(self) -> None:
        patches = self._probe.patches
        patches.intercept(torch.nn.Parameter, "__new__", self._parameter)
        patches.intercept(torch, "from_numpy", self._from_numpy)
        patches.replace(VariableMeta, "__call__", type.__call__)
        patches.intercept(VariableMeta, "__call__", self._variable)
        # `swap_tensors` refuses a tensor with weak references. Ours can stay: they only label it.
        patches.replace(torch.utils, "weakref", _WeakrefWithoutHandles())

    def _parameter(self, original: Any, args: Any, kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        self._probe.guarded(self._note, made, _PARAMETER, (*args[1:2], kwargs.get("data")))
        return made

    def _variable(self, original: Any, args: Any, kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        self._probe.guarded(self._note, made, _VARIABLE, (*args[1:2], kwargs.get("data")))
        return made

    def _from_numpy(self, original: Any, args: Any, kwargs: Any) -> Any:
        made = self._probe.relayed(original, args, kwargs)
        self._probe.guarded(self._note, made, _FROM_NUMPY, ())
        return made

    def _note(self, made: Any, op: Op, sources: Any) -> None:
        probe, tensors = self._probe, self._probe.tensors
        if not isinstance(made, torch.Tensor) or not (probe.is_close or op is _PARAMETER):
            return
        count = probe.stacks.count
        stack = probe.stacks.here()
        if not probe.is_close and probe.stacks.count != count:
            probe.listener.saw_news()
        value = tensors.note(made, op, stack, tensors.values_in(sources, stack))
        if op is _FROM_NUMPY:
            value.mark().shared_at = stack
        elif value.inputs and value.inputs[0].marks:
            value.mark().shared_at = value.inputs[0].marks.shared_at
        if value.tracked or (op is _PARAMETER and type(made) in PLAIN):
            value.leaf = tensors.leaf_of(made, stack)
            if op is _PARAMETER:
                self._count += 1
                value.leaf.number = self._count
                probe.gradients.derived(value.leaf, value.inputs)
            if not value.tracked:
                value.leaf.frozen_at = stack


class _WeakrefWithoutHandles:
    def __getattr__(self, name: str) -> Any:
        return getattr(weakref, name)

    @staticmethod
    def getweakrefs(thing: Any) -> list[Any]:
        return [reference for reference in weakref.getweakrefs(thing) if not isinstance(reference, Handle)]
