"""What the probe saw when PyTorch raised."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Literal, TypeVar

from gradsan.findings.graph import Saved
from gradsan.history.events import Write
from gradsan.history.values import Backward, Leaf, Stack, Value
from gradsan.torchfacts.errors import ErrorKind

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Function:
    """A custom autograd Function."""

    name: str
    # `forward`, then `setup_context` if it has one.
    forwards: list[CodeType]
    backward: CodeType | None
    is_user: bool


@dataclass(eq=False, repr=False)
class Node:
    """A plain copy of a node of autograd's graph."""

    name: str
    sequence: int
    children: list["Node"] = field(default_factory=list)
    saved: tuple[Saved, ...] = ()
    leaf: Leaf | None = None
    function: Function | None = None

    @property
    def is_freed(self) -> bool:
        return any(saved.state == "freed" for saved in self.saved)


@dataclass(frozen=True, eq=False)
class Overwritten:
    """A saved tensor that fails PyTorch's version check."""

    # Autograd's name for it: `self`, `result`, `weight`.
    name: str
    storage: int
    expected_version: int
    description: str
    size: int
    value: Value | None
    node: Node | None = None


@dataclass(frozen=True, eq=False)
class Unreached:
    """One of the `inputs` of a pass, which its graph does not lead to."""

    value: Value


@dataclass(frozen=True, eq=False)
class Shapes:
    """The shapes of those tensors behind a refused loss that still exist."""

    known: Mapping[Value, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor that the failing call was given."""

    value: Value
    storage: int
    # An invalid view can no longer say whether it is a leaf, because its base was written.
    kind: Literal["leaf", "non-leaf", "inference tensor", "invalid view"]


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
    # The Function that was being applied or differentiated, and when that began.
    function: Function | None = None
    began: int = 0
    # Raised while a region was compiled, by the compiler's stand-ins.
    is_compiling: bool = False
    # Further records: what sensors add, `Overwritten`, `Unreached`, and each `Function` whose backward ran lately.
    evidence: list[object] = field(default_factory=list)

    def all(self, kind: type[T]) -> list[T]:
        return [record for record in self.evidence if isinstance(record, kind)]
