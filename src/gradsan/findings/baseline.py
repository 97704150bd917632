"""Tells new findings from those in an earlier report."""

import json
import re
from collections import Counter
from hashlib import sha256

from gradsan.findings.model import Finding
from gradsan.findings.report import Report


def fingerprint(finding: Finding) -> tuple[str, ...]:
    """What stays the same when lines move, or the project lies in another folder."""
    cause = finding.cause
    code = re.sub(r"\s+", "", cause.source[0].partition("#")[0]) if cause.source else str(cause.line)
    return finding.rule, re.split(r"[/\\]", cause.file)[-1], cause.function, code


def digest(finding: Finding) -> str:
    return sha256(json.dumps(fingerprint(finding)).encode()).hexdigest()


def twin_numbers(findings: list[Finding]) -> list[int]:
    """Numbers the findings that share a fingerprint from 1, in source order, which no run can change."""
    seen: Counter[tuple[str, ...]] = Counter()
    numbers = [0] * len(findings)
    for index, finding in sorted(enumerate(findings), key=lambda pair: (pair[1].cause.file, pair[1].cause.line)):
        seen[key := fingerprint(finding)] += 1
        numbers[index] = seen[key]
    return numbers


def compare_with_baseline(findings: list[Finding], baseline: Report) -> None:
    """Each old error or warning excuses one finding, so a copy of a faulty line is new."""
    known = Counter(fingerprint(finding) for finding in baseline.findings if finding.severity != "note")
    # A report may hold no source, and then only the line can be compared.
    for finding in findings:
        key = fingerprint(finding)
        key = key if known[key] else (*key[:2], "", str(finding.cause.line))
        finding.is_new = None if finding.severity == "note" else not known[key]
        known[key] -= finding.is_new is False
