"""What a page's verdict speaks for: how closely, by which rules, and what was left out."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from gradsan.common.units import counted
from gradsan.findings.report import Report
from gradsan.findings.runs import Checks
from gradsan.render import summary
from gradsan.render.text import short_path

_TIERS = (
    "In a step that is checked closely, gradsan records every PyTorch call and walks the graph of each backward pass."
)
_LIGHT = (
    "In the other steps it sees only in-place writes, backward passes, optimizer steps and a few gradients. That"
    " explains the errors that autograd raises, but a silent fault may be found late, or missed if it does not last."
)
_MOST_NAMED = 3


@dataclass(frozen=True)
class Fact:
    """A line, and the paragraphs that it unfolds to. Backquotes mark code in both."""

    name: str
    line: str
    details: list[str]


def facts(report: Report) -> list[Fact]:
    checks = [run.checks for run in report.all_runs]
    found = [_ignored(report, checks), _baseline(report), _unseen(report), _runs(report)]
    if not summary.is_unchecked(report):
        found = [_coverage(report, checks), _rules(report, checks), *found]
    return list(filter(None, found))


def _once(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(items))


def _names(rules: Iterable[str]) -> str:
    return ", ".join(f"`{rule}`" for rule in rules)


def _coverage(report: Report, checks: list[Checks | None]) -> Fact:
    is_recorded = report.processes or report.coverage.backward_passes
    line = summary.seen_words(report) if is_recorded else "not recorded in this report"
    details = [_TIERS, *_once(map(_schedule, checks))]
    if report.coverage.checked_closely < report.coverage.backward_passes:
        details.append(_LIGHT)
    if any(each and each.eager for each in checks):
        details.append("Compiled code ran eagerly (`--eager`), so its numbers differ from those of a plain run.")
    return Fact("Coverage", line, details)


def _schedule(checks: Checks | None) -> str:
    if checks and checks.every_step:
        return "This run did so for every step (`--every-step`)."
    if checks and checks.watch_steps:
        first, last = checks.watch_steps
        return f"This run did so for step 0, and for steps {first} to {last} (`--watch-steps {first}:{last}`)."
    if checks and (sample := checks.sampling):
        return (
            f"This run did so for the first {sample.first_steps} steps (fewer if they make very many calls), for"
            f" {sample.window} in every {sample.period}, and for a few whenever the program did something new or"
            " suspicious. `--every-step` checks them all."
        )
    return "Which steps those were is not recorded."


def _rules(report: Report, checks: list[Checks | None]) -> Fact:
    recorded = [each for each in checks if each]
    if not recorded:
        return Fact("Rules", "not recorded in this report", ["Nor does it record what the run ignored."])
    on = _once(rule for each in recorded for rule in each.rules if rule not in report.hidden_rules)
    known = {rule for each in recorded for rule in (*each.rules, *each.ignored_rules, *each.opt_in_rules)}
    line, details = f"{len(on)} of {len(known)} on", [f"On: {_names(on) or 'none'}."]
    if partly := [rule for rule in on if any(rule not in each.rules for each in recorded)]:
        line += f", {len(partly)} of them only in some runs"
        details.append(f"On only in some of the merged runs: {_names(partly)}.")
    if len(recorded) < len(checks):
        line += f"; not recorded for {counted(len(checks) - len(recorded), 'run')}"
    flags = {rule: flag for each in recorded for rule, flag in each.opt_in_rules.items() if rule not in on}
    details += [f"Off: `{rule}`, which needs `{flag}`." for rule, flag in flags.items()]
    return Fact("Rules", line, [*details, "`gradsan explain RULE` tells what a rule finds, and what it cannot see."])


def _ignored(report: Report, checks: list[Checks | None]) -> Fact | None:
    in_run = _once(rule for each in checks if each for rule in each.ignored_rules)
    later = [rule for rule in report.hidden_rules if rule not in in_run]
    parts, details = [], []
    if rules := in_run + later:
        parts.append(_names(rules) if len(rules) <= _MOST_NAMED else counted(len(rules), "rule"))
    for names, when in ((in_run, "of the run"), (later, "afterwards, in `gradsan report`,")):
        if names:
            details.append(f"Left out {when} by `--select`, `--ignore` or their settings: {_names(names)}.")
    if silenced := report.coverage.silenced:
        parts.append(f"{counted(len(silenced), 'finding')} silenced by `# gradsan: ignore`")
        details += [f"{short_path(each.file)}:{each.line} silences `{each.rule}`: {each.message}" for each in silenced]
    return Fact("Ignored", "; ".join(parts), details) if parts else None


def _baseline(report: Report) -> Fact | None:
    marks = [finding.is_new for finding in report.findings if finding.is_new is not None]
    if not marks and not report.baselines:
        return None
    line = f"{marks.count(True):,} new, {marks.count(False):,} known"
    meaning = (
        "A finding is known if the baseline, an earlier report, has one of the same rule on a line with the same text,"
        " function and file name. It is still a fault, but does not fail the run."
    )
    return Fact("Baseline", line + (f" from {_names(report.baselines)}" if report.baselines else ""), [meaning])


def _unseen(report: Report) -> Fact | None:
    missing = summary.missing_words(report)
    parts = report.coverage.unseen + [missing] * bool(missing)
    meaning = "A fault that lies there may be missing from this page."
    return Fact("Not seen", "; ".join(parts), [meaning]) if parts else None


def _runs(report: Report) -> Fact | None:
    if len(report.runs) < 2:
        return None
    details = [
        f"`{shlex.join(run.command)}`" + (f" {summary.status_words(run.exit_status)}" if run.exit_status else "")
        for run in report.runs
        if run.command
    ]
    failed = sum(run.exit_status != 0 for run in report.runs)
    return Fact("Merged", counted(len(report.runs), "run") + f", of which {failed:,} failed" * bool(failed), details)
