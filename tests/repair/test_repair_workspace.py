"""Patches apply with git, and writing loses nothing."""

import os
import subprocess

import pytest

from gradsan.findings.model import Change
from gradsan.repair.workspace import Refused, Workspace


def edit(workspace, path):
    line = workspace.read(str(path)).lines.index("x += 1") + 1
    return workspace.changed([Change(str(path), line, ("x += 1",), ("x = x + 1",))])


@pytest.mark.parametrize("name", ["train.py", "my dir/my train.py", 'größe "1".py'])
@pytest.mark.parametrize(
    "data",
    [b"a\nx += 1\n", b"a\r\nx += 1\r\nb\r\n", b"\xef\xbb\xbfa\nx += 1", b"# coding: latin-1\n# \xe9\x0c\nx += 1\n"],
)
def test_git_applies_the_patch(tmp_path, monkeypatch, name, data):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    subprocess.run(["git", "apply"], input=edit(Workspace(), path).patch(), check=True, capture_output=True)
    assert path.read_bytes() == data.replace(b"x += 1", b"x = x + 1")


def test_writing_keeps_the_mode_and_a_symlink(tmp_path):
    real, link = tmp_path / "real.py", tmp_path / "link.py"
    real.write_bytes(b"x += 1\r\n")
    real.chmod(0o750)
    link.symlink_to(real)
    edit(Workspace(), link).write()
    assert (link.is_symlink(), real.read_bytes(), real.stat().st_mode & 0o777) == (True, b"x = x + 1\r\n", 0o750)
    assert sorted(os.listdir(tmp_path)) == ["link.py", "real.py"]


@pytest.mark.parametrize(
    ("disturb", "reason"),
    [
        (lambda path: path.chmod(0o444), "read-only"),
        (lambda path: path.write_text("x += 1\ny = 2\n"), "has changed"),
        (lambda path: path.unlink(), "No such file"),
    ],
)
def test_one_refused_file_leaves_all_as_they_are(tmp_path, disturb, reason):
    first, second = tmp_path / "a.py", tmp_path / "b.py"
    workspace = Workspace()
    for path in (first, second):
        path.write_text("x += 1\n")
        workspace = edit(workspace, path)
    disturb(second)
    with pytest.raises(Refused, match=reason):
        workspace.write()
    assert first.read_text() == "x += 1\n"
    assert set(os.listdir(tmp_path)) <= {"a.py", "b.py"}
