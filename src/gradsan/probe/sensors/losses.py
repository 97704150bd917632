"""Sees `backward` refuse a loss of several values, which happens before the engine starts."""

from dataclasses import dataclass
from typing import Any

import torch

from gradsan.history.failures import Failure, Shapes
from gradsan.history.tracing import breadth_first
from gradsan.probe import private
from gradsan.probe.guard import Guard
from gradsan.probe.python.patches import Patches
from gradsan.probe.record.failures import Failures
from gradsan.probe.sensor import Sensor
from gradsan.torchfacts.errors import ErrorKind

_MOST_VALUES = 20_000


@dataclass(eq=False)
class Losses(Sensor):
    subject = "losses of several values"
    failures: Failures
    guard: Guard
    patches: Patches

    def install(self) -> None:
        self.patches.intercept(torch.autograd, "backward", self._backward)

    def _backward(self, original: Any, args: Any, kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except RuntimeError as error:
            if ErrorKind.NON_SCALAR_LOSS.search(str(error)):
                self.guard.run(self.failures.elsewhere, error, args[:1] or [kwargs.get("tensors")])
            raise

    def failing(self, error: BaseException, failure: Failure) -> None:
        if ErrorKind.NON_SCALAR_LOSS in failure.kinds:
            values = breadth_first((each.value for each in failure.operands), lambda value: value.inputs, _MOST_VALUES)
            with private.without_overrides():
                alive = [(value, tensor) for value in values if (tensor := value()) is not None]
                failure.evidence.append(Shapes({value: tuple(t.shape) for value, t in alive if not t.is_nested}))
