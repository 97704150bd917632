"""Tells the user what a missing private API costs."""

import sys
from contextlib import suppress

import torch

_said: set[str] = set()


def announce(api: str, loss: str) -> str:
    """Say it once in a process, however many watches start. Returns the words for the summary."""
    if loss not in _said and sys.stderr is not None:
        _said.add(loss)
        with suppress(OSError, ValueError):
            sys.stderr.write(f"gradsan: PyTorch {torch.__version__} lacks {api}; switched off: {loss}\n")
    return f"{loss} (PyTorch lacks {api})"
