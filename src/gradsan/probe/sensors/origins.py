"""Tells parameters that were loaded, copied or computed from those that start random or constant."""

from dataclasses import dataclass
from itertools import islice

import torch

from gradsan.history.events import Write
from gradsan.history.evidence import Copied
from gradsan.history.tracing import ancestors
from gradsan.history.values import FROM_GRADIENT, Leaf, Value
from gradsan.probe.listener import Outlet
from gradsan.probe.sensor import Sensor
from gradsan.torchfacts.operators import DETACHING, UNSEEN

_FROM_DATA = frozenset({"tensor", "as_tensor", "asarray", "from_numpy", "frombuffer"})
_DRAWING = frozenset({"uniform_", "normal_", "kaiming_uniform_"})
_SOURCES_SEARCHED = 64
# A list this short in the source is a starting value, not data.
_SHORT_LITERAL = 4


@dataclass(eq=False)
class Origins(Sensor):
    outlet: Outlet

    def parameter_made(self, leaf: Leaf, sources: tuple[Value, ...]) -> None:
        for value in islice(ancestors(sources), _SOURCES_SEARCHED):
            if value.leaf is not None and value.leaf is not leaf:
                leaf.is_given = True
                self.outlet.emit(Copied(leaf, value.leaf))
            elif value.leaf is None and (value.op is UNSEEN or value.op.name in _FROM_DATA):
                tensor = leaf.tensor()
                leaf.is_given |= value.op is UNSEEN or tensor is None or tensor.numel() > _SHORT_LITERAL

    def written(self, write: Write, sources: tuple[Value, ...]) -> None:
        if (leaf := write.leaf) is None:
            return
        is_initialiser = write.caller and write.caller.code.co_filename == torch.nn.init.__file__
        # As after `nn.Parameter(torch.Tensor(3, 3))`, whose making looks like loading.
        if (
            not leaf.grad_clock
            and write.op in _DRAWING
            and all(each.op.name in DETACHING for each in write.aliases[:-1])
        ):
            leaf.is_given = False
        if not (leaf.grad_clock or leaf.made_step < write.step or is_initialiser):
            self.parameter_made(leaf, sources)
        if (write.op == "__setitem__" or leaf.contributions) and not any(map(FROM_GRADIENT.on, sources)):
            leaf.is_given = True
