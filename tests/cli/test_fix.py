"""`gradsan fix` as a user runs it."""

import os
import signal
import subprocess
import sys

import pytest
from views import listener, snapshot

LAYERS = """
    def gate(x, w):
        h = (x @ w).sigmoid()
        h += x  # residual
        return h
"""
TRAIN = """
    import os, torch
    from layers import gate

    w = torch.randn(3, 3, requires_grad=True)
    for step in range(3):
        out = gate(torch.randn(2, 3), w).exp()
        out *= 2
        out.sum().backward()
        torch.save(w, "last.pt")
        with open("best.tmp", "wb") as file:
            torch.save(w, file)
        os.replace("best.tmp", "best.ckpt")
        assert torch.equal(torch.load("last.pt"), torch.load("best.ckpt"))
"""


def contents(project):
    return {path.name: path.read_bytes() for path in project.folder.iterdir() if path.is_file()}


@pytest.fixture
def faulty(project):
    for name, text in {"layers.py": LAYERS, "train.py": TRAIN, "last.pt": "mine", "best.ckpt": "mine too"}.items():
        project.write(name, text)
    return project


def test_prints_a_patch_over_several_files_and_changes_nothing(faulty):
    before = contents(faulty)
    done = faulty.gradsan("fix", "train.py")
    assert done.returncode == 1, done.stderr
    assert "side effects" in done.stderr.splitlines()[0]
    assert "2 checked repairs" in done.stderr.splitlines()[-1]
    assert contents(faulty) == before
    assert faulty.execute("git", "apply", stdin=done.stdout).returncode == 0
    assert b"h = h + x  # residual" in contents(faulty)["layers.py"]
    again = faulty.gradsan("fix", "--write", "train.py")
    assert (again.returncode, again.stdout) == (0, ""), again.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "program",
    [["-m", "train"], ["--", sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "1", "train.py"]],
    ids=["module", "torchrun"],
)
@pytest.mark.parametrize("way", ["overlay", "copy"])
def test_writes_the_repairs(faulty, program, way):
    faulty.env["GRADSAN_VIEW"] = way
    done = faulty.gradsan("fix", "--write", *program)
    assert done.returncode == 0, done.stderr
    assert contents(faulty)["last.pt"] == b"mine"
    assert faulty.python("train.py").returncode == 0


WAITS = """
    import os, socket
    os.replace("last.pt", "previous.pt")
    open("best.ckpt", "w").close()
    test = socket.socket(socket.AF_UNIX)
    test.connect({!r})
    test.recv(1)
"""


@pytest.mark.parametrize("way", ["overlay", "copy"])
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)], ids=["ctrl-c", "kill"])
def test_ending_it_in_mid_run_leaves_the_files(faulty, way, number, status, tmp_path_factory):
    with listener() as (server, address):
        faulty.write("train.py", WAITS.format(address))
        before = snapshot(faulty.folder)
        process = subprocess.Popen(
            [sys.executable, "-m", "gradsan", "fix", "--write", "train.py"],
            cwd=faulty.folder,
            env={**faulty.env, "GRADSAN_VIEW": way, "TMPDIR": str(tmp_path_factory.mktemp("scratch"))},
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        faulty.started.append(process)
        with server.accept()[0] as program:
            os.killpg(process.pid, number)
            assert b"Traceback" not in process.communicate(timeout=60)[1]
            assert (process.returncode, program.recv(1)) == (status, b"")
    assert snapshot(faulty.folder) == before


def test_says_why_a_program_could_not_be_checked(project):
    project.write("train.py", "import no_such_package")
    done = project.gradsan("fix", "train.py")
    assert done.returncode == 2
    assert "no_such_package" in done.stderr
