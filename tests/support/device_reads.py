"""Counts, on a CPU, what gradsan does that would make a device wait or would end up in a CUDA graph."""

import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

import gradsan
from gradsan.probe.read import host

_PACKAGE = str(Path(gradsan.__file__).parent)
# These only pass the program's own calls on.
_RELAYS = ("hooks/light.py", "hooks/mode.py", "python/patches.py")
_READS = {"item", "tolist", "numpy", "cpu", "equal", "allclose", "nonzero", "unique", "masked_select", "is_nonzero"}
_CONVERSIONS = ("__bool__", "__float__", "__int__", "__index__", "__complex__")
_FACTORIES = ("arange", "tensor", "as_tensor", "zeros", "ones", "full")
# These launch no kernel.
_QUESTIONS = {
    *("dim", "numel", "element_size", "stride", "storage_offset", "data_ptr", "detach", "is_inference"),
    *("is_floating_point", "is_complex", "is_conj", "is_neg", "is_contiguous", "untyped_storage"),
}


def _is_ours(frame):
    return frame.f_code.co_filename.startswith(_PACKAGE) and not frame.f_code.co_filename.endswith(_RELAYS)


def _place(frame, what):
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_code.co_name}:{what}"


def _has_hidden_read(index):
    """A mask has to be counted, and a single number is read."""
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, Tensor) and (part.dtype is torch.bool or not part.dim()) for part in parts)


class Meter:
    """Make it in a watched program, and call `take` after each step."""

    def __init__(self):
        self._reads, self.operations = Counter(), Counter()
        for name in _CONVERSIONS:
            self._patch(Tensor, name, lambda *args: True)
        self._patch(Tensor, "__getitem__", lambda tensor, index: _has_hidden_read(index))
        # Unless it is made where another tensor lies, it has to be copied there, which waits too.
        for name in _FACTORIES:
            self._patch(torch, name, lambda *args, device=None, **options: not isinstance(device, torch.device))
        sys.setprofile(self._notice)

    def _patch(self, owner, name, is_read):
        original = getattr(owner, name)

        def counted(*args, **kwargs):
            if _is_ours(frame := sys._getframe(1)) and is_read(*args, **kwargs):
                self._reads[_place(frame, name)] += 1
            return original(*args, **kwargs)

        setattr(owner, name, counted)

    def _notice(self, frame, event, function):
        if event == "c_call" and _is_ours(frame):
            name = function.__name__
            if isinstance(function.__self__, Tensor) or getattr(torch, name, None) is function:
                if name in _READS:
                    self._reads[_place(frame, name)] += 1
                if name not in _QUESTIONS and not name.startswith(("is_", "get_")):
                    self.operations[_place(frame, name)] += 1

    def take(self):
        """The reads since the last call."""
        reads, self._reads = self._reads, Counter()
        return dict(reads)


def pretend_device():
    """From now on gradsan treats each tensor as one on a device."""
    host.is_on_host = lambda tensor: False


@contextmanager
def capturing():
    """As inside `torch.cuda.graph`, as far as gradsan's check goes."""
    before = torch.cuda.is_initialized, torch.cuda.is_current_stream_capturing
    torch.cuda.is_initialized = torch.cuda.is_current_stream_capturing = lambda: _is_ours(sys._getframe(1))
    try:
        yield
    finally:
        torch.cuda.is_initialized, torch.cuda.is_current_stream_capturing = before
