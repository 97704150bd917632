"""Keeps the warnings that gradsan's own work causes out of the program's output."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def muted_warnings() -> Iterator[None]:
    """`warnings.catch_warnings` would make Python forget which warnings it has already shown."""
    filters: Any = warnings.filters
    entry = ("ignore", None, Warning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(entry)
