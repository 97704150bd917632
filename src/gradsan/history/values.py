"""The program's data flow. Unlike autograd's graph, it goes on across cuts."""

import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from gradsan.history.stacks import Stack
from gradsan.torchfacts.operators import Op

if TYPE_CHECKING:
    from gradsan.history.events import Applied, Backward


class Handle(weakref.ref[Any]):
    """Our weak reference to a tensor. It compares by identity, never by the tensor's values."""

    __slots__ = ()
    __hash__ = object.__hash__
    __eq__ = object.__eq__
    __ne__ = object.__ne__


@dataclass(eq=False, slots=True, weakref_slot=True)
class Leaf:
    """A parameter, or another leaf that was told to require grad."""

    tensor: Handle
    is_parameter: bool
    description: str
    born: Stack = ()
    born_step: int = 0
    born_clock: int = 0
    # Counts the parameters in the order of their making, from 1. The same in each run of a program.
    number: int = 0
    # The thread that last fed or stepped it, once several threads train.
    thread: int = 0
    # Of real numbers, on the CPU.
    is_short_vector: bool = False
    frozen_at: Stack = ()
    frozen_clock: int = 0
    optimizers: list["Optimizer"] = field(default_factory=list)
    # Its values were loaded, copied or computed, not drawn at random or set to a constant.
    is_given: bool = False
    # The parameters that those values came from.
    sources: tuple[weakref.ref["Leaf"], ...] = ()
    # The passes whose gradients are in its `.grad` now.
    contributions: list["Backward"] = field(default_factory=list)
    # When it last got a gradient, from backward or by hand.
    fed_clock: int = 0
    # When the program last looked at its gradient, other than to clip it.
    read_clock: int = 0
    # When the program last wrote to it, outside an optimizer.
    written_clock: int = 0
    applied: "Applied | None" = None


@dataclass(eq=False, slots=True)
class Optimizer:
    name: str
    born: Stack
    live: weakref.ref[Any]
    leaves: list[Leaf] = field(default_factory=list)
    born_clock: int = 0
    has_stepped: bool = False
    is_builtin: bool = False
    # None of its parameters is of a subclass.
    is_plain: bool = False


@dataclass(eq=False, slots=True)
class Marks:
    """What only a few values carry."""

    # A call such as `.float()` that handed back this very tensor instead of a copy.
    returned_by: tuple[Op, Stack] | None = None
    # It was alive with a graph at the end of a step: how many steps' graphs it links.
    chain: int = 0
    # It is this leaf's `.grad`, or shares its memory.
    gradient_of: Leaf | None = None
    # It was computed from a gradient.
    is_gradient: bool = False
    # Where its memory came to be shared with NumPy.
    shared_at: Stack = ()
    # A call has taken it as an argument.
    is_used: bool = False


class Value(Handle):
    """One state of one tensor, and the call that made it. Calling it gives the tensor, if that is alive."""

    __slots__ = ("clock", "first", "grad_off", "inputs", "last", "leaf", "marks", "op", "stack", "step", "tracked")

    op: Op
    stack: Stack
    # Emptied when the value leaves the history.
    inputs: tuple["Value", ...]
    # Whether it requires grad.
    tracked: bool
    # The call made the autograd nodes numbered from `first` up to, not including, `last`.
    first: int
    last: int
    clock: int
    step: int
    # If it was made with grad switched off: where that happened, as far as known.
    grad_off: Stack | None
    leaf: Leaf | None
    marks: Marks | None

    def mark(self) -> Marks:
        if self.marks is None:
            self.marks = Marks()
        return self.marks

    @property
    def is_cut(self) -> bool:
        """Whether values pass through this call while gradients do not."""
        passes = self.tracked and self.leaf is None and not self.op.flat
        return not passes and any(source.tracked for source in self.inputs)
