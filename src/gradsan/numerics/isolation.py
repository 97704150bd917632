"""Keeps extra calls of the program's code from leaving a trace."""

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import torch

from gradsan.common.muting import muted_warnings


class _Muted:
    """Drops what this thread writes, and lets the program's other threads through."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._thread = stream, threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else int(self._stream.write(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def random_state_kept(devices: set[torch.device]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if numpy := sys.modules.get("numpy.random"):
            stack.callback(numpy.set_state, numpy.get_state(legacy=False))
        for device in devices - {torch.device("cpu")}:
            backend = torch.get_device_module(device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield


@contextmanager
def isolated(devices: set[torch.device]) -> Iterator[None]:
    """Restore the global random states afterwards. Meanwhile, drop output and warnings, and let autograd record."""
    with ExitStack() as stack:
        stack.enter_context(random_state_kept(devices))
        stack.enter_context(muted_warnings())
        muted: Any = _Muted(sys.stdout), _Muted(sys.stderr)
        stack.enter_context(redirect_stdout(muted[0]))
        stack.enter_context(redirect_stderr(muted[1]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        # Only the innermost pair runs, so these keep the program's own from being called.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor))
        yield
