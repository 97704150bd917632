"""Show findings while the program runs, each once."""

from gradsan.cli.output import Output
from gradsan.findings.baseline import compare_with_baseline
from gradsan.findings.merge import identity
from gradsan.findings.model import Finding
from gradsan.findings.ranges import rank_words
from gradsan.findings.report import Report
from gradsan.render.excerpt import location
from gradsan.render.terminal import entry_lines, remark
from gradsan.repair.suggest import with_changes


class LiveDisplay:
    def __init__(self, output: Output, baseline: Report | None = None) -> None:
        self._output, self._baseline = output, baseline
        self._shown: dict[tuple[str, str, int], Finding] = {}

    def update(self, findings: list[Finding]) -> None:
        """Print new errors and warnings. Notes wait for the end."""
        if self._baseline is not None:
            compare_with_baseline(findings, self._baseline)
        self._amend(findings, final=False)
        for finding in findings:
            if finding.severity != "note" and identity(finding) not in self._shown:
                self._shown[identity(finding)] = finding
                self._output.write(entry_lines(finding if finding.is_new is False else with_changes(finding)))

    def finish(self, report: Report, *, with_health: bool = False) -> None:
        self._amend(report.findings, final=True)
        self._output.write_report(report, self._shown, with_health=with_health)

    def _amend(self, findings: list[Finding], *, final: bool) -> None:
        """Say in one line what has changed about a finding that is already on the screen."""
        current = {identity(finding): finding for finding in findings}
        for key, shown in list(self._shown.items()):
            now = current.get(key)
            if now is not None and now.is_new and shown.is_new is False:
                # A copy of its line has taken its place in the baseline, so it is yet to be told in full.
                del self._shown[key]
                continue
            if now is None:
                # While the program runs it may only be waiting for the exit status again.
                if not final:
                    continue
                news = "is withdrawn: the rest of the run disproved it"
            elif now.severity != shown.severity:
                news = f"is now {'an' if now.severity == 'error' else 'a'} {now.severity}: {now.message}"
            elif final and now.is_new is not False and len(now.ranks) > len(shown.ranks):
                news = f"was found on {rank_words(now.ranks)}"
            else:
                continue
            self._output.write([remark(f"{shown.severity}[{shown.rule}] at {location(shown.cause)} {news}")])
            if now is not None:
                self._shown[key] = now
