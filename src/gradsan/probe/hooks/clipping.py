"""Runs `clip_grad_norm_` unwatched and tells the sensors once, which saves six recorded calls for each parameter."""

import sys
from dataclasses import dataclass
from types import GeneratorType
from typing import Any

import torch

from gradsan.history.values import FROM_GRADIENT
from gradsan.probe.hooks.mode import Modes
from gradsan.probe.part import Part
from gradsan.probe.state.tensors import PLAIN
from gradsan.torchfacts.operators import Op

_CLIP = Op("clip_grad_norm_")


@dataclass(eq=False)
class Clipping(Part):
    """A program that imported the function before watching began has its calls recorded one by one instead."""

    subject = "gradient clipping"
    modes: Modes

    def install(self) -> None:
        self.patches.intercept(torch.nn.utils, _CLIP.name, self._clip)

    def _clip(self, original: Any, args: Any, kwargs: Any) -> Any:
        frame = sys._getframe(1).f_back
        if not (self.tier.is_close and args and type(args[0]) in {list, tuple, GeneratorType}):
            return self.stacks.call_from(frame, original, args, kwargs)
        parameters = list(args[0])
        # PyTorch warns of an empty generator, and of nothing else that is empty.
        args = (each for each in parameters) if type(args[0]) is GeneratorType else args[0], *args[1:]
        if not self.guard.run(_are_ordinary, parameters):
            return self.stacks.call_from(frame, original, args, kwargs)
        mode = self.modes.current
        mode.pause()
        try:
            norm = self.stacks.call_from(frame, original, args, kwargs)
            self.guard.run(self._clipped, parameters, norm)
        finally:
            mode.resume()
        return norm

    def _clipped(self, parameters: list[Any], norm: Any) -> None:
        FROM_GRADIENT.put(self.tensors.note(norm, _CLIP, self.stacks.here(), ()), True)
        self.sensors.grads_clipped(list(filter(None, map(self.tensors.known_leaf, parameters))))


def _are_ordinary(parameters: list[Any]) -> bool:
    """A gradient with a graph of its own may have been saved for backward, so a write to it must be recorded."""
    return all(
        type(each) in PLAIN and each.is_leaf and not getattr(each.grad, "requires_grad", False) for each in parameters
    )
