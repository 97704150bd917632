"""Decides what becomes of a finding: merged, silenced, fatal, survived or withdrawn."""

import math
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from gradsan.common import debug
from gradsan.findings.filters import is_selected, silencing_comment
from gradsan.findings.model import Coverage, Finding, Place, Silenced, Sink
from gradsan.rules.catalog import RULES
from gradsan.settings import Settings

_ERRORS_REMEMBERED = 32
_MOST_FINDINGS = 200
_MOST_FOLDED = 20
_SURVIVED = "survived"

# Exceptions cannot be referred to weakly, and holding one would keep its frames' tensors alive.
Token = tuple[int, type, str]


def token_of(error: BaseException) -> Token:
    return id(error), type(error), str(error.args[0])[:200] if error.args and isinstance(error.args[0], str) else ""


def key_of(finding: Finding) -> str:
    return f"{finding.rule} {finding.cause.file}:{finding.cause.line}"


def _end(place: Place) -> float:
    """The column at which a place leaves its first line."""
    return place.end_column if place.end_column and place.end_line == place.line else math.inf


@dataclass
class _Raised:
    findings: list[Finding]
    is_settled: bool = False


class Verdicts:
    """One watcher's findings."""

    def __init__(self, settings: Settings, sink: Sink) -> None:
        self._settings, self._sink = settings, sink
        self._standing: dict[str, Finding] = {}
        # The keys of those that stood before `start_afresh`.
        self._earlier: set[str] = set()
        # Notes are folded, so that a correct program gets a line or two at most.
        self._notes: dict[str, dict[str, Finding]] = {}
        self._raised: OrderedDict[Token, _Raised] = OrderedDict()
        self._silenced: dict[str, Silenced] = {}
        self.has_unsettled = False
        self.overflowed = False

    @property
    def has_alarms(self) -> bool:
        return bool(self._standing or self._earlier)

    def start_afresh(self) -> None:
        """A new notebook cell runs: a fault that happens again in it is news again."""
        self._earlier.update(self._standing)
        self._standing.clear()

    def report(self, finding: Finding) -> bool:
        """Returns whether it is a new error or warning."""
        key = key_of(finding)
        if key in self._standing:
            return False
        reason = "silenced" if self._silences(finding) else self._superseded(finding)
        debug.log(f"{finding.severity} {key} is {reason or 'reported'}: {finding.message}")
        if reason:
            return False
        if finding.severity == "note":
            self._fold(finding.rule, finding)
            return False
        if len(self._standing) >= _MOST_FINDINGS:
            self.overflowed = True
            return False
        self._unfold(finding.rule, key)
        self._standing[key] = finding
        self._sink.publish(key, finding)
        return True

    def _silences(self, finding: Finding) -> bool:
        """Whether it is turned off. What a comment turns off is remembered, since no setting tells of it."""
        if not is_selected(finding.rule, self._settings):
            return True
        comment = silencing_comment(finding)
        if comment is not None and len(self._silenced) < _MOST_FINDINGS:
            self._silenced.setdefault(key_of(finding), comment)
        return comment is not None

    def _superseded(self, finding: Finding) -> str:
        """Any alarm on its line makes a note needless. A warning goes only if it has the same cause."""
        for other in self._standing.values() if finding.severity != "error" else ():
            ours, theirs = finding.cause, other.cause
            is_apart = (ours.column or 0) >= _end(theirs) or (theirs.column or 0) >= _end(ours)
            is_covered = finding.severity == "note" or (finding.rule in RULES[other.rule].supersedes and not is_apart)
            if is_covered and (ours.file, ours.line) == (theirs.file, theirs.line):
                return f"superseded by {other.rule}"
        return ""

    def withdraw(self, finding: Finding) -> None:
        key = key_of(finding)
        debug.log(f"{key} is withdrawn")
        self._silenced.pop(key, None)
        self._unfold(finding.rule, key)
        if self._standing.pop(key, None) is not None or key in self._earlier:
            self._earlier.discard(key)
            self._sink.withdraw(key)

    def raised(self, token: Token, findings: list[Finding], causes: Iterable[Token]) -> list[Finding]:
        """PyTorch raised. Returns the findings that are not silenced."""
        self.survived(except_for=set(causes))
        shown = [finding for finding in findings if not self._silences(finding)]
        self._raised[token] = _Raised(shown)
        self.has_unsettled = True
        if len(self._raised) > _ERRORS_REMEMBERED:
            self._raised.popitem(last=False)
        for finding in shown:
            if key_of(finding) not in self._standing and key_of(finding) not in self._earlier:
                self._sink.publish(key_of(finding), finding, if_fatal=True)
        return shown

    def fatal(self, tokens: Iterable[Token]) -> None:
        """These errors ended the program, or one of its threads."""
        for token in tokens:
            raised = self._raised.pop(token, None)
            for finding in raised.findings if raised else ():
                self._unfold(_SURVIVED, key_of(finding))
                self.report(finding)

    def survived(self, except_for: Iterable[Token] = ()) -> None:
        """The program went on after the errors raised so far."""
        for token, raised in list(self._raised.items()):
            if raised.is_settled or token in except_for:
                continue
            raised.is_settled = True
            for finding in raised.findings:
                if key_of(finding) not in self._standing and key_of(finding) not in self._earlier:
                    self._sink.withdraw(key_of(finding))
                    message = f"{finding.message}; the program caught the error"
                    self._fold(_SURVIVED, replace(finding, severity="note", message=message))
        self.has_unsettled = not all(raised.is_settled for raised in self._raised.values())

    def cover(self, coverage: Coverage) -> None:
        unseen = [*coverage.unseen, *[f"findings after the first {_MOST_FINDINGS}"] * self.overflowed]
        self._sink.cover(replace(coverage, unseen=unseen, silenced=list(self._silenced.values())))

    def _fold(self, group: str, note: Finding) -> None:
        notes = self._notes.setdefault(group, {})
        if key_of(note) not in notes and len(notes) < _MOST_FOLDED:
            notes[key_of(note)] = note
            self._publish_notes(group)

    def _unfold(self, group: str, key: str) -> None:
        if self._notes.get(group, {}).pop(key, None) is not None:
            self._publish_notes(group)

    def _publish_notes(self, group: str) -> None:
        notes = list(self._notes[group].values())
        if not notes:
            self._sink.withdraw(f"notes {group}")
            return
        first, *rest = notes
        others = [f"{note.cause.file}:{note.cause.line}: {note.message}" for note in rest]
        message = f"{first.message} (and {len(rest)} more like it)" if rest else first.message
        self._sink.publish(f"notes {group}", replace(first, message=message, notes=[*first.notes, *others]))
