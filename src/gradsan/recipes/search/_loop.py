"""The search loop: a step for the tables on validation data, then a step for the weights on training data."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import _checkpoint, _randomness
from ._genotype import Genotype
from ._networks import SearchNetwork, split_parameters
from ._settings import lr_at, tau_at
from ._unrolled import Batch, Loss, unrolled_gradient

ALPHA_BETAS = (0.5, 0.999)


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """A finished epoch, counted from 1. The losses are means over its steps."""

    number: int
    train_loss: float
    valid_loss: float
    genotype: Genotype


def run_search(
    network: SearchNetwork,
    train: Iterable[Any],
    valid: Iterable[Any],
    *,
    loss: Loss = nn.functional.cross_entropy,
    checkpoint: str | os.PathLike[str] | None = None,
    on_epoch: Callable[[Epoch], object] | None = None,
) -> Genotype:
    """Trains `network` in place, its weights on `train` and its tables on `valid`, and returns the cells found.

    The loaders yield `(images, targets)`, which are moved to the network's device and dtype. An epoch is one pass over
    `train`; `valid` starts again when it runs out. `checkpoint` is written after each epoch, and resumed if it exists.
    """
    if not isinstance(network, SearchNetwork):
        raise ValueError(f"network must be a SearchNetwork, got a {type(network).__name__}")
    for name, loader in (("train", train), ("valid", valid)):
        if isinstance(loader, Iterator) or not isinstance(loader, Iterable):
            raise ValueError(f"{name} is read once an epoch: pass a DataLoader or a list, not {type(loader).__name__}")
        if checkpoint is not None and getattr(loader, "persistent_workers", False):
            warnings.warn(
                f"{name} has persistent workers, whose random state cannot be saved: a resumed search will differ "
                "from an unbroken one",
                stacklevel=2,
            )

    trainer = Trainer(network, train, valid, loss)
    path = None if checkpoint is None else Path(checkpoint)
    if path is not None:
        if path.is_file():
            trainer.load(path)
        if trainer.epoch < network.settings.epochs:
            _checkpoint.prepare(path)

    while trainer.epoch < network.settings.epochs:
        report = trainer.run_epoch()
        if path is not None:
            trainer.save(path)
        if on_epoch is not None:
            # The checkpoint does not hold the callback's random draws, so they must not steer the search.
            state = _randomness.capture(trainer.device, trainer.generators)
            on_epoch(report)
            _randomness.restore(state, trainer.device, trainer.generators)
    return network.genotype()


class Trainer:
    def __init__(self, network: SearchNetwork, train: Iterable[Any], valid: Iterable[Any], loss: Loss) -> None:
        self.network = network
        self.loaders = {"train": train, "valid": valid}
        self.loss = loss
        self.epoch = 0
        self.generators = _randomness.loader_generators(self.loaders.values())
        weights, self.tables = split_parameters(network)
        self.weights = list(weights.values())
        self.device, self.dtype = self.tables[0].device, self.tables[0].dtype
        if self.dtype == torch.float16:
            raise ValueError("Adam's second moment underflows in float16: search in bfloat16, float32 or float64")
        settings = network.settings
        self.sgd = torch.optim.SGD(self.weights, settings.lr, settings.momentum, weight_decay=settings.weight_decay)
        self.adam = torch.optim.Adam(self.tables, settings.alpha_lr, ALPHA_BETAS, weight_decay=settings.alpha_decay)

    def run_epoch(self) -> Epoch:
        settings = self.network.settings
        self.network.train()
        # Both schedules are functions of the epoch, so a checkpoint needs no scheduler state.
        self.network.tau.fill_(tau_at(settings, self.epoch))
        self.sgd.param_groups[0]["lr"] = lr_at(settings, self.epoch)
        losses = [
            (self._step_tables(train, valid), self._step_weights(train))
            for train, valid in zip(self._batches("train"), self._endless("valid"), strict=False)
        ]
        valid_loss, train_loss = (sum(column) / len(losses) for column in zip(*losses, strict=True))
        self.epoch += 1
        return Epoch(number=self.epoch, train_loss=train_loss, valid_loss=valid_loss, genotype=self.network.genotype())

    def _step_tables(self, train: Batch, valid: Batch) -> float:
        self.adam.zero_grad()
        if self.network.settings.method == "darts2":
            value, gradients = unrolled_gradient(self.network, self.sgd, self.loss, train, valid)
            for table, gradient in zip(self.tables, gradients, strict=True):
                table.grad = gradient
        else:
            value = self._backward(valid, self.tables)
        number = self._finite("validation loss", value)
        self.adam.step()
        return number

    def _step_weights(self, train: Batch) -> float:
        # Gradients go back to None, so that SGD leaves alone the candidates that GDAS did not draw.
        self.sgd.zero_grad()
        number = self._finite("training loss", self._backward(train, self.weights))
        self._finite("gradient", nn.utils.clip_grad_norm_(self.weights, self.network.settings.clip))
        self.sgd.step()
        return number

    def _backward(self, batch: Batch, inputs: list[Tensor]) -> Tensor:
        value = self.loss(self.network(batch[0]), batch[1])
        # Naming the inputs keeps each loss's gradient out of the other optimizer's parameters.
        torch.autograd.backward(value, inputs=inputs)
        return value.detach()

    def _finite(self, name: str, value: Tensor) -> float:
        number = value.item()
        if not math.isfinite(number):
            raise FloatingPointError(f"the {name} is {number} in epoch {self.epoch + 1}: check the data, or lower lr")
        return number

    def _batches(self, name: str) -> Iterator[Batch]:
        batch = None
        for batch in self.loaders[name]:
            if not (isinstance(batch, list | tuple) and len(batch) == 2 and all(isinstance(t, Tensor) for t in batch)):
                raise ValueError(f"{name} must yield pairs of tensors (images, targets)")
            images, targets = batch
            if not images.is_floating_point():
                raise ValueError(f"{name} must yield floating-point images, got {images.dtype}")
            target_dtype = self.dtype if targets.is_floating_point() else targets.dtype
            yield images.to(self.device, self.dtype), targets.to(self.device, target_dtype)
        if batch is None:
            raise ValueError(f"{name} yielded no batches")

    def _endless(self, name: str) -> Iterator[Batch]:
        while True:
            yield from self._batches(name)

    def _identity(self) -> dict[str, Any]:
        """What must not change between a checkpoint and the run that resumes it."""
        return {
            **asdict(self.network.settings),
            "in_channels": self.network.in_channels,
            "classes": self.network.classes,
            "candidates": self.network.candidate_names,
            "dtype": str(self.dtype),
            "trainable tensors": len(self.weights),
            "loader generators": len(self.generators),
            **{f"{name} batches": _length(loader) for name, loader in self.loaders.items()},
        }

    def save(self, path: Path) -> None:
        state = {
            "search": self._identity(),
            "epoch": self.epoch,
            "network": self.network.state_dict(),
            "optimizers": {"weights": self.sgd.state_dict(), "tables": self.adam.state_dict()},
            "randomness": _randomness.capture(self.device, self.generators),
        }
        _checkpoint.write(path, state)

    def load(self, path: Path) -> None:
        state = _checkpoint.read(path, self._identity(), self.network.state_dict())
        self.epoch = state["epoch"]
        self.network.load_state_dict(state["network"])
        self.sgd.load_state_dict(state["optimizers"]["weights"])
        self.adam.load_state_dict(state["optimizers"]["tables"])
        _randomness.restore(state["randomness"], self.device, self.generators)


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:  # A DataLoader over a stream has a __len__ that raises.
        return None
