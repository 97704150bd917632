"""The outcome of a run, as plain data."""

from dataclasses import dataclass, field
from typing import Literal

from gradsan._version import __version__
from gradsan.findings.health import Health
from gradsan.findings.model import Coverage, Finding, Place, Severity
from gradsan.findings.runs import Run
from gradsan.findings.traces import Trace

FORMAT = 1

FailOn = Literal["error", "warning", "never"]
_FAILING: dict[FailOn, tuple[Severity, ...]] = {"error": ("error",), "warning": ("error", "warning"), "never": ()}


@dataclass
class Crash:
    """The uncaught exception that ended a process."""

    error: str
    # Autograd raised nothing in that process, and neither the exception nor its line speaks of gradients.
    is_unrelated: bool = False
    message: str = ""
    # The innermost line of the user's code.
    place: Place | None = None


@dataclass
class Process:
    """A process that gradsan attached to."""

    pid: int
    rank: int | None = None
    coverage: Coverage = field(default_factory=Coverage)
    crash: Crash | None = None


@dataclass(kw_only=True)
class Report:
    format: int = FORMAT
    version: str = __version__
    command: list[str] = field(default_factory=list)
    # The program's own; minus the signal's number if one ended it.
    exit_status: int = 0
    timed_out: bool = False
    # The run was still going when this was written, or was told to end, as at a time limit.
    unfinished: bool = False
    # `--steps` ended the program.
    stopped: bool = False
    findings: list[Finding]
    coverage: Coverage = field(default_factory=Coverage)
    processes: list[Process] = field(default_factory=list)
    # Failures of gradsan itself.
    problems: list[str] = field(default_factory=list)
    # One for each rank that trained, `shortened`.
    traces: list[Trace] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    # Rules whose findings `gradsan report` left out afterwards.
    hidden_rules: list[str] = field(default_factory=list)
    # The names of the files that `is_new` refers to.
    baselines: list[str] = field(default_factory=list)
    # Where the files lie that findings name through a symbolic link.
    real_paths: dict[str, str] = field(default_factory=dict)
    health: Health | None = None

    @property
    def all_runs(self) -> list[Run]:
        """Also for a report that has no `runs`."""
        return self.runs or [Run(self.command, self.exit_status)]

    @property
    def is_whole_run(self) -> bool:
        return not (self.exit_status or self.unfinished or self.stopped or self.timed_out)

    def fails(self, fail_on: FailOn) -> bool:
        return any(finding.severity in _FAILING[fail_on] and finding.is_new is not False for finding in self.findings)
