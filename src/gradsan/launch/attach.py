"""Start a watcher in a process that has just imported torch."""

import json
from collections.abc import Mapping
from typing import Any

from gradsan.common import debug
from gradsan.launch.sink import SpoolSink
from gradsan.settings import Settings


def attach(environment: Mapping[str, str]) -> None:
    debug.start(environment)
    # Imported once the log is open, which then gets any failure.
    from gradsan.launch.crashes import ProcessWatcher

    fields: dict[str, Any] = json.loads(environment["GRADSAN_SETTINGS"])
    for name, value in fields.items():
        if isinstance(value, list):
            fields[name] = tuple(value)
    settings, sink = Settings(**fields), SpoolSink(environment["GRADSAN_SPOOL"])
    if "GRADSAN_TRIAL" in environment and settings.trace_steps:
        from gradsan.launch.rerun.tracing import TracingWatcher

        TracingWatcher(settings, sink, environment).start(whole_process=True)
    elif "GRADSAN_TRIAL" in environment:
        from gradsan.launch.rerun.checking import CheckingWatcher

        CheckingWatcher(settings, sink, environment).start(whole_process=True)
    else:
        ProcessWatcher(settings, sink).start(whole_process=True)
