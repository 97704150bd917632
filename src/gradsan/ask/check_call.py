"""Turns a function or module and its arguments into a function of a flat list of named tensors."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradsan.ask.check_state import ModuleStates
from gradsan.numerics.subject import is_continuous


def mapped(value: Any, name: str, change: Callable[[Tensor, str], Any]) -> Any:
    """A copy of nested containers, with each tensor changed. `change` is also told the way to the tensor."""
    if isinstance(value, Tensor):
        return change(value, name)
    if isinstance(value, tuple | list):
        items = [mapped(item, f"{name}[{at}]", change) for at, item in enumerate(value)]
        if isinstance(value, tuple) and all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, MutableMapping):
        entries = value.copy() if isinstance(value, dict) and type(value) is dict else copy.copy(value)
        for key, item in value.items():
            entries[key] = mapped(item, f"{name}[{key!r}]", change)
        return entries
    if dataclasses.is_dataclass(value) and not isinstance(value, type | nn.Module):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            item = mapped(getattr(value, field.name, None), f"{name}.{field.name}", change)
            object.__setattr__(record, field.name, item)
        return record
    return value


class _Holder(nn.Module):
    """Lets `functional_call` reach any method of a module."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.held, self._function = module, (function,)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function[0](*args, **kwargs)


class Call:
    def __init__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], states: ModuleStates) -> None:
        if isinstance(function, torch.autograd.Function):
            function = type(function)
        if isinstance(function, type) and issubclass(function, torch.autograd.Function):
            function = function.apply
        if isinstance(function, type) and issubclass(function, nn.Module):
            raise TypeError(f"check() needs an instance of `{function.__name__}`, not the class")
        if not callable(function):
            raise TypeError(f"check() needs a function, a Function or a module first, not {type(function).__name__}")
        owner = getattr(function, "__self__", function)
        self._function, self._states = function, states
        self.title, names = _describe(function, owner, len(args))
        self._arguments = list(zip(names, args, strict=True)), dict(kwargs)
        self.tensors: list[Tensor] = []
        self.names: list[str] = []
        # By the original's id. A tensor that is passed twice stays one tensor.
        self._slots: dict[int, int] = {}
        self.varied: list[int] = []
        self._filled(self._add)
        if not self.varied:
            self.varied = [at for at, tensor in enumerate(self.tensors) if is_continuous(tensor) and tensor.numel()]
        self.argument_count = len(self.tensors)
        self._holder: _Holder | None = None
        self._members: dict[str, int] = {}
        # TorchScript's parameters cannot be swapped for copies.
        self.is_scripted = isinstance(owner, torch.jit.ScriptModule)
        if isinstance(owner, nn.Module):
            states.remember(owner)
            if not self.is_scripted:
                self._add_members(owner)
        if not self.varied:
            raise ValueError(f"nothing to check: `{self.title}` was given no floating-point or complex tensor")

    def _add(self, tensor: Tensor, name: str) -> Tensor:
        if tensor.is_meta:
            raise ValueError(f"`{name}` is on the meta device, and has no values to check with")
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            if tensor.requires_grad:
                raise TypeError(f"`{name}` is not a dense tensor: build it from one inside the function")
        elif id(tensor) not in self._slots:
            self._slots[id(tensor)] = len(self.tensors)
            if tensor.requires_grad and tensor.numel():
                self.varied.append(len(self.tensors))
            self.tensors.append(tensor.detach().clone())
            self.names.append(name)
        return tensor

    def _add_members(self, module: nn.Module) -> None:
        self._holder = _Holder(module, self._function)
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            self._add(tensor, name)
            if id(tensor) in self._slots:
                self._members[f"held.{name}"] = self._slots[id(tensor)]

    def _filled(self, change: Callable[[Tensor, str], Any]) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = self._arguments
        return [mapped(each, name, change) for name, each in args], {k: mapped(v, k, change) for k, v in kwargs.items()}

    def outputs(self, *tensors: Tensor) -> dict[str, Tensor]:
        """The floating-point and complex results, by name."""
        self._states.restore()
        args, kwargs = self._filled(lambda x, _: tensors[self._slots[id(x)]] if id(x) in self._slots else x)
        if self._holder is None:
            result = self._function(*args, **kwargs)
        else:
            members = {name: tensors[at] for name, at in self._members.items()}
            result = torch.func.functional_call(self._holder, members, tuple(args), kwargs)
        found: dict[str, Tensor] = {}
        mapped(result, "output", lambda tensor, name: found.setdefault(name, tensor))
        return {name: tensor for name, tensor in found.items() if is_continuous(tensor)}


def _describe(function: Any, owner: Any, count: int) -> tuple[str, list[str]]:
    """What to call the function, and each of its positional arguments."""
    title, skipped = getattr(function, "__name__", type(function).__name__), 0
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) and title == "apply":
        # With `setup_context`, forward takes no ctx.
        skipped = owner.setup_context is torch.autograd.Function.setup_context
        title, function = owner.__name__, owner.forward
    elif isinstance(function, nn.Module):
        function = function.forward
    try:
        parameters = list(inspect.signature(function).parameters.values())[skipped:]
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return title, [names[at] if at < len(names) else f"inputs[{at}]" for at in range(count)]
