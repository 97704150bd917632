"""The sensors' records about the stretch from the loss to the weights. Each is complete when it is made."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gradsan.history.events import Clip, Update, Write
from gradsan.history.evidence import Birth, NonFinite
from gradsan.history.values import Backward, Leaf, Optimizer, Stack, Value

# Losses


@dataclass(frozen=True, eq=False)
class WrongScores:
    """A criterion was given other values than the logits or log-probabilities that it takes."""

    criterion: Value
    # The call that made them, and what they are.
    maker: Value
    kind: Literal["probabilities", "scores", "other dimension"]
    classes: int


@dataclass(frozen=True, eq=False)
class ScoresUsed:
    """What the maker of such values gives is also used for something that depends on their being probabilities."""

    maker: Stack
    user: Stack


@dataclass(frozen=True, eq=False)
class Broadcast:
    """A call stretched both of its operands, as when a column meets a row."""

    call: Value
    # In the order of the arguments.
    operands: tuple[Value, Value]
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    result: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class WeightedMean:
    """A criterion's result, reduced to one number already, is multiplied by several weights."""

    call: Value
    criterion: Value
    weights: int


@dataclass(frozen=True, eq=False)
class UnevenMeans:
    """The passes behind one update gave the same weight to means over these numbers of targets."""

    criterion: Value
    counts: Sequence[int]
    update: Update


# Loss scalers


@dataclass(frozen=True, eq=False)
class ScalerCall:
    method: str
    stack: Stack
    optimizer: Optimizer | None
    clock: int
    step: int


@dataclass(frozen=True, eq=False)
class ScalerFailed:
    """Evidence of a `Failure`: the scaler's latest calls, ending with the one that raised, and the leaves in it."""

    calls: Sequence[ScalerCall]
    leaves: Sequence[Leaf]
    half_leaves: Sequence[Leaf]


@dataclass(frozen=True, eq=False)
class Scaling:
    """A pass whose loss a scaler has multiplied."""

    call: ScalerCall
    factor: float
    backward: Backward


@dataclass(frozen=True, eq=False)
class ScaledApplied:
    """Gradients that still carry the factor are applied."""

    scaling: Scaling
    optimizer: Optimizer | None
    stack: Stack
    # The call that had unscaled them before that pass added to them.
    unscaled_by: ScalerCall | None


@dataclass(frozen=True, eq=False)
class ScaledClipped:
    """Gradients that still carry the factor have been shrunk by a clip."""

    scaling: Scaling
    clip: Clip
    shrinkage: float
    # Whether the program has asked for the factor lately.
    is_factor_known: bool


@dataclass(frozen=True, eq=False)
class WronglyScaled:
    """The scaler divides by its factor once, but a term of the loss was multiplied by it this many times."""

    power: int
    term: Value
    backward: Backward
    call: ScalerCall
    factor: float


@dataclass(frozen=True, eq=False)
class ScaledPenalty:
    """Gradients from `autograd.grad` that carry the factor have become part of a loss."""

    scaling: Scaling
    backward: Backward


@dataclass(frozen=True, eq=False)
class ScaleUpdated:
    call: ScalerCall
    factor: float
    has_skipped: bool


# Clipping


@dataclass(frozen=True, eq=False)
class Clipping:
    clip: Clip
    # The leaves that have a gradient, each with the oldest pass in it. None if its origin is unknown.
    touched: dict[Leaf, Backward | None]


@dataclass(frozen=True, eq=False)
class ClampDropped:
    """A gradient was clamped into a new tensor, which nothing used."""

    value: Value


# Optimizers


@dataclass(frozen=True, eq=False)
class Schedule:
    """A learning-rate scheduler."""

    name: str
    made_at: Stack
    # None if its making was not seen, as when it was unpickled with the scheduler.
    optimizer: Optimizer | None
    parameters: Sequence[str]
    # Its length in steps, if its kind has one.
    length: int | None
    # The rate that it is relative to, or 0.
    base_rate: float


@dataclass(frozen=True, eq=False)
class ScheduleStepped:
    schedule: Schedule
    stack: Stack
    # Those in force until now. Empty when it has just been made.
    rates: Sequence[float]
    clock: int


@dataclass(frozen=True, eq=False)
class RateLow:
    """An optimizer has stepped at no rate to speak of."""

    update: Update
    rate: float
    peak: float
    # Its steps before the rate fell, and since.
    steps_before: int
    steps_since: int


@dataclass(frozen=True, eq=False)
class RateRestored:
    optimizer: Optimizer


@dataclass(frozen=True, eq=False)
class RateIgnored:
    """A new rate was put where the optimizer does not read it, and its own rates have stayed as they were."""

    update: Update
    where: Literal["attribute", "defaults", "old groups"]
    rate: float
    # The load that replaced the groups.
    loaded_at: Stack


@dataclass(frozen=True, eq=False)
class RateFollowed:
    """The rates of an optimizer that had ignored one have changed."""

    optimizer: Optimizer


@dataclass(frozen=True, eq=False)
class StateMisplaced:
    """Loaded optimizer state belongs to other parameters than those that got it."""

    update: Update
    saved_at: Stack
    loaded_at: Stack
    # Each leaf, and the leaf whose state it got.
    swaps: Sequence[tuple[Leaf, Leaf]]


@dataclass(frozen=True, eq=False)
class StateDiscarded:
    """An optimizer takes its first step in place of one that took a single step, and had state."""

    update: Update


# Freezing


@dataclass(frozen=True, eq=False)
class IdleFreeze:
    """An assignment that looks like a freeze, and changes no parameter's flag."""

    target: Literal["module", "alias", "misspelling"]
    attribute: str
    # Empty for a misspelling, whose assignment is not seen.
    stack: Stack
    leaves: Sequence[Leaf]
    owner: int
    clock: int


@dataclass(frozen=True, eq=False)
class FreezeUndone:
    owner: int


@dataclass(frozen=True, eq=False)
class FrozenScaled:
    """The program's own optimizer has multiplied a frozen leaf that has no gradient by a number."""

    leaf: Leaf
    stack: Stack


@dataclass(frozen=True, eq=False)
class FlagSet:
    """A line has set `requires_grad`."""

    stack: Stack


@dataclass(frozen=True, eq=False)
class ParametersListed:
    """The user's code has called `named_parameters`."""

    stack: Stack


@dataclass(frozen=True, eq=False)
class MaskedMoved:
    """Elements whose gradient is set to zero have been moved by a step, and were not put back."""

    leaf: Leaf
    # Empty if a hook does it.
    masked_at: Stack
    update: Update
    # Relative to their size, since the masking began.
    distance: float


# Updates

# The share of its updates that a tensor in half precision must lose to be at fault.
MOST_LOST = 0.75


@dataclass(frozen=True, eq=False)
class UpdatesLost:
    """Most of what the updates should have added to a leaf so far has not arrived."""

    leaf: Leaf
    dtype: str
    share: float
    steps: int
    optimizer: Optimizer | None
    stack: Stack
    # When the measuring began.
    since: int


@dataclass(frozen=True, eq=False)
class UpdatesArrive:
    leaf: Leaf


@dataclass(frozen=True, eq=False)
class AverageUpdated:
    """This line has moved a tensor in half precision towards a trained leaf."""

    stack: Stack
    leaf: Leaf
    dtype: str
    # Of all the line's updates so far, the share that was lost.
    share: float


@dataclass(frozen=True, eq=False)
class CopyUpdated:
    """Something made from a gradient was written into a fresh copy of a leaf."""

    leaf: Leaf
    copy: Value
    write: Write


@dataclass(frozen=True, eq=False)
class CopyUsed:
    update: CopyUpdated


# Training and eval mode


@dataclass(frozen=True, eq=False)
class Switch:
    """A call of `eval()`."""

    stack: Stack
    module: weakref.ref[Any]
    step: int
    # Whether it found every layer in training mode.
    is_whole: bool


@dataclass(frozen=True, eq=False)
class TrainedInEval:
    """A pass goes through layers that have been off since an evaluation."""

    switch: Switch
    evaluated_at: Stack
    call: Value
    # "dropout", "batch norm" or both.
    kinds: Sequence[str]
    backward: Backward
    # Those of the switched module that the pass reaches.
    leaves: Sequence[Leaf]
    # Whether this training was meant to run with them on, as far as its past shows.
    was_on: bool


@dataclass(frozen=True, eq=False)
class ModeIgnored:
    """A layer is on where it usually is not, or is trained while a switch has left it off."""

    case: Literal["in eval", "never switched", "frozen", "left off"]
    call: Value
    kind: str
    module: weakref.ref[Any]
    # The weight of a frozen batch norm.
    leaf: Leaf | None = None
    switched_at: Stack = ()


@dataclass(frozen=True, eq=False)
class RecurrentInEval:
    """A recurrent layer whose backward was refused, since it ran in eval mode."""

    switch: Switch
    layer: weakref.ref[Any]
    # None if it ran in a light step. Then the layer is the likeliest one.
    call: Value | None


# Sharing


@dataclass(frozen=True, eq=False)
class TieBroken:
    """One parameter has become several, and they are being trained."""

    stack: Stack
    module: weakref.ref[Any]
    # In that module.
    paths: Sequence[str]
    leaves: Sequence[Leaf]
    shares_memory: bool


@dataclass(frozen=True, eq=False)
class FalseCopy:
    """A tensor is used as a copy of a trained leaf, but is that leaf's own memory."""

    use: Literal["averaged", "compared", "restored", "saved", "synced"]
    leaf: Leaf
    # The call that made it, if that was seen.
    made_by: Value | None
    stack: Stack
    # For an average: whether the update scales the weights.
    is_harmful: bool = False


@dataclass(frozen=True, eq=False)
class Averaged:
    """This line has blended two different tensors."""

    stack: Stack


# NaN and Inf


@dataclass(frozen=True, eq=False)
class NonFiniteGradient:
    """It has not been applied so far."""

    found: NonFinite


@dataclass(frozen=True, eq=False)
class Source:
    """The call where the NaN or Inf in a loss began."""

    call: Value
    kind: Literal["NaN", "Inf"]
    dtype: str
    # It only holds the values, which came from outside PyTorch or from a call that was not followed.
    is_data: bool
    # The call that turned an Inf into NaN.
    turned_by: Value | None


@dataclass(frozen=True, eq=False)
class NonFiniteLoss:
    backward: Backward
    source: Source | None


@dataclass(frozen=True, eq=False)
class Poisoned:
    """Something that lasts from step to step holds NaN or Inf, and no applied gradient brought it."""

    where: Literal["weights", "buffer", "state"]
    kind: Literal["NaN", "Inf"]
    # What wrote it: a step, a write, or the making of the tensor.
    how: Literal["step", "write", "made"]
    stack: Stack
    step: int
    leaves: Sequence[Leaf] = ()
    optimizer: Optimizer | None = None
    # The key in the optimizer's state, or the kind of buffer.
    name: str = ""
    dtype: str = ""
    birth: Birth | None = None
    # If it happened in a light step: the last step in which all was well.
    sound_step: int | None = None
