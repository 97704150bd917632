"""What a watcher is asked to do."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    steps: int | None = None
    pdb: bool = False
    check_functions: bool = False
    every_step: bool = False
    eager: bool = False
    # Whether to sample how each parameter trains.
    health: bool = False
    # The first and the last step to watch closely, instead of sampling.
    watch_steps: tuple[int, int] | None = None
    # The folder into which each process writes a trace of its first steps, and how many those are.
    trace_folder: str = ""
    trace_steps: int = 0
    # Whether each of them gets the innermost modules of a large model, and not only the first few.
    trace_in_full: bool = False
