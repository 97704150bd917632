"""Follows DistributedDataParallel, whose errors name parameters only by number."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from gradsan.history.evidence import Replicated
from gradsan.history.failures import Failure
from gradsan.history.values import Stack
from gradsan.probe import private
from gradsan.probe.guard import Guard
from gradsan.probe.python.patches import Patches
from gradsan.probe.record.failures import Failures
from gradsan.probe.sensor import Sensor
from gradsan.probe.state.stacks import Stacks
from gradsan.probe.state.tensors import Tensors


@dataclass(eq=False)
class ReplicatedModels(Sensor):
    subject = "DistributedDataParallel"
    failures: Failures
    guard: Guard
    patches: Patches
    stacks: Stacks
    tensors: Tensors
    _built: weakref.WeakKeyDictionary[Any, Replicated] = field(default_factory=weakref.WeakKeyDictionary)
    _latest: weakref.ref[Any] | None = None

    def install(self) -> None:
        self.patches.intercept(torch.nn.parallel.DistributedDataParallel, private.REPLICA_ENTRY, self._enter)
        self.patches.intercept(torch.nn.parallel.DistributedDataParallel, "__init__", self._build)

    def _build(self, original: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        self.guard.run(self._remember, args[0])

    def _remember(self, model: Any) -> None:
        """Its numbers for the parameters are fixed now. Freezing or thawing some later does not change them."""
        self._built[model] = self._describe(model, self.stacks.here())

    def _describe(self, model: Any, built: Stack) -> Replicated:
        with private.without_overrides():
            return Replicated(tuple(map(self.tensors.leaf_of, private.replicated_parameters(model))), built)

    def _enter(self, original: Any, args: Any, kwargs: Any) -> Any:
        self._latest = weakref.ref(args[0])
        try:
            return original(*args, **kwargs)
        except RuntimeError as error:
            self.guard.run(self.failures.elsewhere, error)
            raise

    def failing(self, error: BaseException, failure: Failure) -> None:
        if (model := self._latest and self._latest()) is not None:
            failure.evidence.append(self._built.get(model) or self._describe(model, ()))
