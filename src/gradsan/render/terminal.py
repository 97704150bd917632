"""Findings and reports as terminal text."""

from collections.abc import Container, Iterator, Sequence

from gradsan.common.units import counted
from gradsan.findings.merge import identity
from gradsan.findings.model import Finding, Remedy
from gradsan.findings.ranges import rank_words
from gradsan.findings.report import Report
from gradsan.render.excerpt import location, story
from gradsan.render.summary import (
    failure_words,
    found_words,
    is_no_gradient_fault,
    is_unchecked,
    missing_words,
    seen_words,
    why_unchecked,
)
from gradsan.render.text import Line, plain, short_path


def finding_text(finding: Finding) -> str:
    """The finding without colour, as for a note on an exception."""
    return plain(finding_lines(finding))


def finding_lines(finding: Finding) -> list[Line]:
    title = (f"{finding.severity}[{finding.rule}]", finding.severity)
    if _takes_one_line(finding):
        asides = ", place inferred" * finding.cause.inferred + ", in the baseline" * (finding.is_new is False)
        return [[title, (f": {finding.message} ({location(finding.cause)}{asides})", "")]]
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


def _takes_one_line(finding: Finding) -> bool:
    return finding.severity == "note" or finding.is_new is False


def entry_lines(finding: Finding) -> list[Line]:
    """A finding as one of several: a long one ends in a blank line."""
    return finding_lines(finding) + ([] if _takes_one_line(finding) else [[]])


def report_lines(report: Report, shown: Container[tuple[str, str, int]] = (), table: Sequence[Line] = ()) -> list[Line]:
    """Every finding whose identity is not among those already `shown`, then the table and the summary."""
    lines = [line for finding in report.findings if identity(finding) not in shown for line in entry_lines(finding)]
    return [*lines, *table] + [remark(problem) for problem in report.problems] + summary_lines(report)


def summary_lines(report: Report) -> list[Line]:
    """What was found, and how much of the run that speaks for."""
    if is_unchecked(report):
        return [remark("nothing was checked" + ("" if report.problems else f": {why_unchecked(report)}"))]
    coverage = report.coverage
    lines = [remark(f"{found_words(report.findings)}; {seen_words(report)}{_ending(report)}")]
    if any(finding.is_new is not None for finding in report.findings):
        new = [location(finding.cause) for finding in report.findings if finding.is_new]
        lines.append(remark(f"not in the baseline: {', '.join(new)}" if new else "nothing is new against the baseline"))
    if coverage.unseen:
        lines.append(remark(f"not seen: {'; '.join(coverage.unseen)}"))
    if missing := missing_words(report):
        lines.append(remark(f"not in this report: {missing}"))
    if report.unfinished and report.exit_status >= 0:
        lines.append(remark(f"the report is unfinished: it covers the run's first {counted(coverage.steps, 'step')}"))
    return lines


def _ending(report: Report) -> str:
    """How the program failed, unless an error among the findings tells."""
    is_told = report.exit_status > 0 and any(finding.severity == "error" for finding in report.findings)
    if report.exit_status == 0 or is_told:
        return ""
    return f"; the program {failure_words(report)}{', which is not a gradient fault' * is_no_gradient_fault(report)}"


def remark(text: str) -> Line:
    """A line in gradsan's own voice."""
    return [("gradsan:", "headline"), (f" {text}", "")]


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
