"""Decides whether an edit repairs a finding."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from gradsan.common.units import counted
from gradsan.findings.model import Change, Finding, Place, Remedy
from gradsan.repair.reruns import Rerun, Reruns
from gradsan.repair.traces import Trace, first_other_gradient, first_other_loss, other_lines
from gradsan.rules.base import RepairCheck
from gradsan.rules.catalog import RULES

_WRITES = {name for name, rule in RULES.items() if rule.repair_check is RepairCheck.SAME_AS_REFERENCE}
# A leak takes this long to show, and so to show that it is gone.
_FEWEST_STEPS = 40
_STEPS_AFTER_FAULT = 10
Line = tuple[str, int]


@dataclass
class Verdict:
    remedy: Remedy
    rerun: Rerun
    # A doubtful edit works, but also changes steps that had no fault. It is never applied, though it can be a rival.
    status: Literal["checked", "unchecked", "doubtful", "rejected"] = "checked"
    # What was compared; or why it is unchecked or rejected.
    facts: list[str] = field(default_factory=list)


class _Disagreement(Exception):
    """Two runs differ. That counts only if the first of them repeats itself."""

    def __init__(self, reason: str, *, in_reference: bool) -> None:
        super().__init__(reason)
        self.in_reference = in_reference


class _Rejection(Exception):
    pass


def _line(place: Place, changes: Sequence[Change] = ()) -> Line:
    """Where a place is after the changes. A changed line stands for the start of its change."""
    path, line = os.path.realpath(place.file), place.line
    for change in changes:
        if os.path.realpath(change.file) == path and change.line <= place.line:
            is_inside = place.line < change.line + len(change.old)
            line += change.line - place.line if is_inside else len(change.new) - len(change.old)
    return path, line


def _edited_lines(changes: Sequence[Change]) -> set[Line]:
    lines, shift = set(), 0
    for change in changes:
        lines |= {(os.path.realpath(change.file), change.line + shift + at) for at in range(len(change.new))}
        shift += len(change.new) - len(change.old)
    return lines


class Check:
    """The checks of one finding's candidates."""

    def __init__(self, reruns: Reruns, before: Rerun, finding: Finding, most_steps: int) -> None:
        self._reruns, self._before, self._finding = reruns, before, finding
        self._asks = RULES[finding.rule].repair_check
        self._fault_step = max([finding.step or 0, *(event.step or 0 for event in finding.events)])
        self.steps = min(most_steps, max(_FEWEST_STEPS, self._fault_step + _STEPS_AFTER_FAULT))

    def judge(self, remedy: Remedy) -> Verdict:
        after = self._reruns.run(self._before.workspace.changed(remedy.changes), self.steps)
        verdict = Verdict(remedy, after)
        try:
            verdict.facts.append(self._findings(remedy, after))
            verdict.facts.append(self._forward(after))
            verdict.facts.append(self._parameters(after))
            if self._asks is RepairCheck.SAME_AS_REFERENCE:
                self._against_reference(verdict)
            elif self._before.failed:
                self._earlier_updates(verdict)
        except _Rejection as rejection:
            verdict.status, verdict.facts = "rejected", [str(rejection)]
        except _Disagreement as disagreement:
            verdict.status, verdict.facts = "rejected", [str(disagreement)]
            if not self._repeats(disagreement.in_reference):
                verdict.status = "unchecked"
                verdict.facts = ["the finding is gone, but the program does not repeat its own numbers when seeded"]
        return verdict

    def _findings(self, remedy: Remedy, after: Rerun) -> str:
        finding, before, changes = self._finding, self._before, remedy.changes
        if after.report.timed_out or not after.report.processes:
            raise _Rejection("the edited program does not finish")
        near = _edited_lines(changes) | {_line(finding.cause, changes)}
        known = {(other.rule, _line(other.cause, changes)) for other in before.alarms if other is not finding}
        fresh = [other for other in after.alarms if (other.rule, _line(other.cause)) not in known]
        # A fault that stopped the program hides those after it.
        may_uncover = before.failed or after.report.coverage.steps > before.report.coverage.steps
        for other in fresh:
            if _line(other.cause) in near and other.rule == finding.rule:
                raise _Rejection("the finding is still there")
            is_related = _line(other.cause) in near or self._shares_subject(other, remedy, after)
            if is_related or not may_uncover:
                raise _Rejection(f"it brings a new finding, {other.rule}: {other.message}")
        is_explained = any(other.severity == "error" for other in after.alarms)
        if after.failed and not is_explained:
            raise _Rejection(f"the edited program fails: {after.complaint}")
        if after.progress < min(before.progress, len([r for r in before.trace.only("pass") if r.step < self.steps])):
            raise _Rejection("the edited program stops earlier")
        if fresh or after.failed:
            return "the finding is gone, and the program goes on to another fault"
        return f"the finding is gone, and no new one appears in {counted(after.progress, 'backward pass')}"

    def _shares_subject(self, other: Finding, remedy: Remedy, after: Rerun) -> bool:
        """Whether a finding is the old fault in a new form, as when `retain_graph=True` leaves a stale value."""
        edited = _edited_lines(remedy.changes)
        if remedy.options.get("name") == "retain_graph":
            return other.rule in {"stale-value", "graph-leak", *_WRITES}
        is_silent = not after.failed
        return is_silent and other.rule == "gradient-cut" and any(_line(e.place) in edited for e in other.events[:2])

    def _forward(self, after: Rerun) -> str:
        """Up to the fault, the edit must change nothing."""
        before = self._before
        if before.failed:
            prefix = before.trace.before("error")
            ours = prefix.only("pass", *["error"] * (self._asks is not RepairCheck.NEW_LOSS))
            ours = [record for at, record in enumerate(ours) if record.kind == "pass" or at == len(ours) - 1]
        else:
            prefix = before.trace.before("update")
            ours = prefix.only("pass")
            ours = ours if prefix.only("update") and self._asks is not RepairCheck.TRAINS_MORE else ours[:1]
        theirs = after.trace.only("pass") + after.trace.only("error")[-1:]
        if (other := first_other_loss(ours, theirs)) is not None:
            raise _Disagreement(f"it changes the loss in step {other.step}, before the fault", in_reference=False)
        compared = sum(bool(record.losses) for record in ours[: len(theirs)])
        if compared == 0:
            return "the fault comes before the first loss, so there are no forward values to compare"
        return f"{counted(compared, 'loss')} before the fault {'is' if compared == 1 else 'are'} unchanged"

    def _earlier_updates(self, verdict: Verdict) -> None:
        ours, theirs = self._before.trace.before("error").only("update"), verdict.rerun.trace.only("update")
        if (other := first_other_gradient(ours, theirs)) is not None:
            verdict.status = "doubtful"
            verdict.facts = [f"the finding is gone, but the gradients change in step {other.step}, before the fault"]

    def _parameters(self, after: Rerun) -> str:
        before = self._before
        # Parameters that are made anew in each step are other ones in each run.
        steps = [record.step for record in before.trace.only("update") or before.trace.only("pass")]
        last = min(self._fault_step, after.report.coverage.steps - 1, self.steps - 1)
        fed = Trace([record for record in before.trace.records if record.step <= last]).fed()
        lost = fed - after.trace.fed(max(last, 0) if before.failed and not after.failed else 0)
        if lost and steps and after.progress:
            raise _Rejection(
                f"{counted(len(lost), 'parameter')} would lose {'its' if len(lost) == 1 else 'their'} gradient"
            )
        if self._asks is RepairCheck.TRAINS_MORE and before.trace.only("update") and after.trace.fed() <= fed:
            raise _Rejection("no further parameter is updated")
        return "no parameter loses its gradient"

    def _against_reference(self, verdict: Verdict) -> None:
        reference = self._reruns.run(self._before.workspace, self.steps, reference=True)
        after = verdict.rerun
        if any(finding.rule in _WRITES for finding in after.alarms):
            # Other writes are left, so this edit is judged with their harm taken away.
            after = self._reruns.run(after.workspace, self.steps, reference=True)
        count = min(reference.progress, after.progress)
        if count <= (self._before.progress if self._before.failed else 0):
            verdict.status = "unchecked"
            verdict.facts = [f"the finding is gone, but no reference run gets past it: {reference.complaint}"]
            return
        ours, theirs = reference.trace.only("pass"), after.trace.only("pass")
        loss, gradient = first_other_loss(ours, theirs), first_other_gradient(ours, theirs)
        # Other gradients lead to other losses in the steps after, so the earlier difference is the reason.
        if loss is not None and (gradient is None or loss.step <= gradient.step):
            reason = f"it changes the loss in step {loss.step}: the program relies on that write"
            raise _Disagreement(reason, in_reference=True)
        if gradient is not None:
            reason = f"the gradients in step {gradient.step} differ from those with the saved values kept intact"
            raise _Disagreement(reason, in_reference=True)
        if lines := other_lines(reference.trace, after.trace):
            twin = self._reruns.run(self._before.workspace, self.steps, reference=True, again=True)
            # Timings differ by themselves, though not always in the same lines.
            if not other_lines(reference.trace, twin.trace):
                raise _Rejection(f"it changes the numbers in line {min(lines) + 1} of the program's output")
        verdict.facts.append(
            f"losses and gradients in {counted(count, 'backward pass')} equal those of a reference run, "
            "in which backward reads copies of what forward saved"
        )

    def _repeats(self, in_reference: bool) -> bool:
        workspace = self._before.workspace
        first = self._reruns.run(workspace, self.steps, reference=True) if in_reference else self._before
        second = self._reruns.run(workspace, self.steps, reference=in_reference, again=True)
        ours, theirs = first.trace.records, second.trace.records
        return first_other_loss(ours, theirs) is None and first_other_gradient(ours, theirs) is None
