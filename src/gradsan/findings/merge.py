"""One cause is one finding, however many processes or runs saw it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gradsan.findings.divergence import compare_ranks, jobs_of
from gradsan.findings.filters import silencing_comment
from gradsan.findings.health_merge import merge_health
from gradsan.findings.model import Coverage, Finding
from gradsan.findings.report import Report
from gradsan.findings.traces import RULE, restored, shortened

_ORDER = {"error": 0, "warning": 1, "note": 2}


def identity(finding: Finding) -> tuple[str, str, int]:
    return finding.rule, finding.cause.file, finding.cause.line


def merge_findings(findings: Iterable[Finding]) -> list[Finding]:
    """Gravest first. The gravest account of each cause is kept, from the lowest rank that gave it."""
    groups: dict[tuple[str, str, int], list[Finding]] = {}
    for finding in sorted(findings, key=lambda finding: (_ORDER[finding.severity], finding.ranks)):
        groups.setdefault(identity(finding), []).append(finding)
    return [
        replace(group[0], ranks=sorted({rank for finding in group for rank in finding.ranks}), is_new=_is_new(group))
        for group in groups.values()
    ]


def _is_new(accounts: list[Finding]) -> bool | None:
    """Known only if each run that raised the alarm knew it."""
    marks = {finding.is_new for finding in accounts if finding.severity != "note"}
    return True if True in marks else False if marks == {False} else None


def merge_coverage(parts: Iterable[Coverage]) -> Coverage:
    total = Coverage()
    for part in parts:
        total.steps = max(total.steps, part.steps)  # ranks take their steps together
        total.backward_passes += part.backward_passes
        total.checked_closely += part.checked_closely
        total.unseen += [phrase for phrase in part.unseen if phrase not in total.unseen]
        # Ranks may word one finding differently.
        listed = {(each.rule, each.file, each.line) for each in total.silenced}
        total.silenced += [each for each in part.silenced if (each.rule, each.file, each.line) not in listed]
    return total


def merge_reports(reports: Sequence[Report]) -> Report:
    """Combine reports, such as one from each node of a job. The command and status are the first failure's."""
    traces = [trace for report in reports for trace in restored(report.traces)]
    findings = [finding for report in reports for finding in report.findings]
    problems = [problem for report in reports for problem in report.problems]
    coverages = [report.coverage for report in reports]
    if any(len({trace.rank for trace in ranks}) < len(ranks) for ranks in jobs_of(traces).values()):
        traces = []
        problems.append("the same rank is in several reports, so ranks were compared only within each report")
    elif traces and (len(reports) > 1 or reports[0].unfinished):
        # One machine alone may have seen too little to name the cause, or all the ranks that differ.
        findings = [each for report in reports for each in report.findings if each.rule != RULE or not report.traces]
        found = compare_ranks(traces, "ended" if all(report.is_whole_run for report in reports) else "cut short")
        findings += [finding for finding in found if not silencing_comment(finding)]
        coverages.append(Coverage(silenced=list(filter(None, map(silencing_comment, found)))))
    return replace(
        next((report for report in reports if report.exit_status), reports[0]),
        unfinished=any(report.unfinished for report in reports),
        stopped=any(report.stopped for report in reports),
        findings=merge_findings(findings),
        coverage=merge_coverage(coverages),
        processes=[process for report in reports for process in report.processes],
        problems=list(dict.fromkeys(problems)),
        traces=shortened(traces),
        runs=[run for report in reports for run in report.all_runs],
        hidden_rules=list(dict.fromkeys(rule for report in reports for rule in report.hidden_rules)),
        baselines=list(dict.fromkeys(name for report in reports for name in report.baselines)),
        real_paths={link: real for report in reports for link, real in report.real_paths.items()},
        health=merge_health([report.health for report in reports if report.health]),
    )
