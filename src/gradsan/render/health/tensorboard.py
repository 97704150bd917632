"""Writes a run's health as TensorBoard scalars."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

from gradsan.common.errors import InputError
from gradsan.findings.health import MEASURES, Health


def prepare(folder: Path) -> None:
    """Fail now rather than after hours of training."""
    if find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs the tensorboard package: pip install tensorboard")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to the folder {folder}: {error.strerror}") from None


def write_events(health: Health | None, folder: Path) -> None:
    if health is None:
        return
    from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
    from tensorboard.summary.writer.event_file_writer import EventFileWriter  # type: ignore[import-untyped]

    prepare(folder)
    scalars = [(tag.encode(errors="backslashreplace").decode(), series) for tag, series in _scalars(health) if series]
    writer = EventFileWriter(str(folder), filename_suffix=".gradsan")
    for at, step in enumerate(health.steps):
        event = Event(wall_time=time.time(), step=step)
        for tag, series in scalars:
            if series[at] is not None:
                event.summary.value.add(tag=tag, simple_value=series[at])
        writer.add_event(event)
    writer.close()


def _scalars(health: Health) -> Iterator[tuple[str, Sequence[float | None]]]:
    """TensorBoard makes a section of what comes before the first slash."""
    for name, lines in (("loss", health.losses), ("learning_rate", health.learning_rates)):
        yield from ((f"gradsan/{name}" + f"/{key}" * (len(lines) > 1), series) for key, series in lines.items())
    for name in ("gradient_norm", "unclipped_norm", "loss_scale", "skipped"):
        yield f"gradsan/{name}", getattr(health, name)
    yield "gradsan/clipped", [bit / of if of else None for bit, of in zip(health.clipped, health.clips, strict=True)]
    for name in MEASURES:
        yield from ((f"gradsan.{name}/{each.name}", getattr(each, name)) for each in health.parameters)
