"""A rerun for `gradsan compare`, which ends once it is traced and may have its weights nudged."""

import weakref
from collections.abc import Mapping

import torch

from gradsan.history.values import Leaf
from gradsan.launch.rerun.watcher import TrialWatcher
from gradsan.launch.sink import SpoolSink
from gradsan.probe import private
from gradsan.probe.core import Probe
from gradsan.probe.sensors.trace import Tracer
from gradsan.probe.state.tensors import values_of
from gradsan.settings import Settings

# Bounds a program whose optimizer never steps.
_PASSES_A_STEP = 256


class TracingWatcher(TrialWatcher):
    def __init__(self, settings: Settings, sink: SpoolSink, environment: Mapping[str, str]) -> None:
        super().__init__(settings, sink, environment)
        self._nudged: weakref.WeakSet[Leaf] = weakref.WeakSet()

    def prepare(self, probe: Probe) -> None:
        tracer = probe.part(Tracer)
        tracer.finished, tracer.most_passes = self.request_end, _PASSES_A_STEP * self._settings.trace_steps
        if self.trial["nudge"]:
            tracer.prepare = self._nudge

    def _nudge(self, step: int, leaf: Leaf) -> bool:
        nudge, values = self.trial["nudge"], values_of(leaf)
        if step < nudge["step"] or leaf in self._nudged or values is None or not values.is_floating_point():
            return False
        self._nudged.add(leaf)
        # Any less would be rounded away.
        size = nudge["size"] * max(0.75 * torch.finfo(values.dtype).eps / abs(nudge["size"]), 1.0)
        with private.unobserved():
            # Replicas get the same signs, and the program's generators stay as they are.
            generator = torch.Generator(values.device).manual_seed(values.numel())
            signs = torch.empty_like(values).bernoulli_(generator=generator).mul_(2).sub_(1)
            # Elements that share memory must not be written to.
            if 0 not in values.stride():
                values.addcmul_(values.clone(), signs, value=size)
        return True
