"""The records about ranks: what was done to weights that may be replicas, and their checksums."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gradsan.history.values import Leaf, Stack


@dataclass(frozen=True, eq=False, slots=True)
class Joined:
    """The process trains as one rank of a new default group."""

    job: str
    rank: int
    world: int


@dataclass(frozen=True, eq=False, slots=True)
class Acted:
    """A line did something to these leaves or their gradients. It becomes an `Act` of the rank's trace."""

    kind: str
    leaves: Sequence[Leaf]
    stack: Stack
    detail: str = ""
    related: Stack = ()


@dataclass(frozen=True, eq=False, slots=True)
class Declared:
    """These leaves have replicas on the `peers`, for the reason `basis`; or are the rank's "own".

    A DTensor is also declared "sharded", with all the ranks of its mesh.
    """

    basis: str
    leaves: Sequence[Leaf]
    peers: str = ""


@dataclass(frozen=True, eq=False, slots=True)
class Mixed:
    """These leaves took in the weights of other ranks during training."""

    leaves: Sequence[Leaf]


@dataclass(frozen=True, eq=False, slots=True)
class Exchanged:
    """The rank has sent or received gradients, or else the activations of a model that spans ranks."""

    are_activations: bool


@dataclass(frozen=True, eq=False, slots=True)
class Sampled:
    """A pass starts, and checksums are taken. They stay on their device for now."""

    passes: int


@dataclass(frozen=True, eq=False, slots=True)
class Fingerprint:
    step: int
    passes: int
    collectives: dict[str, int]
    options: dict[str, str]
    # Whether the time since the previous one was watched closely.
    is_close: bool
    # By the name of a row of `Sample`, 32 bits for each leaf.
    rows: Mapping[str, Mapping[Leaf, int]]


@dataclass(frozen=True, eq=False, slots=True)
class Fingerprints:
    """Those since the last such record, now on the host."""

    taken: Sequence[Fingerprint]


@dataclass(frozen=True, eq=False, slots=True)
class HeldBack:
    """An optimizer steps while FSDP keeps the gradients of these leaves from it. No leaves: it has got them now."""

    leaves: Sequence[Leaf]
    # The call that switched the reduction off, and that of the step.
    switch: Stack
    stack: Stack


@dataclass(frozen=True, eq=False, slots=True)
class Resharded:
    """`fully_shard` has replaced a parameter."""

    old: Leaf
    new: Leaf
    stack: Stack
