"""The records that sensors emit. Each is complete when it is made."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gradsan.history.events import Update, Write
from gradsan.history.failures import Function
from gradsan.history.values import Backward, Leaf, Stack, Value


@dataclass(frozen=True, eq=False)
class GradientsRead:
    """The program read gradients from these passes, or may have done so in a hook."""

    passes: Sequence[Backward]
    is_clipping: bool = False


@dataclass(frozen=True, eq=False)
class GradientsCleared:
    """The program cleared gradients from these passes, on this leaf at least."""

    passes: Sequence[Backward]
    leaf: Leaf
    stack: Stack


@dataclass(frozen=True, eq=False)
class Copied:
    """A new leaf takes its values from another."""

    leaf: Leaf
    source: Leaf


@dataclass(frozen=True, eq=False)
class OutOfPlaceUpdate:
    """A new tensor was computed as a leaf plus or minus something made from a gradient."""

    leaf: Leaf
    value: Value


@dataclass(frozen=True, eq=False)
class UpdateUsed:
    """A call took the `value` of an `OutOfPlaceUpdate` as an argument."""

    value: Value


@dataclass(frozen=True, eq=False)
class ChangedSave:
    """A node ran on other values than those that its forward used."""

    backward: Backward
    node: str
    maker: Value | None
    # Autograd's name for the tensor, or that of the `ctx` attribute.
    name: str
    description: str
    size: int
    route: Literal["write", "replacement", "optimizer", "numpy", "ctx"]
    # For NumPy, where the memory came to be shared.
    culprit: Write | Update | Stack
    # The leaf whose memory was saved, if any.
    owner: Leaf | None
    # The leaves whose gradients pass through the node.
    affected: Sequence[Leaf]
    value: Value | None = None
    function: Function | None = None


@dataclass(frozen=True, eq=False)
class SavesCompared:
    """Follows the `ChangedSave` records of one pass."""


@dataclass(frozen=True, eq=False)
class StaleCopy:
    """A pass reaches leaves through a graph that was built before they were updated."""

    backward: Backward
    leaves: Sequence[Leaf]
    # The number of the node where the new graph meets the old one, and the calls on both sides.
    sequence: int
    tie: Value | None
    user: Value | None
    # The number of the oldest stale node, and whether it is a cast.
    oldest: int
    is_cast: bool


@dataclass(frozen=True, eq=False)
class BadValues:
    """The inputs at which an operation or its derivative is not finite."""

    # As in "0", "NaN" or "a negative number".
    value: str
    # None if the tensor was too large to count them.
    count: int | None
    total: int


@dataclass(frozen=True, eq=False)
class Culprit:
    node: str
    maker: Value | None
    values: BadValues | None = None

    @property
    def was_handed(self) -> bool:
        """Whether its input was not finite already."""
        return self.values is not None and self.values.value in {"NaN", "Inf", "-Inf"}


@dataclass(frozen=True, eq=False)
class Birth:
    """A call outside the graph whose result is not finite."""

    call: Value
    kind: Literal["NaN", "Inf"]
    is_inferred: bool = False
    # It only holds the NaN, which came from outside PyTorch or from a call that was not seen.
    is_data: bool = False


@dataclass(frozen=True, eq=False)
class NonFinite:
    """A NaN or Inf in a gradient has been written into a leaf."""

    backward: Backward
    # The node that was given finite gradients and passed on others.
    first: Culprit
    # The oldest operation on the way that made a NaN or Inf in forward, or else was handed one.
    origin: Culprit | None
    leaves: Sequence[Leaf] = ()
    kind: Literal["NaN", "Inf"] = "NaN"
    # The pass was not watched node by node, so `first` is the likeliest one.
    is_inferred: bool = False
    is_loss_finite: bool = True
    birth: Birth | None = None


@dataclass(frozen=True, eq=False)
class NonFiniteWeights:
    """Weights became NaN or Inf in one of these lightly watched steps."""

    leaves: Sequence[Leaf]
    first_step: int
    last_step: int
    backward: Backward


@dataclass(frozen=True, eq=False)
class Recomputed:
    """A checkpointed function gave other values when backward ran it again."""

    checkpoint: Stack
    backward: Backward | None
    description: str
    # Relative to the size of the first values.
    difference: float
    step: int


@dataclass(frozen=True, eq=False)
class FailedCheckpoint:
    """Evidence of a `Failure`: the checkpoint whose second run raised."""

    stack: Stack


@dataclass(frozen=True, eq=False)
class Replicated:
    """Evidence of a `Failure`: the parameters of the DistributedDataParallel model in its order, and its making."""

    leaves: Sequence[Leaf]
    stack: Stack
