"""Repairs one finding after another, since one fault can hide the next."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from gradsan.findings.model import Finding, Remedy
from gradsan.repair.checks import PARTING, Check, Verdict
from gradsan.repair.reruns import Rerun, Reruns
from gradsan.repair.traces import trains_alike
from gradsan.repair.workspace import Workspace

MOST_REPAIRS = 12
_MOST_CANDIDATES = 6


class Progress(Protocol):
    def found(self, finding: Finding) -> None: ...

    def trying(self, remedy: Remedy) -> None: ...

    def judged(self, verdict: Verdict) -> None: ...

    def undecided(self, finding: Finding, choices: list[Remedy]) -> None: ...

    def unrepaired(self, finding: Finding) -> None: ...

    def say(self, text: str) -> None: ...


@dataclass
class Outcome:
    # The last run, with all of `repairs` in place.
    rerun: Rerun
    repairs: list[Verdict] = field(default_factory=list)

    @property
    def checked(self) -> Workspace:
        """The edits up to the first unchecked one, which those after it build on."""
        workspace = Workspace(self.rerun.workspace.originals)
        for verdict in self.repairs:
            if verdict.status != "checked":
                break
            workspace = verdict.rerun.workspace
        return workspace


def search(reruns: Reruns, first: Rerun, most_steps: int, progress: Progress) -> Outcome:
    outcome = Outcome(first)
    given_up: set[tuple[str, str, tuple[str, ...]]] = set()
    is_whole = True
    while len(outcome.repairs) < MOST_REPAIRS:
        finding = next((each for each in outcome.rerun.alarms if _identity(each) not in given_up), None)
        if finding is None:
            if is_whole or outcome.rerun.failed:
                break
            progress.say(f"running the repaired program for up to {most_steps:,} steps, to look for later faults")
            outcome.rerun, is_whole = reruns.survey(outcome.rerun.workspace, most_steps), True
            continue
        progress.found(finding)
        check = Check(reruns, outcome.rerun, finding, most_steps, progress.say)
        verdict = choose(finding, check.judge, progress)
        if verdict is None:
            given_up.add(_identity(finding))
            continue
        outcome.repairs.append(verdict)
        outcome.rerun = verdict.whole or verdict.rerun
        is_whole = bool(verdict.whole) or verdict.rerun.report.coverage.steps < check.steps or check.steps == most_steps
        if not is_whole and not verdict.rerun.failed:
            # A short run's warnings may be ones that the rest of the program disproves.
            outcome.rerun.report.findings = [each for each in verdict.rerun.alarms if each.severity == "error"]
    return outcome


def choose(finding: Finding, judge: Callable[[Remedy], Verdict], progress: Progress) -> Verdict | None:
    """The first edit that passes, unless another that passes too would give different results."""
    passed: list[Verdict] = []
    doubtful: list[Verdict] = []
    tried = set()
    advice = [remedy for remedy in finding.remedies if remedy.is_rival and not remedy.edit]
    for remedy in [remedy for remedy in finding.remedies if remedy.changes][:_MOST_CANDIDATES]:
        settled = [*advice, *(each.remedy for each in passed), *(v.remedy for v in doubtful if v.remedy.is_rival)]
        if remedy.changes in tried or (remedy.goal and any(each.goal == remedy.goal for each in settled)):
            continue
        tried.add(remedy.changes)
        progress.trying(remedy)
        verdict = judge(remedy)
        progress.judged(verdict)
        if verdict.status != "rejected":
            (doubtful if verdict.status == "doubtful" else passed).append(verdict)
    best = min(passed, key=lambda verdict: (verdict.status != "checked", verdict.rerun.failed), default=None)
    parting = next((each.remedy for each in doubtful if each.parts_names), None)
    # If another edit parts the names and changes nothing, the difference had another reason, such as a dtype.
    if parting is not None and (parting.is_rival or not any(each.remedy.edit in PARTING for each in passed)):
        progress.undecided(finding, _both_meanings(parting, best.remedy if best else None, advice))
        return None
    if best is None:
        progress.unrepaired(finding)
        return None
    passed += [each for each in doubtful if not each.remedy.goal or each.remedy.goal != best.remedy.goal]
    others = [v.remedy for v in passed if v is not best and not trains_alike(best.rerun.trace, v.rerun.trace)]
    others += advice
    if others:
        progress.undecided(finding, [best.remedy, *others])
        return None
    return best


def _both_meanings(parting: Remedy, keeping: Remedy | None, advice: list[Remedy]) -> list[Remedy]:
    """The repairs of a write that a second name reads."""
    name = f"`{parting.options['other']}`" if "other" in parting.options else "the other name"
    if not parting.is_rival:
        parting = replace(parting, message=f"if {name} should keep its old values, {parting.message}")
    if keeping is None and advice:
        return [parting, *advice]
    keeping = keeping or Remedy("keep the write, and make it on a clone that both names share")
    return [parting, replace(keeping, message=f"if {name} should see the write, {keeping.message}"), *advice]


def _identity(finding: Finding) -> tuple[str, str, tuple[str, ...]]:
    """By its text, since edits move lines."""
    return finding.rule, finding.cause.file, finding.cause.source
