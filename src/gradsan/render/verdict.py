"""The first lines of a page: what ran, how it ended, and what was found."""

import re
import shlex
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal

from gradsan.common.units import counted
from gradsan.findings.ranges import rank_words
from gradsan.findings.report import Crash, Report
from gradsan.render import summary

_PYTHON = re.compile(r"python[\d.]*(\.exe)?")
_LAUNCHERS = ("torch.distributed", "accelerate", "deepspeed")

Tone = Literal["error", "warning", "note", "clean"]


@dataclass(frozen=True)
class Verdict:
    tone: Tone
    headline: str
    # The sentences below the headline.
    account: str
    # Each different exception, with the ranks that it ended.
    crashes: list[tuple[Crash, str]]


def verdict(report: Report) -> Verdict:
    crashes = _crashes(report)
    trouble, found = _trouble(report, has_crashes=bool(crashes)), _found(report)
    new = {finding.severity for finding in report.findings if finding.is_new is not False}
    tone: Tone = "clean"
    if report.exit_status or "error" in new:
        tone = "error"
    elif trouble or report.problems or "warning" in new:
        tone = "warning"
    elif any(finding.is_new is False for finding in report.findings):
        tone = "note"
    # "No findings" is no headline for a run that went wrong.
    headline = f"{trouble}; {found}" if trouble and report.findings else trouble or found
    return Verdict(tone, _capital(headline), " ".join(_account(report, has_trouble=bool(trouble))), crashes)


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def _trouble(report: Report, *, has_crashes: bool) -> str:
    if report.exit_status:
        return f"the program {summary.failure_words(report)}"
    if summary.is_unchecked(report):
        return "nothing was checked"
    if report.unfinished or report.timed_out:
        return "the run is unfinished"
    if has_crashes:
        return "one of the program's processes failed"
    return "" if report.coverage.backward_passes or report.findings else "no backward pass was seen"


def _found(report: Report) -> str:
    rest = [finding for finding in report.findings if finding.is_new is not False]
    if known := len(report.findings) - len(rest):
        return f"{summary.found_words(rest) if rest else 'no new findings'}, and {known:,} known from the baseline"
    return summary.found_words(rest)


def _account(report: Report, *, has_trouble: bool) -> list[str]:
    sentences = [_ending(report)]
    if summary.is_unchecked(report):
        sentences.append("Nothing was checked" + ("." if report.problems else f": {summary.why_unchecked(report)}."))
    elif summary.is_no_gradient_fault(report):
        sentences.append("The error is not a gradient fault.")
    if has_trouble and report.coverage.backward_passes and not report.findings:
        sentences.append("There were no findings up to there.")
    return sentences


def _ending(report: Report) -> str:
    status, steps = report.exit_status, counted(report.coverage.steps, "step")
    if len(report.runs) > 1:
        asides = " `--steps` stopped at least one." * report.stopped + " Not all had finished." * report.unfinished
        return f"This page merges {len(report.runs):,} runs, of up to {steps}.{asides}"
    if not report.command and not status and not report.unfinished:
        return "The report does not record how the program ended."
    if report.unfinished and not status:
        return f"This report covers its first {steps}: the program was still running, or was told to end."
    ended = summary.status_words(status) if status < 0 else f"exited with status {status}"
    if report.stopped:
        return f"`--steps` stopped the program after {steps}" + (f", and it {ended}." if status else ".")
    if report.timed_out:
        return f"The program reached gradsan's time limit after {steps}, and {ended}."
    if report.processes:
        ended += f" after {steps}" if report.coverage.steps else " before it had completed a step"
    return f"The program {ended}."


def _crashes(report: Report) -> list[tuple[Crash, str]]:
    groups: dict[object, tuple[Crash, set[int]]] = {}
    for process in report.processes:
        if crash := process.crash:
            _, ranks = groups.setdefault((crash.error, crash.message, crash.place), (crash, set()))
            ranks.update([] if process.rank is None else [process.rank])
    return [(crash, rank_words(sorted(ranks)) if ranks else "") for crash, ranks in groups.values()]


def command_words(command: list[str]) -> str:
    """Without the folder of the interpreter, which is long and tells little."""
    if command and _PYTHON.fullmatch(name := PurePath(command[0]).name):
        command = [name, *command[1:]]
    return shlex.join(command)


def program_name(command: list[str]) -> str:
    """The script or module, also behind a launcher such as torchrun. Empty if the command is."""
    for before, word in zip(["", *command], command, strict=False):
        if word.endswith((".py", ".sh")) or (before == "-m" and not word.startswith(_LAUNCHERS)):
            return PurePath(word).name
    return PurePath(command[0]).name if command else ""
