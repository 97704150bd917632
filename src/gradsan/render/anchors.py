"""The names by which a page's findings are linked to."""

import re

from gradsan.findings.baseline import digest, twin_numbers
from gradsan.findings.model import Finding


def anchors(findings: list[Finding]) -> list[str]:
    """One unique id for each finding, without the `#`. It outlasts moved lines and other findings."""
    return [
        f"{re.sub('[^a-z0-9]+', '-', finding.rule)}-{digest(finding)[:8]}" + (f"-{number}" if number > 1 else "")
        for finding, number in zip(findings, twin_numbers(findings), strict=True)
    ]
