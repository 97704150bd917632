"""A rerun for `gradsan fix`, which records each pass and may serve as the reference."""

from typing import Any

import torch

from gradsan.findings.model import Finding
from gradsan.launch.rerun.recorder import Recorder
from gradsan.launch.rerun.watcher import TrialWatcher
from gradsan.probe import private
from gradsan.probe.core import Probe
from gradsan.probe.state.functions import Functions
from gradsan.probe.state.tensors import PLAIN, tensors_in

# A proven error needs no more evidence than this many further steps can give.
_STEPS_AFTER_ERROR = 10
# Bounds a program whose optimizer never steps.
_PASSES_A_STEP = 64


class CheckingWatcher(TrialWatcher):
    _recorder: Recorder | None = None

    def prepare(self, probe: Probe) -> None:
        assert self._monitor is not None
        probe.add_sensors("gradients")
        self._monitor.detectors.add("recording for `fix`", self._new_recorder)
        if self.trial["reference"]:
            _keep_saved_values(probe)

    def _new_recorder(self, context: Any) -> Recorder:
        most = _PASSES_A_STEP * (self.last_step or 0)
        self._recorder = Recorder(context, self.trial["folder"], most, self.request_end)
        return self._recorder

    def explained(self, error: BaseException, findings: list[Finding]) -> None:
        super().explained(error, findings)
        if self._recorder is not None:
            self._recorder.raised()

    def established(self, finding: Finding) -> None:
        if finding.severity == "error" and self._monitor is not None and self.trial["stops_early"]:
            soon = self._monitor.coverage.steps + _STEPS_AFTER_ERROR
            self.last_step = min(self.last_step or soon, soon)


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
