"""Sets a process up for a rerun."""

import json
import os
import random
from collections.abc import Mapping
from typing import Any

import torch

from gradsan.findings.model import Finding
from gradsan.launch.crashes import ProcessWatcher
from gradsan.launch.rerun.recorder import Recorder
from gradsan.launch.sink import SpoolSink
from gradsan.launch.views import mirror
from gradsan.probe import private
from gradsan.probe.core import Probe
from gradsan.probe.state.functions import Functions
from gradsan.probe.state.tensors import PLAIN, tensors_in
from gradsan.settings import Settings

# A proven error needs no more evidence than this many further steps can give.
_STEPS_AFTER_ERROR = 10
# Bounds a program whose optimizer never steps.
_PASSES_A_STEP = 64


class TrialWatcher(ProcessWatcher):
    def __init__(self, settings: Settings, sink: SpoolSink, environment: Mapping[str, str]) -> None:
        super().__init__(settings, sink)
        self._mirror = mirror.of_rerun(environment) if "GRADSAN_MIRROR" in environment else None
        self._trial = json.loads(environment["GRADSAN_TRIAL"])
        self._recorder: Recorder | None = None

    def start(self, *, whole_process: bool = False) -> None:
        super().start(whole_process=whole_process)
        assert self._monitor is not None
        probe = self._monitor.probe
        probe.add_sensors("gradients")
        self._monitor.detectors.add("recording for `fix`", self._new_recorder)
        _seed(probe)
        if self._mirror is not None:
            _follow_saves(probe, self._mirror)
        if self._trial["reference"]:
            _keep_saved_values(probe)

    def _new_recorder(self, context: Any) -> Recorder:
        most = _PASSES_A_STEP * (self.last_step or 0)
        self._recorder = Recorder(context, self._trial["folder"], most, self.request_end)
        return self._recorder

    def explained(self, error: BaseException, findings: list[Finding]) -> None:
        super().explained(error, findings)
        if self._recorder is not None:
            self._recorder.raised()

    def established(self, finding: Finding) -> None:
        if finding.severity == "error" and self._monitor is not None and self._trial["stops_early"]:
            soon = self._monitor.coverage.steps + _STEPS_AFTER_ERROR
            self.last_step = min(self.last_step or soon, soon)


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


def _keep_saved_values(probe: Probe) -> None:
    """Make this the reference run: backward reads copies of what forward saved, whatever is overwritten later."""

    def copied(tensor: Any) -> Any:
        with private.unobserved():
            return tensor.detach().clone()

    def apply(original: Any, args: Any, kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        with private.without_overrides():
            node = next((tensor.grad_fn for tensor in tensors_in((result,), 1) if tensor.requires_grad), None)
        if private.function_of(node) is args[0] and probe.part(Functions).describe(args[0]).is_user:
            vars(node).update({name: copied(held) for name, held in vars(node).items() if type(held) in PLAIN})
        return result

    hooks = torch.autograd.graph.saved_tensors_hooks(copied, lambda tensor: tensor)
    hooks.__enter__()
    probe.patches.on_undo(hooks.__exit__)
    probe.patches.intercept(torch.autograd.Function, "apply", apply)
