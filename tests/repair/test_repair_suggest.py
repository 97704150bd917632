"""Filling in a finding's changes from the files on disk."""

import linecache
import subprocess
import sys

import pytest

from gradsan.common import debug
from gradsan.findings.model import Change, Finding, Place, Remedy
from gradsan.repair.edits import EDITS
from gradsan.repair.suggest import with_changes


@pytest.fixture(autouse=True)
def strict(monkeypatch):
    monkeypatch.setenv("GRADSAN_STRICT", "1")


def filled(path, *edits):
    place = Place(str(path), 1, 1, 1, 7, source=("x += y",))
    finding = Finding("rule", "error", "", place, remedies=[Remedy("", edit, (place,)) for edit in edits])
    with_changes(finding)
    return [(remedy.edit, remedy.changes) for remedy in finding.remedies]


def test_drops_edits_that_do_not_apply_and_keeps_advice(tmp_path):
    path = tmp_path / "train.py"
    path.write_text("x += y\ng(x)\n")
    change = Change(str(path), 1, ("x += y",), ("x = x + y",))
    assert filled(path, "stack", "out-of-place", "") == [("out-of-place", (change,)), ("", ())]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("missing.py", None),
        ("edited.py", b"x += z\ng(x)\n"),
        ("broken.py", b"x += y\ng(x\n"),
        ("binary.py", b"x += y\ng(x)\n\xff"),
        ("site-packages/library.py", b"x += y\ng(x)\n"),
    ],
)
def test_leaves_the_remedy_in_words(tmp_path, name, data):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    if data:
        path.write_bytes(data)
    assert filled(path, "out-of-place") == [("out-of-place", ())]


def test_notebook_cell(monkeypatch):
    monkeypatch.setitem(linecache.cache, "<cell 1>", (12, None, ["x += y\n", "g(x)\n"], "<cell 1>"))
    assert filled("<cell 1>", "out-of-place")[0][1][0].new == ("x = x + y",)


def test_our_own_bug_raises_only_when_strict(tmp_path, monkeypatch):
    path = tmp_path / "train.py"
    path.write_text("x += y\n")
    monkeypatch.setitem(EDITS, "stack", lambda request: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        filled(path, "stack")
    monkeypatch.delenv("GRADSAN_STRICT")
    assert filled(path, "stack") == [("stack", ())]


def test_import_is_light():
    code = "import sys, gradsan.repair.suggest; assert not {'torch', 'libcst'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_swallowed_fault_is_in_the_debug_log(tmp_path, monkeypatch):
    path, log = tmp_path / "train.py", tmp_path / "debug.log"
    path.write_text("x += y\ng(x)\n")
    monkeypatch.delenv("GRADSAN_STRICT")
    monkeypatch.setitem(EDITS, "out-of-place", lambda request: 1 / 0)
    monkeypatch.setattr(debug, "_path", str(log))
    assert filled(path, "out-of-place") == [("out-of-place", ())]
    assert "internal error in the edit out-of-place\nTraceback" in log.read_text()
    assert "ZeroDivisionError" in log.read_text()
