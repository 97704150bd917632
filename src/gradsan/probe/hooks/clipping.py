"""Runs PyTorch's clipping unwatched and tells the sensors once, which saves six recorded calls for each parameter."""

import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType, GeneratorType
from typing import Any, Literal

import torch

from gradsan.history.events import Clip
from gradsan.history.values import FROM_GRADIENT, Stack
from gradsan.probe import private
from gradsan.probe.hooks.mode import Modes
from gradsan.probe.part import Part
from gradsan.probe.state.tensors import PLAIN
from gradsan.torchfacts.operators import Op

_NORM = Op("clip_grad_norm_")
_WITH_NORM = "clip_grads_with_norm_"
# Each function, and its name for the threshold.
_THRESHOLDS = {_NORM.name: "max_norm", _WITH_NORM: "max_norm", "clip_grad_value_": "clip_value"}
_MOST_SITES = 256


@dataclass(eq=False)
class Clipping(Part):
    """A program that imported the function before watching began has its calls recorded one by one instead."""

    subject = "gradient clipping"
    modes: Modes
    # The last iterator that each call has used up. It is empty, so it keeps nothing alive.
    _spent: dict[Stack, Any] = field(default_factory=dict)

    def install(self) -> None:
        private.keep_from_compiler(self._run, callees_too=False)
        for module in (torch.nn.utils, torch.nn.utils.clip_grad):
            for name in _THRESHOLDS.keys() & vars(module):
                self.patches.intercept(module, name, self._clip)

    def _clip(self, original: Any, args: Any, kwargs: Any) -> Any:
        norm = self._run(original, args, kwargs, sys._getframe(1).f_back)
        self.guard.run(self._tell_limit, original, args, kwargs, norm)
        return norm

    def _tell_limit(self, original: Any, args: Any, kwargs: Any, norm: Any) -> None:
        if _name(original) == _WITH_NORM:
            norm = args[2] if len(args) > 2 else kwargs["total_norm"]
        # An infinite limit only measures the norm.
        if (limit := _limit(original, args, kwargs)) < math.inf:
            self.sensors.clipped_at(limit, norm)

    def _run(self, original: Any, args: Any, kwargs: Any, frame: FrameType | None) -> Any:
        count = self.stacks.count
        stack = self.stacks.above(frame)
        if self.stacks.count != count:
            self.outlet.look_closer()
        given = args[0] if args else kwargs.get("parameters")
        if not (self.tier.is_close and isinstance(given, Iterable)):
            return self.stacks.call_from(frame, original, args, kwargs)
        is_generator = type(given) is GeneratorType
        was_spent = given.gi_frame is None if isinstance(given, GeneratorType) else self._spent.get(stack) is given
        parameters = [given] if isinstance(given, torch.Tensor) else list(given)
        if isinstance(given, Iterator) and len(self._spent) < _MOST_SITES:
            self._spent[stack] = given
        self.guard.run(self._announce, _name(original), stack, parameters, _limit(original, args, kwargs), was_spent)
        # PyTorch warns of an empty generator, and of nothing else that is empty.
        given = (each for each in parameters) if is_generator else parameters
        args, kwargs = ((given, *args[1:]), kwargs) if args else (args, {**kwargs, "parameters": given})
        if not self.guard.run(_are_ordinary, parameters):
            return self.stacks.call_from(frame, original, args, kwargs)
        mode = self.modes.current
        mode.pause()
        try:
            norm = self.stacks.call_from(frame, original, args, kwargs)
            self.guard.run(self._clipped, parameters, norm, stack)
        finally:
            mode.resume()
        return norm

    def _announce(self, name: str, stack: Stack, parameters: list[Any], limit: float, was_spent: bool) -> None:
        leaves = tuple(filter(None, map(self.tensors.known_leaf, parameters)))
        lacks: Literal["", "spent iterator", "no parameters"] = "spent iterator" if was_spent and not parameters else ""
        if parameters and not leaves and all(map(_cannot_have_gradient, parameters)):
            lacks = "no parameters"
        self.sensors.clipping(Clip(name, stack, leaves, limit, self.history.tick(), self.history.step, lacks))

    def _clipped(self, parameters: list[Any], norm: Any, stack: Stack) -> None:
        if norm is not None:
            FROM_GRADIENT.put(self.tensors.note(norm, _NORM, stack, ()), True)
        self.sensors.grads_clipped(list(filter(None, map(self.tensors.known_leaf, parameters))))


def _name(function: Any) -> str:
    return str(function.__name__.removeprefix("_"))


def _limit(function: Any, args: Any, kwargs: Any) -> float:
    threshold = args[1] if len(args) > 1 else kwargs.get(_THRESHOLDS[_name(function)])
    return float(threshold) if isinstance(threshold, int | float) else math.nan


def _cannot_have_gradient(tensor: Any) -> bool:
    """As with the gradients themselves, or the values of a `state_dict`."""
    return type(tensor) is torch.Tensor and not tensor.requires_grad and tensor.grad is None


def _are_ordinary(parameters: list[Any]) -> bool:
    """A gradient with a graph of its own may have been saved for backward, so a write to it must be recorded."""
    return all(
        type(each) in PLAIN and each.is_leaf and not getattr(each.grad, "requires_grad", False) for each in parameters
    )
