"""`gradsan compare` and `gradsan run --trace`, as real processes."""

import gzip
import json
import shlex
import sys
from pathlib import Path

import pytest

from gradsan.common.errors import InputError
from gradsan.compare.storage import read_trace
from gradsan.launch.sides import command_of

STORED = Path(__file__).parents[1] / "compare" / "data" / "format-1.trace"
PROGRAM = """\
    import sys, warnings, torch
    if "unseeded" not in sys.argv:
        torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.2 if "faster" in sys.argv else 0.1)
    for step in range(25):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        open("log.txt", "a").write("x")
    print(model[0].weight.detach().numpy().tobytes().hex(), torch.rand(1))
"""
PYTHON = shlex.quote(sys.executable)


def test_a_trace_is_stored_and_compared_later(project):
    project.write("my train.py", PROGRAM)
    alone, traced = project.python("my train.py"), project.gradsan("run", "--trace", "good run.trace", "my train.py")
    assert (traced.returncode, traced.stdout) == (0, alone.stdout) and "holds 20 steps\n" in traced.stderr
    (project.folder / "log.txt").unlink()
    same = project.gradsan("compare", "good run.trace", "my train.py", "--exact", "--json", "same.json")
    assert (same.returncode, same.stdout) == (0, "gradsan: A and B are the same, bit for bit, in 20 steps\n")
    assert json.loads((project.folder / "same.json").read_text()).items() >= {"same": True, "first": None}.items()
    options = ["--steps", "3", "--json", "other.json", "--html", "other.html"]
    other = project.gradsan("compare", *options, "good run.trace", f"{PYTHON} 'my train.py' faster")
    assert other.returncode == 1 and "  --> A: my train.py:9:5, step 0\n" in other.stdout
    data = json.loads((project.folder / "other.json").read_text())
    assert (data["same"], data["steps"]) == (False, [0, 1, 2])
    assert data["first"].items() >= {"step": 0, "what": "update", "name": "model.2.weight"}.items()
    assert "2 times as large in B" in (project.folder / "other.html").read_text()
    assert not (project.folder / "log.txt").exists()


@pytest.mark.slow
def test_an_unseeded_program_is_seeded_by_compare_and_not_by_run(project):
    project.write("train.py", PROGRAM)
    assert project.gradsan("compare", "train.py unseeded", "train.py unseeded").returncode == 0
    traced = project.gradsan("run", "--trace", "a.trace", "--steps", "4", "train.py", "unseeded")
    assert "holds 4 steps; the program sets no seed" in traced.stderr
    done = project.gradsan("compare", "a.trace", "train.py unseeded")
    assert done.returncode == 2 and "the run in a.trace set no seed" in done.stdout


def test_stored_traces_need_no_torch(project):
    project.write("torch.py", "raise ImportError")
    assert project.gradsan("compare", str(STORED), str(STORED), "--html", "page.html").returncode == 0


def test_a_side_that_is_not_watched(project):
    done = project.gradsan("compare", str(STORED), f"{PYTHON} -c pass", "--json", "out.json")
    assert done.returncode == 2 and "B was not watched: no process imported torch" in done.stdout
    assert json.loads((project.folder / "out.json").read_text())["same"] is None


def test_no_trace_is_lost(project):
    copy = project.folder / "a.trace"
    copy.write_bytes(STORED.read_bytes())
    overwriting = project.gradsan("compare", "a.trace", "a.trace", "--json", "./a.trace")
    failing = project.gradsan("run", "--trace", "a.trace", "--", sys.executable, "-c", "pass")
    assert (overwriting.returncode, failing.returncode, copy.read_bytes()) == (2, 2, STORED.read_bytes())
    assert "would overwrite the trace" in overwriting.stderr and "a.trace was not written" in failing.stderr


def edited(change):
    data = json.loads(gzip.decompress(STORED.read_bytes()))
    change(data)
    return gzip.compress(json.dumps(data).encode())


def gradient(data):
    return data["lanes"][0]["steps"][1]["gradients"]["model.0.weight"]


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[: len(data) // 2], "is a damaged trace: it is cut short"),
        (lambda data: data[:999] + bytes([data[999] ^ 4]) + data[1000:], "is a damaged trace"),
        (lambda data: b'{"format": 1, "findings": []}', "is not a gradsan trace"),
        (lambda data: gzip.compress(b"[1]"), "is not a gradsan trace"),
        (lambda data: edited(lambda trace: trace.update(format=2)), "has trace format 2, and this gradsan reads"),
        (lambda data: edited(lambda trace: trace.pop("lanes")), "damaged trace: Object missing required field `lanes`"),
        (lambda data: edited(lambda trace: gradient(trace).update(packed="AAAA")), "a sketch has 3 bytes"),
    ],
)
def test_a_damaged_trace_is_refused(tmp_path, damage, said):
    path = tmp_path / "a.trace"
    path.write_bytes(damage(STORED.read_bytes()))
    with pytest.raises(InputError, match=said):
        read_trace(path)


@pytest.mark.parametrize(
    ("source", "command"),
    [
        ("a b.py", [sys.executable, "a b.py"]),
        ("'a b.py' --name 'x;y' \"(z)\"", [sys.executable, "a b.py", "--name", "x;y", "(z)"]),
        ("sh run.sh", ["sh", "run.sh"]),
        ("SEED=1 python a.py", ["sh", "-c", "SEED=1 python a.py"]),
        ("cd old && python a.py", ["sh", "-c", "cd old && python a.py"]),
        ("a.trace", None),
    ],
)
def test_how_a_side_is_read(tmp_path, monkeypatch, source, command):
    monkeypatch.chdir(tmp_path)
    for name in ("a b.py", "a.trace"):
        Path(name).touch(0o755)
    assert command_of(source) == command


@pytest.mark.parametrize(
    ("source", "said"),
    [("gone.trace", "no such trace, script or command: gone.trace"), ("python 'a", "no closing quot"), (" ", "empty")],
)
def test_a_side_that_cannot_be_read(source, said):
    with pytest.raises(InputError, match=said):
        command_of(source)
