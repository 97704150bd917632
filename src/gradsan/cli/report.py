"""`gradsan report`."""

import sys
from pathlib import Path
from typing import Any

import click

from gradsan.cli import files as report_files
from gradsan.cli import options
from gradsan.cli.output import Output
from gradsan.findings.filters import is_selected
from gradsan.findings.merge import merge_reports
from gradsan.findings.report import FailOn, Report
from gradsan.findings.storage import read_report
from gradsan.settings import Settings


@click.command()
@click.argument("files", metavar="FILE.json...", nargs=-1, required=True, type=click.Path(path_type=Path))
@report_files.options
@options.health
@options.select
@options.ignore
@options.fail_on
@options.color
def report(files: tuple[Path, ...], fail_on: FailOn | None, health: bool, **flags: Any) -> int:
    """Show stored reports, merged into one.

    Needs neither PyTorch nor the program's source. Exits with 0 unless --fail-on or --baseline is given.
    """
    reports = report_files.ReportFiles.take(flags)
    config = options.configure(**flags)
    merged = merge_reports([read_report(file) for file in files])
    if config.select or config.ignore:
        _hide(merged, config.settings())
    for error in reports.complete(merged):
        raise error
    if reports.baseline is None:
        # The files keep what the run knew from its baseline. Here each finding is told in full, and counts.
        for finding in merged.findings:
            finding.is_new = None
    Output(sys.stdout, config.color).write_report(merged, with_health=health)
    return int(merged.fails(fail_on or ("never" if reports.baseline is None else config.fail_on)))


def _hide(report: Report, settings: Settings) -> None:
    from gradsan.rules.catalog import RULES

    rules = dict.fromkeys([*RULES, *report.hidden_rules, *(finding.rule for finding in report.findings)])
    report.hidden_rules = [rule for rule in rules if rule in report.hidden_rules or not is_selected(rule, settings)]
    report.findings = [finding for finding in report.findings if is_selected(finding.rule, settings)]
