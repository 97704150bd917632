"""What was run and how it was watched, as plain data."""

from dataclasses import dataclass, field


@dataclass
class Sampling:
    """The first steps are close, and then `window` steps in every `period`."""

    first_steps: int
    window: int
    period: int


@dataclass
class Checks:
    """What gradsan was asked to do. One of `every_step`, `watch_steps` and `sampling` is set."""

    rules: list[str] = field(default_factory=list)
    # Left out by `select` or `ignore`.
    ignored_rules: list[str] = field(default_factory=list)
    # For each rule that is off until it is asked for, the flag that would do so.
    opt_in_rules: dict[str, str] = field(default_factory=dict)
    every_step: bool = False
    watch_steps: tuple[int, int] | None = None
    sampling: Sampling | None = None
    eager: bool = False


@dataclass
class Run:
    """One `gradsan run`. A merged report has several."""

    command: list[str] = field(default_factory=list)
    exit_status: int = 0
    # The root of the repository that it ran in, or else its working folder.
    repository: str = ""
    # None if its report did not record them.
    checks: Checks | None = None
