"""Tells whether random numbers were drawn."""

from zlib import crc32

import torch

from gradsan.probe import private


def generator_states() -> int:
    """A checksum of PyTorch's default generators. It waits for no device, since their state is on the host."""
    with private.unobserved():
        words = torch.get_rng_state().view(torch.int64)
        # The first words count up and down as numbers are drawn, so their sum would stay.
        state = [*words[:4].tolist(), int(words.sum())]
        for generator in torch.cuda.default_generators if torch.cuda.is_initialized() else ():  # type: ignore[no-untyped-call]
            state += [generator.initial_seed(), generator.get_offset()]
        return crc32(str(state).encode())
