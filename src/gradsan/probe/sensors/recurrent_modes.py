"""Finds the `eval()` behind a recurrent layer whose backward cuDNN refuses."""

import weakref
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from gradsan.history.failures import Failure
from gradsan.history.log import History, Recent, drop_dead
from gradsan.history.tracing import ancestors
from gradsan.history.update_evidence import RecurrentInEval, Switch
from gradsan.history.values import Stack, Value
from gradsan.probe.record.taps import Taps
from gradsan.probe.sensor import Sensor
from gradsan.probe.state.modules import RunningModules
from gradsan.torchfacts.errors import ErrorKind
from gradsan.torchfacts.modes import RECURRENT

_MOST_CALLS = 64


@dataclass(eq=False)
class RecurrentModes(Sensor):
    subject = "recurrent layers in eval mode"
    watches = RECURRENT
    history: History
    modules: RunningModules
    taps: Taps
    # By the id of each recurrent layer, the switch that last took it out of training mode.
    _switched: dict[int, RecurrentInEval] = field(default_factory=dict)
    # The calls that made a graph in eval mode.
    _calls: Recent[RecurrentInEval] = field(default_factory=lambda: Recent(_MOST_CALLS))

    def install(self) -> None:
        self.taps.add([(torch.nn.Module, "train")], self._observe)

    def _observe(self, method: str, stack: Stack, args: Any, kwargs: Any) -> None:
        if args[1] if len(args) > 1 else kwargs.get("mode", True):
            return
        modules = list(torch.nn.Module.modules(args[0]))
        for layer in modules:
            if issubclass(type(layer), torch.nn.RNNBase) and layer.training:
                drop_dead(self._switched, lambda each: each.layer())
                is_whole = all(module.training for module in modules)
                switch = Switch(stack, weakref.ref(args[0]), self.history.step, is_whole)
                self._switched[id(layer)] = RecurrentInEval(switch, weakref.ref(layer), None)

    def called(self, name: str, value: Value, args: Any, kwargs: Any) -> None:
        if self._switched and value.tracked and (modules := self.modules.now()) and not modules[0].training:
            known = self._switched.get(id(modules[0]))
            if known is not None and known.layer() is modules[0]:
                self._calls.append(replace(known, call=value))

    def failing(self, error: BaseException, failure: Failure) -> None:
        if ErrorKind.RECURRENT_IN_EVAL in failure.kinds and failure.backward is not None:
            behind = set(ancestors(failure.backward.roots))
            # A call has several results, and the loss may use any of them.
            sequences = {value.first for value in behind if value.op.name in RECURRENT}
            seen = [each for each in self._calls if each.call is not None and each.call.first in sequences]
            # Backward runs the newest first.
            failure.evidence += seen[-1:] or self._likeliest(failure)

    def _likeliest(self, failure: Failure) -> list[RecurrentInEval]:
        """A layer that is still in eval mode. One whose weights are in the graph, unless all are frozen."""
        reached = {id(node.leaf.tensor()) for node in failure.graph if node.leaf is not None}
        trained, frozen = [], []
        for each in self._switched.values():
            if (layer := each.layer()) is not None and not layer.training:
                weights = list(torch.nn.Module.parameters(layer))
                if not reached.isdisjoint(map(id, weights)):
                    trained.append(each)
                elif not any(weight.requires_grad for weight in weights):
                    frozen.append(each)
        return sorted(trained or frozen, key=lambda each: each.switch.step)[-1:]
