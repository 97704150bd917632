"""Answers the rules' questions about what leaves hold now."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gradsan.history.values import Leaf
from gradsan.probe import private
from gradsan.probe.read.host import fetch
from gradsan.probe.read.summaries import measure, summarize
from gradsan.probe.state.tensors import values_of
from gradsan.probe.state.threads import Threads


@dataclass(eq=False)
class LiveLeaves:
    threads: Threads

    def gradient_sizes(self, leaves: Sequence[Leaf]) -> list[float | None]:
        """The largest magnitude in each `.grad`. None if there is no gradient, and NaN if it cannot be read."""
        with private.without_overrides():
            foreign = set(filter(self.threads.is_foreign, leaves))
            tensors = [None if leaf in foreign else leaf.tensor() for leaf in leaves]
            grads = [tensor.grad if tensor is not None and tensor.is_leaf else None for tensor in tensors]
        exist = (bool(x.contributions) if x in foreign else g is not None for x, g in zip(leaves, grads, strict=True))
        sizes = zip(summarize(grads, "largest"), exist, strict=True)
        return [each.largest if each else math.nan if exists else None for each, exists in sizes]

    def checksums(self, leaves: Sequence[Leaf]) -> list[int | None]:
        """Numbers that change when the leaves' values do. None where those cannot be read."""
        return self.checksums_for_later(leaves)()

    def checksums_for_later(self, leaves: Sequence[Leaf]) -> Callable[[], list[int | None]]:
        """Takes them now, and leaves them on the device until the result is called."""
        scalars = measure(map(values_of, leaves), "checksum")
        return lambda: fetch(scalars) if private.may_read_values() else [None] * len(scalars)

    def is_trainable(self, leaf: Leaf) -> bool:
        with private.without_overrides():
            return bool(getattr(leaf.tensor(), "requires_grad", False))
