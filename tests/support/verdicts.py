"""Puts an edit of a test's own choosing to the checks of `gradsan fix`."""

from forked_fix import STEPS, survey

from gradsan.findings.model import Change, Remedy
from gradsan.repair.checks import Check


def judged(path, *texts, finding=None):
    """The verdict on replacing texts, given as old, new, old, new; each old one is in exactly one line."""
    reruns, first = survey(path)
    lines, changes = list(enumerate(path.read_text().splitlines(), 1)), []
    for old, new in zip(texts[::2], texts[1::2], strict=True):
        [(number, line)] = [(number, line) for number, line in lines if old in line]
        changes.append(Change(str(path), number, (line,), tuple(line.replace(old, new).split("\n"))))
    verdict = Check(reruns, first, finding or first.alarms[0], STEPS).judge(Remedy("", changes=tuple(changes)))
    return f"{verdict.status}: {verdict.facts[-1]}"
