"""`gradsan run`."""

import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from gradsan.cli import files, options
from gradsan.cli.live import LiveDisplay
from gradsan.cli.output import Output
from gradsan.cli.program import ProgramCommand
from gradsan.common.errors import InputError
from gradsan.common.units import counted
from gradsan.findings.report import Report
from gradsan.launch.supervisor import supervise
from gradsan.render.terminal import remark
from gradsan.render.text import short_path
from gradsan.repair.suggest import with_changes
from gradsan.settings import Settings


@click.command(cls=ProgramCommand)
@files.options
@click.option(
    "--trace",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="Also write a trace of the first 20 steps, or of --steps, for `gradsan compare`.",
)
@options.health
@options.steps
@options.every_step
@options.watch_steps
@options.eager
@options.check_functions
@options.select
@options.ignore
@options.fail_on
@options.color
@options.include
@click.option("--pdb", is_flag=True, help="Open the debugger at the first error.")
def run(
    command: list[str], pdb: bool, health: bool, watch_steps: tuple[int, int] | None, trace: Path | None, **flags: Any
) -> int:
    """Run a program and watch its gradients.

    Every Python process that it starts is watched, and the findings go to stderr as one report.
    Everything after the program's name is passed to the program.
    """
    if watch_steps and flags["every_step"]:
        raise InputError("give either --every-step or --watch-steps, not both")
    reports = files.ReportFiles.take(flags)
    if trace:
        files.check_targets({**reports.targets, "trace": trace})
    config = options.configure(**flags)
    output = Output(sys.stderr, config.color)
    display = LiveDisplay(output, reports.baseline)
    settings = config.settings(pdb=pdb, watch_steps=watch_steps)
    # A run that shows its health nowhere need not pay for it.
    settings = replace(settings, health=bool(health or reports.tensorboard or reports.targets.keys() - {"sarif"}))
    folder = Path.cwd()

    def for_files(report: Report) -> Report:
        # Imported late: it loads every rule, which a run that writes no file can do without.
        from gradsan.launch.description import described

        return described(report, settings, folder)

    save = (lambda report: reports.keep_current(for_files(report))) if reports.targets else None
    launch = partial(supervise, command, on_findings=display.update, on_report=save, complete=with_changes)
    report, errors = _traced(launch, settings, trace.absolute(), output) if trace else (launch(settings), [])
    errors += reports.complete(for_files(report) if reports.targets else report)
    for error in errors:
        output.write([remark(f"error: {error}")])
    status = int(report.fails(config.fail_on)) if report.processes and not errors else 2
    display.finish(report, with_health=health)
    return report.exit_status or status


def _traced(
    launch: Callable[[Settings], Report], settings: Settings, path: Path, output: Output
) -> tuple[Report, list[InputError]]:
    # Imported late, since most runs write no trace.
    from gradsan.compare.storage import write_trace
    from gradsan.compare.trace import STEPS
    from gradsan.launch.sides import trace_of

    steps = settings.steps or STEPS
    with tempfile.TemporaryDirectory(prefix="gradsan-", ignore_cleanup_errors=True) as folder:
        report = launch(replace(settings, trace_folder=folder, trace_steps=steps))
        trace = trace_of(report, Path(folder), steps)
    # It may be read in another checkout.
    for lane in trace.lanes:
        lane.places = {key: replace(place, file=short_path(place.file)) for key, place in lane.places.items()}
    try:
        if not trace.lanes:
            raise InputError(f"{path.name} was not written: the program called no module and ran no backward")
        write_trace(trace, path)
    except InputError as error:
        return report, [error]
    unseeded = "; the program sets no seed, so another run will differ" * (not trace.lanes[0].is_seeded)
    output.write([remark(f"{path.name} holds {counted(trace.steps, 'step')}{unseeded}")])
    return report, []
