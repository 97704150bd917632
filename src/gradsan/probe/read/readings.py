"""Lets all sensors share one wait for the device."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from torch import Tensor

from gradsan.probe import private
from gradsan.probe.guard import Guard
from gradsan.probe.read.host import Streams, fetch
from gradsan.probe.state.threads import Threads

# CUDA sets 512 bytes aside for each.
_MOST_SCALARS = 50_000


@dataclass(slots=True)
class _Queue:
    scalars: list[Tensor | None] = field(default_factory=list)
    streams: Streams = field(default_factory=Streams)
    # For each question: how many of the scalars are its own, whom to answer, and with which other arguments.
    questions: list[tuple[int, Callable[..., None], tuple[Any, ...]]] = field(default_factory=list)


@dataclass(eq=False)
class Readings:
    guard: Guard
    threads: Threads
    # By process and thread. A forked child cannot use its parent's device, and only a leaf's thread may read `.grad`.
    _queues: dict[tuple[int, int], _Queue] = field(default_factory=dict)

    def ask(self, scalars: Sequence[Tensor | None], answer: Callable[..., None], *args: Any) -> None:
        """At the next wait, call `answer(*args, numbers)`. Answers come in the order of the questions.

        The scalars must be new tensors, which nothing writes to. The arguments must keep none of the program's alive.
        """
        queue = self._queues.setdefault((os.getpid(), self.threads.acting), _Queue())
        queue.scalars += scalars
        queue.streams.note(scalars)
        queue.questions.append((len(scalars), answer, args))
        if max(len(queue.scalars), len(queue.questions)) > _MOST_SCALARS:
            self.wait()

    def wait(self) -> None:
        """Answer this thread's questions. `hooks/waits.py` says when; a sensor calls it only after a fault."""
        self._answer((os.getpid(), self.threads.acting))

    def wait_for_all(self) -> None:
        """At the end of a run, answer those of the other threads too."""
        for key in list(self._queues):
            if key[0] == os.getpid():
                self._answer(key)

    def _answer(self, key: tuple[int, int]) -> None:
        if key in self._queues and private.may_read_values() and (queue := self._queues.pop(key, None)):
            queue.streams.join()
            numbers = iter(fetch(queue.scalars))
            for count, answer, args in queue.questions:
                self.guard.run(answer, *args, list(islice(numbers, count)))
