"""Saves and restores every random generator that can steer a search."""

import random
import sys
from collections.abc import Iterable
from typing import Any

import torch


def loader_generators(loaders: Iterable[object]) -> list[torch.Generator]:
    """The generators that loaders shuffle with in place of the global one."""
    found = []
    for loader in loaders:
        samplers = [getattr(loader, name, None) for name in ("sampler", "batch_sampler")]
        # A batch sampler wraps the sampler that shuffles.
        for owner in (loader, *samplers, *(getattr(sampler, "sampler", None) for sampler in samplers)):
            generator = getattr(owner, "generator", None)
            if isinstance(generator, torch.Generator) and generator not in found:
                found.append(generator)
    return found


def capture(device: torch.device, generators: Iterable[torch.Generator] = ()) -> dict[str, Any]:
    """Only tensors and plain values, so that `weights_only=True` can load it."""
    state: dict[str, Any] = {
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "loaders": [generator.get_state() for generator in generators],
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    # Augmentations often draw from NumPy. A program that has not imported it cannot have seeded it.
    if numpy_random := sys.modules.get("numpy.random"):
        legacy = numpy_random.get_state()
        if isinstance(legacy, tuple):
            state["numpy"] = (legacy[0], legacy[1].tolist(), *legacy[2:])
    return state


def restore(state: dict[str, Any], device: torch.device, generators: Iterable[torch.Generator] = ()) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    for generator, saved in zip(generators, state["loaders"], strict=True):
        generator.set_state(saved)
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])
