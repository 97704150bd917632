"""What a search is asked to do."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

Method = Literal["gdas", "darts1", "darts2"]

# The two reduction cells, and a normal one.
MIN_CELLS = 3


def check_count(name: str, value: object, least: int = 1) -> None:
    if type(value) is not int or value < least:
        raise ValueError(f"{name} must be an int of at least {least}, got {value!r}")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The method, the size of the searched network, and the two optimizers.

    `method` is "gdas", "darts1" (first order) or "darts2" (second order).
    """

    method: Method = "gdas"
    epochs: int = 50
    cells: int = 8
    channels: int = 16
    nodes: int = 4
    lr: float = 0.025
    final_lr: float = 0.001
    momentum: float = 0.9
    weight_decay: float = 3e-4
    clip: float = 5.0
    alpha_lr: float = 3e-4
    alpha_decay: float = 1e-3
    tau: float = 10.0
    final_tau: float = 0.1

    def __post_init__(self) -> None:
        if self.method not in get_args(Method):
            raise ValueError(f"method must be one of {get_args(Method)}, got {self.method!r}")
        for name in ("epochs", "channels", "nodes"):
            check_count(name, getattr(self, name))
        check_count("cells", self.cells, MIN_CELLS)
        positive = ("lr", "clip", "alpha_lr", "tau", "final_tau")
        for name in (*positive, "final_lr", "momentum", "weight_decay", "alpha_decay"):
            value = getattr(self, name)
            finite = isinstance(value, int | float) and math.isfinite(value)
            if not finite or value < 0 or (value == 0 and name in positive):
                bound = "above 0" if name in positive else "of at least 0"
                raise ValueError(f"{name} must be a finite number {bound}, got {value!r}")
            # A NumPy float passes for a float here, but `weights_only=True` would refuse it in a checkpoint.
            object.__setattr__(self, name, float(value))
        if self.momentum >= 1:
            raise ValueError(f"momentum must be below 1, got {self.momentum!r}")

    @classmethod
    def published(cls, method: Method) -> "Settings":
        """The settings of the papers' searches on CIFAR-10."""
        return cls(method=method, epochs=250 if method == "gdas" else 50)


def lr_at(settings: Settings, epoch: int) -> float:
    share = (1 + math.cos(math.pi * epoch / settings.epochs)) / 2
    return settings.final_lr + share * (settings.lr - settings.final_lr)


def tau_at(settings: Settings, epoch: int) -> float:
    share = epoch / max(settings.epochs - 1, 1)
    return (1 - share) * settings.tau + share * settings.final_tau
