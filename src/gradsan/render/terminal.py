"""Findings and reports as terminal text."""

import signal
from collections import Counter
from collections.abc import Container, Iterator

from gradsan.common.units import counted
from gradsan.findings.divergence import missing_ranks
from gradsan.findings.merge import identity
from gradsan.findings.model import Coverage, Finding, Remedy
from gradsan.findings.ranges import rank_words
from gradsan.findings.report import Report
from gradsan.render.excerpt import location, story
from gradsan.render.text import Line, plain, short_path


def finding_text(finding: Finding) -> str:
    """The finding without colour, as for a note on an exception."""
    return plain(finding_lines(finding))


def finding_lines(finding: Finding) -> list[Line]:
    title = (f"{finding.severity}[{finding.rule}]", finding.severity)
    if finding.severity == "note":
        inferred = ", place inferred" if finding.cause.inferred else ""
        return [[title, (f": {finding.message} ({location(finding.cause)}{inferred})", "")]]
    margin = _margin(finding)
    lines: list[Line] = [
        [title, (f": {finding.message}", "headline")],
        [(" " * margin + "--> ", "gutter"), (whereabouts(finding), "")],
    ]
    if told := list(story(finding, margin)):
        bar: Line = [(" " * margin + " |", "gutter")]
        lines += [bar, *told, bar]
    for note in finding.notes:
        lines += _labelled("note", note, "note")
    for remedy in distinct(finding.remedies):
        lines += remedy_lines(remedy, finding.cause.file, margin)
    return lines


def report_lines(report: Report, shown: Container[tuple[str, str, int]] = ()) -> list[Line]:
    """Every finding whose identity is not among those already `shown`, then the summary."""
    lines: list[Line] = []
    for finding in report.findings:
        if identity(finding) in shown:
            continue
        lines += finding_lines(finding)
        if finding.severity != "note":
            lines.append([])
    return lines + [remark(problem) for problem in report.problems] + summary_lines(report)


def summary_lines(report: Report) -> list[Line]:
    """What was found, and how much of the run that speaks for."""
    if not report.processes and not report.findings:
        reason = "no process imported torch, or Python ran with -I, -E, -S, a replaced PYTHONPATH or is older than 3.11"
        if report.unfinished and not report.exit_status:
            reason = "the report is unfinished, and gradsan had not attached to the program yet"
        elif report.exit_status:
            reason = "the program ended before gradsan attached to it"
        return [remark("nothing was checked" + ("" if report.problems else f": {reason}"))]
    coverage = report.coverage
    seen = "no backward pass was seen"
    if coverage.backward_passes:
        seen = checked_words(coverage)
        working = sum(process.coverage.backward_passes > 0 for process in report.processes)
        seen += f", in {working:,} processes" if working > 1 else ""
    lines = [remark(f"{found_words(report.findings)}; {seen}{_ending(report)}")]
    if any(finding.is_new is not None for finding in report.findings):
        new = [location(finding.cause) for finding in report.findings if finding.is_new]
        lines.append(remark(f"not in the baseline: {', '.join(new)}" if new else "nothing is new against the baseline"))
    if coverage.unseen:
        lines.append(remark(f"not seen: {'; '.join(coverage.unseen)}"))
    if missing := missing_ranks(report.traces).difference(process.rank for process in report.processes):
        how = "to compare the ranks of several machines, give all their reports to `gradsan report`"
        lines.append(remark(f"not in this report: {rank_words(missing)}; {how}"))
    if report.unfinished and report.exit_status >= 0:
        lines.append(remark(f"the report is unfinished: it covers the run's first {counted(coverage.steps, 'step')}"))
    return lines


def _ending(report: Report) -> str:
    """How the program failed, unless an error among the findings tells."""
    if report.exit_status < 0:
        return f"; the program was ended by {_signal_name(-report.exit_status)}"
    severities = {finding.severity for finding in report.findings}
    crashes = [process.crash for process in report.processes if process.crash]
    if report.exit_status == 0 or "error" in severities:
        return ""
    if not crashes:
        return f"; the program failed with exit status {report.exit_status}"
    errors = " and ".join(dict.fromkeys(crash.error for crash in crashes))
    # What a warning is about may have led to the crash.
    is_unrelated = "warning" not in severities and all(crash.is_unrelated for crash in crashes)
    return f"; the program failed with {errors}{', which is not a gradient fault' * is_unrelated}"


def found_words(findings: list[Finding]) -> str:
    totals = Counter(finding.severity for finding in findings)
    found = ", ".join(counted(totals[kind], kind) for kind in ("error", "warning", "note") if totals[kind])
    return found or "no findings"


def checked_words(coverage: Coverage) -> str:
    return f"{coverage.checked_closely:,} of {counted(coverage.backward_passes, 'backward pass')} checked closely"


def remark(text: str) -> Line:
    """A line in gradsan's own voice."""
    return [("gradsan:", "headline"), (f" {text}", "")]


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _margin(finding: Finding) -> int:
    places = [finding.cause, *(event.place for event in finding.events)]
    numbers = [place.line + max(len(place.source) - 1, 0) for place in places]
    for remedy in distinct(finding.remedies):
        numbers += [change.line + max(len(change.old), len(change.new)) - 1 for change in remedy.changes]
    return max(len(str(max(numbers))), 2)


def whereabouts(finding: Finding) -> str:
    cause = finding.cause
    parts = [location(cause) + (" (inferred)" if cause.inferred else "")]
    function = "" if cause.function == "<module>" else cause.function
    if function and finding.module:
        parts.append(f"in {function} ({finding.module})")
    elif function or finding.module:
        parts.append(f"in {function or finding.module}")
    if finding.step is not None:
        parts.append(f"step {finding.step}")
    if finding.ranks:
        parts.append(rank_words(finding.ranks))
    return ", ".join(parts)


def _labelled(label: str, text: str, role: str) -> Iterator[Line]:
    first, *rest = text.split("\n")
    yield [(label, role), (f": {first}", "")]
    for line in rest:
        yield [(" " * (len(label) + 2) + line, "")]


def distinct(remedies: list[Remedy]) -> list[Remedy]:
    """The first remedy for each goal."""
    first: dict[object, Remedy] = {}
    for index, remedy in enumerate(remedies):
        first.setdefault(remedy.goal or index, remedy)
    return list(first.values())


def remedy_lines(remedy: Remedy, file: str, margin: int, label: str = "help") -> Iterator[Line]:
    yield from _labelled(label, remedy.message, "help")
    for change in remedy.changes:
        if change.file != file:
            file = change.file
            yield [(" " * margin + "::: ", "gutter"), (f"{short_path(file)}:{change.line}", "")]
        for sign, role, texts in (("-", "removed", change.old), ("+", "added", change.new)):
            for number, text in enumerate(texts, change.line):
                yield [(f"{number:>{margin}} ", "gutter"), (f"{sign} {text}", role)]
