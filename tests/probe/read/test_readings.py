"""Scalars are fetched only after the stream that computes them has done so."""

import torch

from gradsan.probe.read import readings
from gradsan.probe.read.readings import Readings
from gradsan.probe.state.threads import Threads


class OnCuda(torch.Tensor):
    is_cuda = True


class Stream:
    device = "cpu"

    def __init__(self, name, log):
        self.name, self.log = name, log

    def record_event(self, event):
        return self.name

    def wait_event(self, event):
        self.log.append(f"{self.name} waits for {event}")


def test_a_fetch_waits_for_the_stream_of_each_question(monkeypatch):
    log = []
    side, main = Stream("side", log), Stream("main", log)
    streams = iter([side, side])
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: next(streams, main))
    monkeypatch.setattr(readings, "fetch", lambda scalars: log.append("fetch") or [])
    queue = Readings(type("Unguarded", (), {"run": lambda *args: None}), Threads())
    for _ in range(2):
        queue.ask([None, torch.ones(()), torch.ones(()).as_subclass(OnCuda)], print)
    queue.wait()
    assert log == ["main waits for side", "fetch"]
