"""Tells whether random numbers were drawn."""

import ctypes
from zlib import crc32

import torch

# The seed, the position, and the first word of the state, which changes whenever the position starts over.
_TELLING_BYTES = 32


def generator_states() -> int:
    """A checksum of PyTorch's default generators. It waits for no device, and expects overrides to be off."""
    state = torch.default_generator.get_state()
    checksum = crc32(ctypes.string_at(state.data_ptr(), min(state.numel(), _TELLING_BYTES)))
    for generator in torch.cuda.default_generators if torch.cuda.is_initialized() else ():  # type: ignore[no-untyped-call]
        checksum = crc32(f"{generator.initial_seed()} {generator.get_offset()}".encode(), checksum)
    return checksum
