"""A report for the tests of the page's frame."""

from gradsan.findings.model import Coverage, Event, Finding, Place, Silenced
from gradsan.findings.report import Crash, Process, Report

FILE = "experiments/vision_transformer/train_with_augmentation.py"


def busy_report(line=10):
    """A failed run with long names, one new finding and two known ones."""
    places = [Place(FILE, line + n, 1, source=(f"h{n} = " + "layer(x) + " * 20,)) for n in range(3)]
    findings = [
        Finding(rule, "warning", "a fault", place, [Event(place, "here")] * 4, step=100 * n, is_new=n == 0)
        for n, (rule, place) in enumerate(zip(["graph-leak", "not-optimized", "stale-gradient"], places, strict=True))
    ]
    coverage = Coverage(300, 300, 48, ["compiled regions"], [Silenced("hidden-write", "a write", FILE, 3)])
    crash = Crash("ValueError", message="x" * 500 + "\nthe last line", place=places[0])
    return Report(
        command=["/env/bin/python", FILE, "--output=" + "o" * 90],
        exit_status=1,
        findings=findings,
        coverage=coverage,
        processes=[Process(1, None, coverage, crash)],
        baselines=["main.json"],
    )
