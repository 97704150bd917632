"""`gradsan run`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from gradsan.cli import files, options
from gradsan.cli.live import LiveDisplay
from gradsan.cli.output import Output
from gradsan.cli.program import ProgramCommand
from gradsan.common.errors import InputError
from gradsan.findings.report import Report
from gradsan.launch.supervisor import supervise
from gradsan.render.terminal import remark
from gradsan.repair.suggest import with_changes


@click.command(cls=ProgramCommand)
@files.options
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
def run(command: list[str], pdb: bool, health: bool, watch_steps: tuple[int, int] | None, **flags: Any) -> int:
    """Run a program and watch its gradients.

    Every Python process that it starts is watched, and the findings go to stderr as one report.
    Everything after the program's name is passed to the program.
    """
    if watch_steps and flags["every_step"]:
        raise InputError("give either --every-step or --watch-steps, not both")
    reports = files.ReportFiles.take(flags)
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
    report = supervise(command, settings, on_findings=display.update, on_report=save, complete=with_changes)
    errors = reports.complete(for_files(report) if reports.targets else report)
    for error in errors:
        output.write([remark(f"error: {error}")])
    status = int(report.fails(config.fail_on)) if report.processes and not errors else 2
    display.finish(report, with_health=health)
    return report.exit_status or status
