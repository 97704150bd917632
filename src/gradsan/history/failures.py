"""What the probe saw when PyTorch raised."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import CodeType

from gradsan.findings.graph import Saved
from gradsan.history.events import Backward, Write
from gradsan.history.stacks import Stack
from gradsan.history.values import Leaf, Value
from gradsan.torchfacts.errors import ErrorKind


@dataclass(eq=False)
class Function:
    """A custom autograd Function."""

    name: str
    # `forward`, then `setup_context` if it has one.
    forwards: list[CodeType]
    backward: CodeType | None
    is_user: bool


@dataclass(eq=False)
class Overwritten:
    """A saved tensor that fails PyTorch's version check."""

    # Autograd's name for it: `self`, `result`, `weight`.
    name: str
    storage: int
    expected_version: int
    description: str
    size: int
    value: Value | None


@dataclass(eq=False, repr=False)
class Node:
    """A node of the graph, after a failure."""

    name: str
    sequence: int
    children: list["Node"] = field(default_factory=list)
    overwritten: list[Overwritten] = field(default_factory=list)
    saved: tuple[Saved, ...] = ()
    is_freed: bool = False
    leaf: Leaf | None = None
    function: Function | None = None
    # False if the pass skips it, because it leads to none of the `inputs`.
    runs: bool = True


@dataclass(eq=False)
class Operand:
    """A tensor that the failing call was given."""

    value: Value
    storage: int
    description: str
    is_inference: bool = False
    # None for a view that can no longer say, because its base was written.
    is_leaf: bool | None = None
    # The leaf that it is a view of.
    base: Value | None = None


@dataclass(eq=False)
class Failure:
    type_name: str
    message: str
    kinds: Mapping[ErrorKind, tuple[str, ...]]
    stack: Stack
    step: int
    # The user's frames from the raising line outwards, which differ from `stack` for errors in callbacks.
    raised_at: Stack = ()
    operands: list[Operand] = field(default_factory=list)
    # The write that PyTorch refused.
    write: Write | None = None
    backward: Backward | None = None
    # Roots first.
    graph: list[Node] = field(default_factory=list)
    # The `inputs` of `autograd.grad` that the graph does not reach.
    unreached: list[Value] = field(default_factory=list)
    # The Function that was being applied or differentiated, and when that began.
    function: Function | None = None
    began: int = 0
    # The Functions whose backward ran lately.
    recent_functions: list[Function] = field(default_factory=list)
    # The checkpoint whose recomputation failed.
    checkpoint: Stack = ()
    # The parameters of the DistributedDataParallel model, in its order, and where it was built.
    replicated: list[Leaf] = field(default_factory=list)
    replicated_at: Stack = ()
