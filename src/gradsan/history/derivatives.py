"""What came of comparing a backward with finite differences."""

from dataclasses import dataclass
from typing import Literal

from gradsan.history.failures import Function
from gradsan.history.values import Stack, StackEntry

MistakeKind = Literal[
    "sign",
    "factor",
    "swapped",
    "ignores-incoming",
    "missing-sum",
    "none",
    "zeros",
    "differs",
    # Only `gradsan.check` holds these against a function.
    "straight-through",
    "nonfinite",
    "unconfirmed",
]
# Why a disagreement proves nothing.
Excuse = Literal["random", "identity", "steps", "straight-through", "reshapes-gradient", "kink-or-noise"]


@dataclass(frozen=True)
class Mistake:
    """How the gradient of one input disagrees with forward."""

    input: int
    kind: MistakeKind
    # Relative to the larger of the two derivatives.
    error: float
    # Backward's derivative over the true one, for "factor".
    factor: float = 1.0
    # The input whose gradient this one got, for "swapped".
    other: int | None = None


@dataclass(frozen=True)
class Comparison:
    # Where the derivatives were taken, such as "float64".
    precision: str
    mistakes: tuple[Mistake, ...] = ()
    excuse: Excuse | None = None
    overwrites_incoming: bool = False


@dataclass(frozen=True)
class FunctionChecked:
    """One application of a custom Function was tested."""

    function: Function
    comparison: Comparison
    # One for each input that the comparison counts.
    input_names: tuple[str, ...]
    applied_at: Stack
    # The `return` that backward left by.
    returned_at: StackEntry | None
    step: int | None
