"""Adds to a report what only the machine that ran the program can know, for readers elsewhere."""

from pathlib import Path

from gradsan.findings.checkout import line_hash, real_paths, repository_root
from gradsan.findings.filters import is_selected
from gradsan.findings.report import Report
from gradsan.findings.runs import Checks, Run, Sampling
from gradsan.rules.catalog import RULES, needed_for
from gradsan.session.schedule import FIRST_STEPS, PERIOD, WINDOW
from gradsan.settings import Settings


def described(report: Report, settings: Settings, folder: Path) -> Report:
    root = repository_root(folder, report.findings)
    report.runs = [Run(report.command, report.exit_status, str(root), _checks(settings))]
    report.real_paths = real_paths(report.findings)
    for finding in report.findings:
        finding.line_hash = line_hash(finding.cause)
    return report


def _checks(settings: Settings) -> Checks:
    selected = [name for name in RULES if is_selected(name, settings)]
    running = {rule.name for rule in needed_for(settings)}
    is_sampled = not settings.every_step and settings.watch_steps is None
    return Checks(
        rules=[name for name in selected if name in running],
        ignored_rules=[name for name in RULES if name not in selected],
        opt_in_rules={name: f"--{RULES[name].opt_in.replace('_', '-')}" for name in selected if name not in running},
        every_step=settings.every_step,
        watch_steps=settings.watch_steps,
        sampling=Sampling(FIRST_STEPS, WINDOW, PERIOD) if is_sampled else None,
        eager=settings.eager,
    )
