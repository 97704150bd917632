"""What the probe saw in a backward pass that did not raise."""

from dataclasses import dataclass, field
from typing import Literal

from gradsan.history.events import Backward, Update, Write
from gradsan.history.failures import Function
from gradsan.history.stacks import Stack
from gradsan.history.values import Leaf, Value


@dataclass(eq=False)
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
    affected: list[Leaf]
    value: Value | None = None
    function: Function | None = None


@dataclass(eq=False)
class StaleCopy:
    """A pass reaches leaves through a graph that was built before they were updated."""

    backward: Backward
    leaves: list[Leaf]
    # The number of the node where the new graph meets the old one, and the calls on both sides.
    sequence: int
    tie: Value | None
    user: Value | None
    # The number of the oldest stale node, and whether it is a cast.
    oldest: int
    is_cast: bool


@dataclass(eq=False)
class BadValues:
    """The inputs at which an operation or its derivative is not finite."""

    # As in "0", "NaN" or "a negative number".
    value: str
    count: int
    total: int


@dataclass(eq=False)
class Culprit:
    node: str
    maker: Value | None
    values: BadValues | None = None


@dataclass(eq=False)
class NonFinite:
    """A NaN or Inf in a gradient has been written into a leaf."""

    backward: Backward
    # Where backward first met it.
    birth: Culprit
    # The earlier operation whose result was already not finite, if any.
    origin: Culprit | None
    leaves: list[Leaf] = field(default_factory=list)
    kind: Literal["NaN", "Inf"] = "NaN"
    # The pass was not watched node by node, so `birth` is the likeliest one.
    is_inferred: bool = False


@dataclass(eq=False)
class RuinedMeanwhile:
    """Weights became NaN or Inf in one of these lightly watched steps."""

    leaves: list[Leaf]
    first_step: int
    last_step: int
    backward: Backward


@dataclass(eq=False)
class Recomputed:
    """A checkpointed function gave other values when backward ran it again."""

    checkpoint: Stack
    backward: Backward | None
    description: str
    # Relative to the size of the first values.
    difference: float
    step: int
