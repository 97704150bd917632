"""Notices `w - lr * w.grad`, which makes a new tensor, and whether anything uses the result."""

from dataclasses import dataclass

from gradsan.history.evidence import OutOfPlaceUpdate, UpdateUsed
from gradsan.history.tracing import unaliased
from gradsan.history.values import FROM_GRADIENT, Mark, Value
from gradsan.probe.listener import Outlet
from gradsan.probe.sensor import Sensor
from gradsan.torchfacts.operators import Role

_STEPPING = frozenset({"add", "sub", "subtract", "addcdiv", "addcmul"})
_IS_UNUSED_UPDATE = Mark[bool]()


@dataclass(eq=False)
class OutOfPlaceUpdates(Sensor):
    outlet: Outlet

    def computed(self, value: Value) -> None:
        for source in filter(_IS_UNUSED_UPDATE.on, value.inputs):
            _IS_UNUSED_UPDATE.put(source, False)
            self.outlet.emit(UpdateUsed(source))
        leaf = unaliased(value.inputs[0]).leaf if value.op.name in _STEPPING and value.op.role is Role.COMPUTE else None
        if leaf is not None and any(map(FROM_GRADIENT.on, value.inputs[1:])):
            _IS_UNUSED_UPDATE.put(value, True)
            self.outlet.emit(OutOfPlaceUpdate(leaf, value))
