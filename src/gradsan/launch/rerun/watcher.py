"""Sets a process up for any rerun."""

import json
import os
import random
from collections.abc import Mapping
from typing import Any

import torch

from gradsan.launch.crashes import ProcessWatcher
from gradsan.launch.sink import SpoolSink
from gradsan.launch.views import mirror
from gradsan.probe.core import Probe
from gradsan.settings import Settings


class TrialWatcher(ProcessWatcher):
    def __init__(self, settings: Settings, sink: SpoolSink, environment: Mapping[str, str]) -> None:
        super().__init__(settings, sink)
        self._mirror = mirror.of_rerun(environment) if "GRADSAN_MIRROR" in environment else None
        self.trial = json.loads(environment["GRADSAN_TRIAL"])

    def start(self, *, whole_process: bool = False) -> None:
        super().start(whole_process=whole_process)
        assert self._monitor is not None
        probe = self._monitor.probe
        _seed(probe)
        if self._mirror is not None:
            _follow_saves(probe, self._mirror)
        self.prepare(probe)

    def prepare(self, probe: Probe) -> None:
        """Start what this kind of rerun needs."""


def _follow_saves(probe: Probe, files: mirror.Mirror) -> None:
    """These write in C++ or Rust, where a scratch copy would not learn that it has to replace a link."""

    def saving(keyword: str) -> Any:
        def save(original: Any, args: Any, kwargs: Any) -> Any:
            files.before_write(args[1] if len(args) > 1 else kwargs.get(keyword))
            return original(*args, **kwargs)

        return save

    for owner in (torch, torch.serialization, torch.jit.ScriptModule, vars(torch.jit)["RecursiveScriptModule"]):
        probe.patches.intercept(owner, "save", saving("f"))
    probe.patches.when_imported(
        "safetensors.torch",
        "safetensors",
        lambda module: probe.patches.intercept(module, "save_file", saving("filename")),
    )


def _seed(probe: Probe) -> None:
    """A program that seeds itself overrides this."""
    seed = int(os.environ.get("RANK", "0") or 0)
    random.seed(seed)
    torch.manual_seed(seed)
    probe.patches.when_imported("numpy.random", "seeding NumPy", lambda module: module.seed(seed))
