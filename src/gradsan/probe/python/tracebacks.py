"""Keeps the program's tracebacks as they are under plain Python."""

import os
from collections.abc import Iterator
from types import TracebackType

# The function through which a call seems to come from the program's own line.
RELAY_NAME = "<gradsan relay>"
# That of the probe, the only part of gradsan that stands between the program and PyTorch.
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def _is_own(entry: TracebackType) -> bool:
    code = entry.tb_frame.f_code
    return code.co_name == RELAY_NAME or code.co_filename.startswith(_OWN_FOLDER)


def drop_own_frames(error: BaseException) -> None:
    """Cut gradsan's frames from a traceback. Follow it with a bare `raise`, which adds no frame again."""
    entry = error.__traceback__
    while entry is not None and _is_own(entry):
        entry = entry.tb_next
    error.__traceback__ = entry


def traceback_of(error: BaseException) -> list[TracebackType]:
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    """An exception and those that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def drop_detours(error: BaseException) -> None:
    """Remove the frames that a function mode adds, when PyTorch's functions go through `handle_torch_function`."""
    for link in chain_of(error):
        kept: list[TracebackType] = []
        entries = [entry for entry in traceback_of(link) if not _is_own(entry)]
        for entry, following in zip(entries, [*entries[1:], None], strict=False):
            is_detour = entry.tb_frame.f_code.co_name == "handle_torch_function" and len(kept) > 1
            if is_detour and (following is None or following.tb_frame.f_code.co_name != "__torch_function__"):
                kept.pop()
            else:
                kept.append(entry)
        for entry, following in zip(kept, [*kept[1:], None], strict=False):
            entry.tb_next = following
        link.__traceback__ = kept[0] if kept else None
