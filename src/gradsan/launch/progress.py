"""Turns what the spool holds into a report, while the program runs and at its end."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gradsan.common import debug
from gradsan.findings.divergence import Progress, compare_ranks
from gradsan.findings.filters import is_selected, silencing_comment
from gradsan.findings.health import Health
from gradsan.findings.merge import identity, merge_coverage
from gradsan.findings.model import Coverage, Finding, Silenced
from gradsan.findings.report import Report
from gradsan.findings.traces import shortened
from gradsan.launch.spool import Spool
from gradsan.settings import Settings

# The supervisor shares its cores with the program, so it rests this many times as long as a chore took.
_REST = 50


@dataclass
class Chore:
    """Work that is repeated when there is news, but not too often."""

    seconds: float
    is_wanted: bool = False
    _due: float = 0.0

    def run(self, work: Callable[[], object], *, is_urgent: bool = False) -> None:
        if is_urgent or (self.is_wanted and time.monotonic() >= self._due):
            began, self.is_wanted = time.process_time(), False
            work()
            self._due = time.monotonic() + max(self.seconds, min(_REST * (time.process_time() - began), 60))


@dataclass
class Reporter:
    command: Sequence[str]
    settings: Settings
    spool: Spool
    complete: Callable[[Finding], Finding]
    _divergences: list[Finding] = field(default_factory=list)
    _silenced: list[Silenced] = field(default_factory=list)
    _health: Health | None = None
    # A large model's health takes seconds, which a report with a new finding should not wait for.
    _summing: Chore = field(default_factory=lambda: Chore(0.0))

    def compare(self, progress: Progress = "running") -> None:
        try:
            found = compare_ranks(self.spool.traces(), progress)
        except Exception as error:  # our bug must not cost the other findings
            debug.swallow("comparing ranks", error)
            self.spool.add_problem(f"could not compare the ranks: {error!r}")
            return
        found = [finding for finding in found if is_selected(finding.rule, self.settings)]
        self._divergences = [finding for finding in found if not silencing_comment(finding)]
        self._silenced = list(filter(None, map(silencing_comment, found)))
        for finding in self._divergences:
            self.spool.offer_confirmation(finding)

    def _sum_up_health(self) -> None:
        try:
            self._health = self.spool.health()
        except Exception as error:  # our bug must not cost the findings
            debug.swallow("summing up the health", error)
            self.spool.add_problem(f"could not sum up the health: {error!r}")

    def findings(self, *, failed: bool | None = None) -> list[Finding]:
        return self.spool.findings(failed=failed, others=self._divergences)

    def so_far(self) -> Report:
        """What stands if the supervisor is killed now."""
        self._summing.is_wanted = True
        self._summing.run(self._sum_up_health)
        report = self._report(unfinished=True)
        return self._with_findings(report, failed=None)

    def final(self, status: int, *, timed_out: bool, unfinished: bool) -> Report:
        self._sum_up_health()
        report = self._report(unfinished=unfinished)
        report.exit_status, report.timed_out = status, timed_out
        self.compare("ended" if report.is_whole_run else "cut short")
        return self._with_findings(report, failed=status != 0)

    def _with_findings(self, report: Report, *, failed: bool | None) -> Report:
        report.findings = list(map(self.complete, self.findings(failed=failed)))
        report.coverage = merge_coverage([report.coverage, Coverage(silenced=self._silenced)])
        return report

    def _report(self, *, unfinished: bool) -> Report:
        processes = self.spool.processes()
        coverage = merge_coverage(process.coverage for process in processes)
        return Report(
            command=list(self.command),
            unfinished=unfinished,
            stopped=self.settings.steps is not None and coverage.steps >= self.settings.steps,
            findings=[],
            coverage=coverage,
            processes=processes,
            problems=self.spool.problems,
            traces=shortened(self.spool.traces()),
            health=self._health,
        )


class Follower:
    """Passes the news on while the program runs."""

    def __init__(
        self,
        reporter: Reporter,
        on_findings: Callable[[list[Finding]], None] | None,
        on_report: Callable[[Report], object] | None,
    ) -> None:
        self._reporter, self._on_findings, self._on_report = reporter, on_findings, on_report
        # The first report replaces that of an earlier run.
        self._comparing, self._saving = Chore(1.0), Chore(2.0, is_wanted=True)
        self._saved: set[object] = set()
        self._was_ending = False

    def poll(self, *, is_ending: bool) -> None:
        """`is_ending`: the supervisor was told to end, so it may be killed before the program has."""
        reporter, has_news = self._reporter, self._reporter.spool.poll()
        if not (self._on_findings or self._on_report):
            return
        is_urgent, self._was_ending = is_ending and not self._was_ending, is_ending
        self._saving.is_wanted |= has_news or self._comparing.is_wanted
        self._comparing.is_wanted |= has_news
        has_news |= self._comparing.is_wanted
        self._comparing.run(lambda: reporter.compare("cut short" if is_ending else "running"), is_urgent=is_urgent)
        findings = reporter.findings() if has_news else None
        if findings is not None:
            alarms: set[object] = {identity(finding) for finding in findings if finding.severity != "note"}
            is_urgent, self._saved = is_urgent or alarms != self._saved, alarms
        # Saved first, so that a finding on the screen is also in the files.
        if save := self._on_report:
            self._saving.run(lambda: save(reporter.so_far()), is_urgent=is_urgent)
        if findings is not None and self._on_findings:
            self._on_findings(findings)
