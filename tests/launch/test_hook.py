"""A program under `gradsan run` cannot tell that it is not under plain Python."""

import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import version
from pathlib import Path

import pytest

PROBE = """
    import sys
    print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__))
    print(sys.flags, sorted(globals()), repr(sys.stdin.read()))
    print([name for name in sys.modules if "gradsan" in name], sys.modules.get("sitecustomize"))
    sys.exit(7)
"""
FAULT = """
    import torch
    h = torch.ones(3, requires_grad=True).sigmoid()
    h += 1
    h.sum().backward()
"""


@pytest.mark.parametrize("target", [["app/probe.py"], ["link.py"], ["app"], ["-m", "app.probe"], ["-mapp"]], ids=str)
def test_program_sees_what_it_sees_under_python(project, target):
    project.write("app/__main__.py", PROBE)
    (project.folder / "link.py").symlink_to(project.write("app/probe.py", PROBE))
    args = [*target, "--help", "--", "--json", "two words", ""]
    alone, watched = project.python(*args, stdin="typed"), project.run(*args, stdin="typed")
    assert (watched.returncode, watched.stdout) == (7, alone.stdout)
    assert "typed" in alone.stdout


@pytest.mark.parametrize("text", ["def broken(:", "raise ValueError('mine')", "raise SystemExit('bye')"])
def test_own_failures_look_the_same(project, text):
    project.write("train.py", text)
    alone, watched = project.python("train.py"), project.run("train.py")
    assert watched.returncode == alone.returncode == project.report["exit_status"]
    assert watched.stderr.startswith(alone.stderr)
    assert len(watched.stderr.splitlines()) == len(alone.stderr.splitlines()) + 1


@pytest.mark.parametrize("text", ["print('customised')", "import missing_module"])
def test_existing_sitecustomize_still_runs(project, text):
    project.env["PYTHONPATH"] = str(project.write("site/sitecustomize.py", text).parent)
    project.write("probe.py", PROBE)
    alone, watched = project.python("probe.py"), project.run("--", sys.executable, "probe.py")
    # The supervisor is a Python process too, and runs it once more.
    assert watched.stdout.endswith(alone.stdout)
    assert watched.stdout.count("customised") == 2 * alone.stdout.count("customised")
    assert watched.stderr.count("missing_module") == 2 * alone.stderr.count("missing_module")


def test_failing_torch_import_shows_no_frame_of_ours(project):
    project.write("torch/__init__.py", "raise OSError('no libcudart')")
    project.write("train.py", "import torch")
    assert project.run("train.py").stderr.startswith(project.python("train.py").stderr)


def test_failure_to_attach_is_said_once_and_the_program_goes_on(project):
    project.write("torch/__init__.py", "")
    project.write("train.py", "import torch; print('trained')")
    twice = ["--", "sh", "-c", '"$0" train.py && "$0" train.py', sys.executable]
    assert "trained" not in project.run(*twice).stdout
    del project.env["GRADSAN_STRICT"]
    done = project.run(*twice)
    assert (done.returncode, done.stdout) == (2, "trained\ntrained\n")
    assert done.stderr.count("could not attach") == 1


@pytest.mark.parametrize("flags", [[], ["-I"]])
def test_run_that_was_never_attached_to_exits_2(project, flags):
    done = project.run("--", sys.executable, *flags, "-c", "pass")
    assert done.returncode == 2
    assert "nothing was checked" in done.stderr
    assert project.report["processes"] == []


@pytest.mark.parametrize("on_path", [False, True])
def test_users_modules_do_not_shadow_the_supervisors(project, on_path):
    for name in ("random", "click", "json", "rich", "msgspec", "tempfile", "dataclasses", "typing", "subprocess"):
        project.write(f"{name}.py", "print('mine')")
    if on_path:
        project.env["PYTHONPATH"] = str(project.folder)
    project.write("train.py", "import click, random; raise SystemExit(3)")
    done = project.run("--color", "always", "train.py")
    assert (done.returncode, done.stdout) == (3, "mine\nmine\n")


def test_attaching_leaves_the_import_system_as_it_was(project):
    # PyTorch 2.9 imports pdb itself, and cannot load beside a file of that name.
    debugger = [] if version("torch").startswith("2.9.") else ["pdb"]
    for name in (*debugger, "code", "statistics", "symtable"):
        project.write(f"{name}.py", "MINE = True")
    project.write(
        "train.py",
        """
        import importlib.util, os, sys
        assert importlib.util.find_spec("torch").origin and "torch" not in sys.modules
        os.environ["OMP_NUM_THREADS"] = "2"
        import torch.nn
        import code, statistics, symtable
        print(sys.path, type(torch.__loader__), type(torch.__spec__.loader))
        print([finder for finder in sys.meta_path if "launch" in type(finder).__module__])
        print(torch.get_num_threads(), code.MINE, statistics.MINE, symtable.MINE)
        """,
    )
    alone, watched = project.python("train.py"), project.run("train.py")
    assert (watched.returncode, watched.stdout) == (0, alone.stdout), watched.stderr
    assert "no backward pass was seen" in watched.stderr


def test_python_of_another_environment_with_torch_alone(project):
    other = project.folder / "other"
    venv.create(other, symlinks=True)
    python = other / "bin" / "python"
    packages = subprocess.check_output([python, "-c", "import site; print(site.getsitepackages()[0])"], text=True)
    wanted = ("torch", "functorch", "typing_extensions", "sympy", "mpmath", "numpy", "nvidia", "cuda")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if path.name.startswith(wanted):
            (Path(packages.strip()) / path.name).symlink_to(path)
    project.write("train.py", FAULT)
    project.write(
        "main.py",
        """
        import importlib.util
        try:
            import train
        finally:
            print([importlib.util.find_spec(name) for name in ("rich", "click", "msgspec", "libcst")])
        """,
    )
    done = project.run("--", python, "main.py")
    assert done.stdout == "[None, None, None, None]\n"
    assert [(row["rule"], row["cause"]["line"]) for row in project.report["findings"]] == [("saved-tensor-modified", 4)]
