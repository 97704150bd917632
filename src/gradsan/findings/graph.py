"""A graph, or the part of one around a fault, as plain data."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class SourceLine:
    """The first line of an expression. Columns count from 1, and `end_column` is one past the end."""

    file: str
    line: int
    function: str = ""
    text: str = ""
    column: int | None = None
    end_column: int | None = None
    inferred: bool = False


@dataclass(frozen=True)
class Saved:
    """A tensor that a node keeps for backward."""

    # Autograd's name for it: `self`, `result`, `weight`.
    name: str
    description: str = ""
    size: int = 0
    state: Literal["kept", "overwritten", "freed"] = "kept"


@dataclass
class GraphNode:
    name: str
    # A constant is a value that takes no gradient.
    kind: Literal["operation", "leaf", "constant"] = "operation"
    description: str = ""
    # An index into the graph's `lines`.
    line: int | None = None
    module: str = ""
    saved: tuple[Saved, ...] = ()
    # What goes wrong here, if anything does.
    fault: str = ""
    # How many of its neighbours were left out.
    omitted: int = 0


@dataclass(frozen=True)
class Edge:
    """Values flow from `source` to `target`, and gradients back. Both are indices into the graph's `nodes`."""

    source: int
    target: int
    broken: bool = False


@dataclass(frozen=True)
class OmittedLeaf:
    """A parameter or other leaf among the nodes that were left out."""

    name: str
    description: str = ""
    # The nearest of the graph's `nodes`, if any is connected to it, and whether the leaf is used after that one.
    near: int | None = None
    later: bool = False


@dataclass
class GraphData:
    # In the order of the forward pass.
    nodes: list[GraphNode] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    lines: list[SourceLine] = field(default_factory=list)
    # How many nodes were left out.
    omitted: int = 0
    notes: list[str] = field(default_factory=list)
    # Nearest first.
    omitted_leaves: list[OmittedLeaf] = field(default_factory=list)
    # Whether leaves may be missing from both lists. None in a report that is older than `omitted_leaves`.
    lacks_leaves: bool | None = None

    def line_of(self, node: GraphNode) -> SourceLine | None:
        return self.lines[node.line] if node.line is not None and 0 <= node.line < len(self.lines) else None
