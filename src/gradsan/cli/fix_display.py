"""Tells what `gradsan fix` is doing, and why."""

from dataclasses import replace

from gradsan.cli.output import Output
from gradsan.common.units import counted
from gradsan.findings.model import Finding, Remedy
from gradsan.render.terminal import finding_lines, remark, remedy_lines
from gradsan.render.text import short_path
from gradsan.repair.checks import Verdict
from gradsan.repair.search import MOST_REPAIRS, Outcome

_ROLES = {"checked": "added", "unchecked": "warning", "doubtful": "warning", "rejected": "removed"}


class FixDisplay:
    def __init__(self, output: Output) -> None:
        self._output = output
        self._file = ""

    def say(self, text: str) -> None:
        self._output.write([remark(text)])

    def found(self, finding: Finding) -> None:
        self._file = finding.cause.file
        self._output.write([[], *finding_lines(replace(finding, remedies=[]))])

    def trying(self, remedy: Remedy) -> None:
        self._output.write(list(remedy_lines(remedy, self._file, 4, "trying")))

    def judged(self, verdict: Verdict) -> None:
        role = _ROLES[verdict.status]
        self._output.write([[(f"  {verdict.status}", role), (f": {fact}", "")] for fact in verdict.facts])

    def undecided(self, finding: Finding, choices: list[Remedy]) -> None:
        self.say("these repairs give different results, and no run can tell which you meant. The choice is yours:")
        for number, remedy in enumerate(choices, 1):
            self._output.write(list(remedy_lines(remedy, self._file, 4, f"choice {number}")))

    def unrepaired(self, finding: Finding) -> None:
        was_tried = any(remedy.changes for remedy in finding.remedies)
        self.say("no edit passed the checks" if was_tried else "there is no mechanical edit for this")
        for remedy in finding.remedies:
            if not remedy.changes:
                self._output.write(list(remedy_lines(remedy, self._file, 4)))

    def finish(self, outcome: Outcome, *, write: bool, is_written: bool) -> None:
        rerun, repairs = outcome.rerun, outcome.repairs
        checked = next((at for at, verdict in enumerate(repairs) if verdict.status != "checked"), len(repairs))
        parts = []
        if checked:
            files = ", ".join(map(short_path, outcome.checked.edited))
            pending = "not written" if write else "in the patch; `--write` applies it"
            done = f"written to {files}" if is_written else pending
            parts.append(f"{counted(checked, 'checked repair')} {done}")
        if len(repairs) > checked:
            fate = "not written; run without `--write` to see the patch" if write else "in the patch"
            parts.append(f"{counted(len(repairs) - checked, 'unchecked repair')} {fate}")
        if rerun.alarms:
            stopped = f" (it stops after {MOST_REPAIRS} repairs)" * (len(repairs) == MOST_REPAIRS)
            parts.append(f"{counted(len(rerun.alarms), 'finding')} left{stopped}")
        is_unexplained = rerun.failed and not any(finding.severity == "error" for finding in rerun.alarms)
        error = rerun.trace.crash or rerun.complaint or f"exit status {rerun.report.exit_status}"
        if is_unexplained and not repairs:
            parts.append(f"the program fails for a reason outside autograd: {error}")
        nothing = f"nothing to repair in {counted(rerun.report.coverage.backward_passes, 'backward pass')}"
        self._output.write([[]] * bool(repairs or rerun.alarms) + [remark("; ".join(parts) or nothing)])
        if is_unexplained and repairs:
            self.say(f"the program now reaches this other error: {error}")
