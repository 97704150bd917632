"""What a traced run recorded. These classes are also the schema of the trace file."""

from dataclasses import dataclass, field

from gradsan._version import __version__
from gradsan.compare.sketches import Sketch
from gradsan.findings.model import Place

FORMAT = 1
STEPS = 20


@dataclass
class Call:
    """One call of a module, or the targets of a loss function. Places are keys of `Lane.places`."""

    name: str
    kind: str
    # How many module calls it is inside of.
    depth: int
    place: str
    # Its `forward`, or for one of PyTorch's, where it was built.
    made: str = ""
    # By argument or key. An input that no module has computed, given to an outermost call, is part of the batch.
    batch: dict[str, Sketch] = field(default_factory=dict)
    inputs: dict[str, Sketch] = field(default_factory=dict)
    outputs: dict[str, Sketch] = field(default_factory=dict)
    has_grad: bool = True
    is_training: bool = True
    # If it drew random numbers, a checksum of the generators' state afterwards.
    drew: int = 0


@dataclass
class Loss:
    """What one backward pass began at, before a GradScaler scaled it."""

    place: str
    backward: str
    values: list[Sketch]


@dataclass
class Stepping:
    """One step of an optimizer."""

    kind: str
    place: str
    # For each group, its parameters and its options as text.
    groups: list[tuple[list[str], dict[str, str]]]
    has_state: bool
    # Counts the optimizers in the order of their making.
    number: int
    # Orders the steps of several threads.
    clock: int


@dataclass
class Step:
    """All from the first forward after an optimizer's step up to the next such forward."""

    # Each parameter that takes part, and where it was made.
    parameters: dict[str, str] = field(default_factory=dict)
    # The values of those that do so for the first time.
    weights: dict[str, Sketch] = field(default_factory=dict)
    # In the order in which they end.
    calls: list[Call] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)
    # As the optimizer applies them.
    gradients: dict[str, Sketch | None] = field(default_factory=dict)
    # What clipping by norm multiplied them with.
    clipped_by: float = 1.0
    optimizers: list[Stepping] = field(default_factory=list)
    # The new values of the parameters that changed, and which of them did so outside an optimizer.
    updated: dict[str, Sketch] = field(default_factory=dict)
    by_hand: list[str] = field(default_factory=list)
    # The dtypes that it computes in.
    dtypes: list[str] = field(default_factory=list)
    # False for what a run does after its last step, such as an evaluation.
    is_whole: bool = False

    @property
    def is_only_a_pass(self) -> bool:
        """Whether it has gradients, which neither an optimizer nor the program has applied."""
        return bool(self.gradients) and not (self.optimizers or self.by_hand)


@dataclass
class Lane:
    """The steps of one rank, or of one thread or process that trains by itself."""

    rank: int | None
    # Empty for a rank.
    process: str
    # Of the thread.
    name: str
    torch: str
    # Whether a seed had been set when it began to train.
    is_seeded: bool
    places: dict[str, Place] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)


@dataclass(kw_only=True)
class Trace:
    format: int = FORMAT
    kind: str = "gradsan trace"
    version: str = __version__
    command: list[str]
    lanes: list[Lane]
    # How the run failed before it had taken the steps that were asked for, if it did.
    failure: str = ""
    has_compiled: bool = False

    @property
    def torch(self) -> str:
        return self.lanes[0].torch if self.lanes else ""

    @property
    def steps(self) -> int:
        """How many whole ones every lane has."""
        return min((sum(step.is_whole for step in lane.steps) for lane in self.lanes), default=0)
