"""Builds a finding, event by event."""

from dataclasses import replace

from gradsan.findings.model import Event, Finding, Remedy, Severity
from gradsan.history.sites import Stack
from gradsan.source.spots import Spot, innermost

Where = Spot | Stack
# The goal of every remedy that lets backward read the values which forward used.
KEEP_VALUES = "keep the old values"
DETACH = "detach"


def spot_at(where: Where) -> Spot:
    return where if isinstance(where, Spot) else innermost(where)


class Story:
    def __init__(self, rule: str, message: str, cause: Where, step: int | None, severity: Severity = "error") -> None:
        self.finding = Finding(rule, severity, message, spot_at(cause).place, step=step)

    def then(self, where: Where, label: str, step: int | None = None) -> "Story":
        """Add the next event. One whose place is unknown is left out."""
        if where and spot_at(where).place.line:
            self.finding.events.append(Event(spot_at(where).place, label, step))
        return self

    def in_every_step(self) -> None:
        """Drop the step numbers of the events so far."""
        self.finding.events = [replace(event, step=None) for event in self.finding.events]

    def note(self, text: str) -> "Story":
        self.finding.notes.append(text)
        return self

    def rival(self, message: str) -> "Story":
        """Advice that only the author can weigh against the edits."""
        self.finding.remedies.append(Remedy(message, is_rival=True))
        return self

    def help(self, message: str, edit: str = "", *places: Where, goal: str = "", **options: str | None) -> "Story":
        """Propose a repair. The kinds of `edit` are listed in `gradsan.repair.edits`."""
        given = {name: value for name, value in options.items() if value is not None}
        at = tuple(spot_at(where).place for where in places)
        self.finding.remedies.append(Remedy(message, edit, at, given, goal=goal))
        return self
