"""Notes where a rank's optimizers get their options and their state, in case those differ from another rank's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gradsan.history.log import History
from gradsan.history.ranks import Acted
from gradsan.history.values import Stack
from gradsan.probe.listener import Outlet
from gradsan.probe.record.taps import Taps
from gradsan.probe.sensor import Sensor
from gradsan.probe.state.tensors import groups_of
from gradsan.probe.state.tier import Tier


@dataclass(eq=False)
class RankOptions(Sensor):
    subject = "the optimizers of ranks"
    history: History
    outlet: Outlet
    taps: Taps
    tier: Tier

    def install(self) -> None:
        schedulers = torch.optim.lr_scheduler
        kinds = [kind for kind in vars(schedulers).values() if isinstance(kind, type) and "step" in vars(kind)]
        stepped = [(kind, "step") for kind in kinds if issubclass(kind, schedulers.LRScheduler)]
        self.taps.add(stepped, self._schedule)
        self.taps.add([(torch.optim.Optimizer, "load_state_dict")], self._load)
        self.taps.add([(torch.optim.Optimizer, "add_param_group")], self._build)

    def _schedule(self, name: str, stack: Stack, args: Any, kwargs: Any) -> None:
        if self.tier.is_close:
            self._tell("schedule", getattr(args[0], "optimizer", None), stack)

    def _load(self, name: str, stack: Stack, args: Any, kwargs: Any) -> None:
        self._tell("state", args[0], stack)

    def _build(self, name: str, stack: Stack, args: Any, kwargs: Any) -> Callable[[Any], None]:
        def built(_: Any) -> None:
            numbers = [each for group in groups_of(args[0])[-1:] for each in group.values() if type(each) is float]
            self._tell("optimizer", args[0], stack, " ".join(map(repr, numbers)))

        return built

    def _tell(self, kind: str, optimizer: Any, stack: Stack, detail: str = "") -> None:
        record = self.history.optimizers.get(id(optimizer))
        if record is not None and record.live() is optimizer:
            self.outlet.emit(Acted(kind, record.leaves, stack, detail))
