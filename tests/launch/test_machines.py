"""Each machine has a supervisor and a report of its own, and a scheduler may kill them."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
from forked import ranks_path

TRAINING = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(12):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        if step == 5 and dist.get_rank() == 1:
            model.module.bias.data.add_(1)
    dist.destroy_process_group()
"""


@pytest.mark.slow
def test_the_reports_of_two_agents_are_compared(project):
    project.write("train.py", TRAINING)
    project.env["PYTHONPATH"] = ranks_path()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port}".split()
    agents = [project.start("--json", f"{at}.json", *torchrun, f"--node-rank={at}", "train.py") for at in range(2)]
    for at, agent in enumerate(agents):
        said = agent.communicate(timeout=200)[1]
        assert agent.returncode == 0, said
        assert f"not in this report: rank {1 - at}; to compare" in said

    done = project.gradsan("report", "--json", "report.json", "1.json", "0.json")
    [finding] = project.report["findings"]
    assert (finding["cause"]["line"], finding["step"], finding["ranks"]) == (11, 5, [0, 1])
    assert "this writes it on rank 1, but not on rank 0" in done.stdout
    assert "not in this report" not in done.stdout
    assert project.gradsan("report", "report.json").stdout == done.stdout


def wait_for_finding(project):
    deadline = time.monotonic() + 60
    while not ((project.folder / "report.json").exists() and project.report["findings"]):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_the_reports_survive_the_time_limit(project, name):
    project.publisher("publish(); sys.stdin.read()")
    run = project.start("--html", "report.html", "--sarif", "report.sarif", "train.py")
    wait_for_finding(project)
    while not run.stderr.readline().startswith("error["):
        assert run.poll() is None
    os.killpg(run.pid, getattr(signal, name))
    run.communicate(timeout=60)
    assert project.report["unfinished"]
    assert "planted" in (project.folder / "report.html").read_text()
    assert len(json.loads((project.folder / "report.sarif").read_text())["runs"][0]["results"]) == 1
    ending = "unfinished: it covers the run's first 2 steps" if name == "SIGKILL" else "ended by SIGTERM"
    assert ending in project.gradsan("report", "report.json").stdout


def test_a_run_that_ends_by_itself_is_finished(project):
    project.publisher("publish()")
    project.run("train.py")
    assert not project.report["unfinished"]


@pytest.mark.skipif(not os.path.exists("/dev/stdout"), reason="needs /dev/stdout")
def test_a_pipe_gets_one_report(project):
    project.publisher("import time; publish(); time.sleep(0.5)")
    command = [sys.executable, "-m", "gradsan", "run", "--json", "/dev/stdout", "train.py"]
    done = subprocess.run(command, cwd=project.folder, env=project.env, capture_output=True)
    assert not json.loads(done.stdout)["unfinished"]
