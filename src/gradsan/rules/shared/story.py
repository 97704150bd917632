"""Builds a finding, event by event."""

from dataclasses import replace

from gradsan.findings.model import Event, Finding, Remedy, Severity
from gradsan.history.values import Stack
from gradsan.source.syntax import Syntax, innermost

# The goal of every remedy that lets backward read the values which forward used.
KEEP_VALUES = "keep the old values"
DETACH = "detach"
TRY_EAGER = "the line inside the compiled region is not proved: `gradsan run --eager` runs it eagerly, to find it"


def _syntax(at: Syntax | Stack) -> Syntax:
    return at if isinstance(at, Syntax) else innermost(at)


class Story:
    def __init__(
        self, rule: str, message: str, cause: Syntax | Stack, step: int | None, severity: Severity = "error"
    ) -> None:
        self.finding = Finding(rule, severity, message, _syntax(cause).place, step=step)

    def then(self, at: Syntax | Stack, label: str, step: int | None = None) -> "Story":
        """Add the next event. One whose place is unknown is left out."""
        if at and _syntax(at).place.line:
            self.finding.events.append(Event(_syntax(at).place, label, step))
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

    def help(
        self, message: str, edit: str = "", *places: Syntax | Stack, goal: str = "", **options: str | None
    ) -> "Story":
        """Propose a repair. The kinds of `edit` are listed in `gradsan.repair.edits`."""
        given = {name: value for name, value in options.items() if value is not None}
        located = tuple(_syntax(at).place for at in places)
        self.finding.remedies.append(Remedy(message, edit, located, given, goal=goal))
        return self
