"""A compiled graph as plain data: its calls in order, each with the program's line."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from gradsan.history.values import Handle, Setup, Stack, StackEntry
from gradsan.probe.compiled.rerun import Copy
from gradsan.torchfacts.operators import Op


@dataclass(frozen=True, eq=False, slots=True)
class Slot:
    """One tensor of a graph, through all writes to it."""

    shape: tuple[int, ...]
    dtype: Any
    # The tensor that it is a view or a detached alias of.
    source: "Slot | None" = None

    @property
    def aliases(self) -> tuple["Slot", ...]:
        """Itself, then each tensor that it was derived from without a copy."""
        return (self, *self.source.aliases) if self.source else (self,)


@dataclass(frozen=True, slots=True)
class Result:
    slot: Slot
    tracked: bool
    setup: Setup


@dataclass(frozen=True, slots=True)
class Target:
    """A tensor that a call writes to."""

    slot: Slot
    # Of the compiler's stand-in, before the write.
    storage: int
    version: int
    # For each of its aliases, whether it requires grad afterwards.
    tracked: tuple[bool, ...] = ()


@dataclass(eq=False, slots=True)
class Call:
    # That of its node in the graph.
    name: str
    op: Op
    # The user's frames inside the compiled function.
    stack: Stack
    # The instruction itself, which may lie in a library.
    caller: StackEntry | None
    # As a function mode would get them, with a `Slot` for each tensor.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: tuple[Slot, ...]
    has_grad: bool
    # The autograd nodes that it made among the compiler's stand-ins.
    first: int
    last: int
    # The modules that were running, innermost first.
    modules: tuple[weakref.ref[Any], ...]
    # The custom Function that it applies.
    function: Any = None
    results: tuple[Result, ...] = ()
    targets: tuple[Target, ...] = ()

    @property
    def training(self) -> bool | None:
        return self.kwargs["training"] is True if "training" in self.kwargs else None


@dataclass(eq=False)
class Plan:
    calls: list[Call] = field(default_factory=list)
    # By position. None for what is not a tensor.
    inputs: list[Slot | None] = field(default_factory=list)
    outputs: list[Slot | None] = field(default_factory=list)
    # The tensors that the graph holds itself.
    constants: dict[Slot, Handle] = field(default_factory=dict)
    # The position of one parameter, and what it was. A graph serves all modules of a class, and this tells them apart.
    witness: tuple[int, Handle] | None = None
    # The optimizer whose step it is.
    optimizer: weakref.ref[Any] | None = None
    makes_nodes: bool = False
    # None if it makes no autograd nodes, or cannot be run again unnoticed.
    copy: Copy | None = None
    # The positions of the inputs that require grad, of those that it writes, and of those that change with each batch.
    tracked: frozenset[int] = frozenset()
    written: frozenset[int] = frozenset()
    batch: tuple[int, ...] = ()
    # By type of device, the dtype of the autocast that it is run under.
    autocast: dict[str, Any] = field(default_factory=dict)
    # The whole stack of each call, for each stack from which the graph was run.
    stacks: dict[Stack, list[Stack]] = field(default_factory=dict)

    @property
    def has_float16(self) -> bool:
        return any(result.slot.dtype is torch.float16 for call in self.calls for result in call.results)
