"""Writes, backward passes and optimizer steps."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from gradsan.history.stacks import Stack, StackEntry
from gradsan.history.values import Leaf, Optimizer, Value


@dataclass(eq=False, slots=True)
class Write:
    """An in-place change to one tensor."""

    op: str
    stack: Stack
    # The instruction itself, which may lie in a library.
    caller: StackEntry | None
    storage: int
    # The tensor's version before the write.
    version: int
    # The number of the first autograd node made after it.
    sequence: int
    clock: int
    step: int
    # The written value, then each value that it is an alias of.
    aliases: tuple[Value, ...] = ()
    module: weakref.ref[Any] | None = None
    # Where that module was built, if the write is one of its options (`inplace=True`).
    module_built: Stack = ()
    bumped_version: bool = True


@dataclass(eq=False, slots=True)
class Backward:
    """One run of the autograd engine."""

    stack: Stack
    roots: tuple[Value, ...]
    # False for `autograd.grad`.
    accumulates: bool
    retains: bool
    sequence: int
    clock: int
    step: int
    # The values given as `inputs=`.
    inputs: tuple[Value, ...] = ()
    # The pass that this one runs inside, as under reentrant checkpointing.
    outer: "Backward | None" = None
    # The leaves whose `.grad` it adds to. Known only for passes that are checked closely.
    reached: list[Leaf] = field(default_factory=list)
    is_close: bool = False
    # Whether anything read or applied one of its gradients, or may have done so in a hook.
    is_used: bool = False
    # Where its gradients were cleared before that.
    cleared_at: Stack = ()
    # The `by` of each update that applied them, with the last such update's clock.
    applied_by: dict[object, int] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Update:
    """One optimizer step."""

    optimizer: Optimizer
    stack: Stack
    sequence: int
    clock: int
    step: int


@dataclass(eq=False, slots=True)
class Applied:
    """Gradients change these leaves, through an optimizer or by hand."""

    leaves: list[Leaf]
    # For a hand-written update, its instruction.
    by: Optimizer | StackEntry | None
    stack: Stack
    sequence: int
    clock: int
    step: int


@dataclass(eq=False, slots=True)
class Proposal:
    """A new tensor was computed as a leaf plus or minus something made from a gradient."""

    leaf: Leaf
    value: Value


@dataclass(eq=False, slots=True)
class StepEnded:
    step: int
    # What was computed in it, or in the last part of a very long one.
    calls: list[Value]
