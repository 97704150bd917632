"""Which of several findings on one line are kept."""

import pytest
from forked import _Sink, run_file, write_program

from gradsan.findings.model import Coverage, Finding, Place, Silenced
from gradsan.session.verdicts import Verdicts
from gradsan.settings import Settings


def finding(rule, severity="warning", columns=(1, 10), line=7):
    return Finding(rule, severity, "", Place("train.py", line, columns[0], line, columns[1]))


@pytest.mark.parametrize(
    ("second", "is_kept"),
    [
        (finding("stale-gradient"), True),
        (finding("not-optimized"), False),
        (finding("not-optimized", columns=(3, 6)), False),
        (finding("not-optimized", columns=(10, 20)), True),
        (finding("not-optimized", line=8), True),
        (finding("not-optimized", "error"), True),
        (finding("stale-gradient", "note", columns=(10, 20)), False),
    ],
)
def test_a_warning_gives_way_only_to_one_with_the_same_cause(second, is_kept):
    sink = _Sink()
    verdicts = Verdicts(Settings(), sink)
    verdicts.report(finding("gradient-cut"))
    verdicts.report(second)
    assert [each.rule for each in sink.findings.values()] == ["gradient-cut", *[second.rule] * is_kept]


def test_two_faults_on_one_line_are_both_reported(tmp_path):
    program = """
        body, head = nn.Linear(4, 4), nn.Linear(4, 1)
        optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.01)
        for step in range(12):
            head(body(torch.randn(6, 4)).detach()).square().mean().backward()
            optimizer.step()
    """
    alarms = run_file(write_program(tmp_path, program)).alarms
    assert sorted(alarm.rule for alarm in alarms) == ["gradient-cut", "stale-gradient"]
    assert len({alarm.cause.line for alarm in alarms}) == 1


def test_what_a_comment_silences_is_remembered_until_it_is_withdrawn():
    sink, place = _Sink(), Place("train.py", 7, source=("f(", "x)  # gradsan: ignore"))
    verdicts = Verdicts(Settings(ignore=("graph-leak",)), sink)
    kept, disproved, ignored = (
        Finding(r, "warning", "m", place) for r in ("gradient-cut", "stale-value", "graph-leak")
    )
    for each in (kept, kept, disproved, ignored):
        verdicts.report(each)
    verdicts.withdraw(disproved)
    verdicts.cover(Coverage())
    assert (sink.findings, sink.coverage.silenced) == ({}, [Silenced("gradient-cut", "m", "train.py", 8)])
