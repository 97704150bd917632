"""Tells new findings from those in an earlier report."""

import re
from collections import Counter

from gradsan.findings.model import Finding
from gradsan.findings.report import Report


def fingerprint(finding: Finding) -> tuple[str, ...]:
    """What stays the same when lines move, or the project lies in another folder."""
    cause = finding.cause
    code = re.sub(r"\s+", "", cause.source[0].partition("#")[0]) if cause.source else str(cause.line)
    return finding.rule, re.split(r"[/\\]", cause.file)[-1], cause.function, code


def compare_with_baseline(report: Report, baseline: Report) -> None:
    """Each old error or warning excuses one finding, so a copy of a faulty line is new."""
    known = Counter(fingerprint(finding) for finding in baseline.findings if finding.severity != "note")
    # A report may hold no source, and then only the line can be compared.
    for finding in report.findings:
        key = fingerprint(finding)
        key = key if known[key] else (*key[:2], "", str(finding.cause.line))
        finding.is_new = None if finding.severity == "note" else not known[key]
        known[key] -= finding.is_new is False
