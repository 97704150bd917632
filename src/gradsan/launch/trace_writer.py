"""The watched process's end of a trace: a file of JSON lines for each thread that trains."""

import json
import multiprocessing
import os
import time
from contextlib import suppress

import torch

from gradsan.compare.trace import Lane, Step
from gradsan.launch.sink import current_rank
from gradsan.probe.core import Probe
from gradsan.probe.record.trace_names import TraceNames
from gradsan.probe.sensors.trace import Tracer


class TraceWriter:
    """Each line is a `Lane` with one step, and with the places that are new."""

    def __init__(self, folder: str, probe: Probe) -> None:
        self._folder, self._names = folder, probe.part(TraceNames)
        self._first_seed = torch.initial_seed()
        # By process and thread: its file, its lane without steps, and how many places it has been given.
        self._lanes: dict[tuple[int, str], tuple[str, Lane, int]] = {}
        probe.add_sensors("trace")
        probe.part(Tracer).deliver = self._write

    def _write(self, thread: str, step: Step) -> None:
        key = os.getpid(), thread
        if key not in self._lanes:
            # The process group may be gone by the last step.
            rank = current_rank()
            process = multiprocessing.current_process().name * (rank is None)
            lane = Lane(rank, process, thread, str(torch.__version__), torch.initial_seed() != self._first_seed)
            self._lanes[key] = os.path.join(self._folder, f"{time.time_ns()}-{os.getpid()}.steps"), lane, 0
        path, lane, told = self._lanes[key]
        places = list(self._names.places.items())
        self._lanes[key] = path, lane, len(places)
        line = json.dumps(
            {**vars(lane), "places": dict(places[told:]), "steps": [step]}, default=_fields, check_circular=False
        )
        with suppress(OSError), open(path, "a", encoding="ascii") as file:
            file.write(line + "\n")


def _fields(record: object) -> dict[str, object]:
    """A sketch may have unpacked its numbers."""
    fields = vars(record)
    return {name: fields[name] for name in fields if name != "numbers"} if "numbers" in fields else fields
