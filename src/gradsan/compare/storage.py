"""Reads and writes the trace file: JSON, compressed by gzip. Never imported inside the user's process."""

import gzip
import json
import math
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from gradsan.common.errors import InputError
from gradsan.compare.sketches import Sketch
from gradsan.compare.trace import FORMAT, Step, Trace
from gradsan.findings.storage import write_bytes

_GZIP = b"\x1f\x8b"


def write_trace(trace: Trace, path: Path) -> None:
    text = json.dumps(msgspec.to_builtins(trace), separators=(",", ":"))
    write_bytes(gzip.compress(text.encode(), mtime=0), path)


def read_trace(path: Path) -> Trace:
    try:
        packed = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not packed.startswith(_GZIP):
        how = "is empty" if not packed else "is not a gradsan trace, or its beginning is damaged"
        raise InputError(f"{path} {how}; `gradsan run --trace FILE` writes a trace")
    try:
        data = json.loads(gzip.decompress(packed))
    except EOFError:
        raise InputError(f"{path} is a damaged trace: it is cut short") from None
    except (OSError, zlib.error, ValueError, RecursionError) as error:
        raise InputError(f"{path} is a damaged trace: {error}") from None
    if not isinstance(data, dict) or data.get("kind") != Trace.kind or type(number := data.get("format")) is not int:
        raise InputError(f"{path} is not a gradsan trace")
    if number > FORMAT:
        raise InputError(f"{path} has trace format {number}, and this gradsan reads format {FORMAT}; upgrade gradsan")
    try:
        trace = msgspec.convert(data, Trace)
        for sketch in (each for lane in trace.lanes for step in lane.steps for each in _sketches(step)):
            if sketch and (min(sketch.shape, default=0) < 0 or not all(map(math.isfinite, sketch.numbers))):
                raise ValueError("a sketch has impossible numbers")
    except (msgspec.ValidationError, ValueError) as error:
        raise InputError(f"{path} is a damaged trace: {error}") from None
    return trace


def _sketches(step: Step) -> Iterator[Sketch | None]:
    yield from (*step.weights.values(), *step.gradients.values(), *step.updated.values())
    yield from (each for loss in step.losses for each in loss.values)
    yield from (
        each for call in step.calls for part in (call.batch, call.inputs, call.outputs) for each in part.values()
    )
