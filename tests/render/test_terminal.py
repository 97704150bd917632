"""The text is an interface. After a deliberate change, run with --snapshot-update and read the diff."""

import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from gradsan.findings.model import Change, Event, Finding, Place, Remedy
from gradsan.findings.storage import read_report
from gradsan.render.color import colored
from gradsan.render.terminal import finding_text, report_lines
from gradsan.render.text import plain


def at(line, text, part, file="train.py", **fields):
    column = text.index(part) + 1
    return Place(file, line, column, line, column + len(part), source=(text,), **fields)


def told(*places, steps=None, **fields):
    """A finding whose second place, or only one, is the cause."""
    steps = steps or [None] * len(places)
    events = [Event(place, "happens", step) for place, step in zip(places, steps, strict=True)]
    return Finding("some-rule", "error", "headline", places[:2][-1], events, **fields)


CHAIN = "y = x.exp().mul_(2)"
CALL = ("    loss = criterion(", "        a,", "        b,", "        c,", "    ).item() + 1")
FINDINGS = {
    "one line": told(at(3, CHAIN, "x.exp()"), at(3, CHAIN, "x.exp().mul_(2)")),
    "steps against source order": told(
        at(100, "loss.backward()", "loss.backward()"), at(99, "h = rnn(h)", "rnn(h)"), steps=[0, 1], ranks=[0, 1, 2, 5]
    ),
    "many lines": told(Place("train.py", 8, 12, 12, 13, source=CALL), notes=["seen\non two lines"]),
    "two files": told(
        at(5, CHAIN, "x", file="model.py", function="Net.forward"),
        at(5, "step()", "step()", inferred=True),
        remedies=[Remedy("insert", changes=(Change("model.py", 5, (), ("x = x.clone()",)),)), Remedy("just words")],
    ),
    "no source": told(Place("<stdin>", 2), Place("<stdin>", 3), at(4, "go()", "go()")),
    "no columns and no event": Finding("some-rule", "warning", "headline", Place("a.py", 1, source=("  x += 1",))),
    "very long line": told(at(1, "a + " * 99 + "culprit" + " + b" * 99, "culprit")),
    "note": replace(told(at(3, CHAIN, "x"), notes=["only in the JSON"]), severity="note"),
}


@pytest.mark.parametrize("name", FINDINGS)
def test_finding(name, snapshot):
    assert finding_text(FINDINGS[name]) == snapshot


def test_stored_report_reads_the_same_in_colour(stored_report, snapshot):
    lines = report_lines(read_report(stored_report))
    assert plain(lines) == snapshot
    assert re.sub(r"\x1b\[[\d;]*m", "", colored(lines)) == plain(lines) != colored(lines)


@pytest.mark.parametrize("before", ["\t\t", "损失 = ", "e\u0301 = ", "'\x1b[2J\u202e'; ", "x[bold] = "])
def test_underline_stands_below_its_expression(before):
    source, underline = finding_text(told(at(1, before + "写入.add_(1)", "写入.add_(1)"))).splitlines()[3:5]
    assert cell_len(source[: source.index("写")]) == underline.index("^")
    assert underline.count("^") == cell_len("写入.add_(1)")


@given(st.text(st.characters(), max_size=200), st.integers(-5, 300), st.integers(-5, 300))
def test_no_text_can_steer_the_terminal(text, column, end_column):
    place = Place(text, 1, column, 1, end_column, text, (text,))
    remedy = Remedy(text, changes=(Change(text, 1, (text,), (text,)),))
    shown = finding_text(Finding(text, "error", text, place, [Event(place, text)], [text], [remedy], text))
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\ud800-\udfff]", shown)


def test_paths_are_relative_only_below_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "--> net/a.py:1\n" in finding_text(told(Place(f"{tmp_path}/net/a.py", 1)))
    assert f"--> {tmp_path}-2/a.py:1\n" in finding_text(told(Place(f"{tmp_path}-2/a.py", 1)))
