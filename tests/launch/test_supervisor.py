"""Exit statuses, live output, signals and merging, with programs that publish findings directly."""

import os
import signal
import sys

import pytest

from gradsan.launch.supervisor import supervise
from gradsan.settings import Settings

WAIT = "print('ready', flush=True)\nsys.stdin.readline()\n"


def severities(project):
    return [finding["severity"] for finding in project.report["findings"]]


@pytest.mark.parametrize(
    ("body", "flags", "status", "found"),
    [
        ("", [], 0, []),
        ("publish('note')", [], 0, ["note"]),
        ("publish('warning')", [], 1, ["warning"]),
        ("publish('warning')", ["--fail-on", "error"], 0, ["warning"]),
        ("publish()", ["--fail-on=never"], 0, ["error"]),
        ("publish(); sys.exit(9)", [], 9, ["error"]),
        ("publish(if_fatal=True)", [], 0, ["note"]),
        ("publish(if_fatal=True); os._exit(3)", [], 3, ["error"]),
        ("publish(if_fatal=True); publish('note'); sys.exit(3)", [], 3, ["note"]),
        ("publish(); sink.withdraw('7')", [], 0, []),
        ("publish(); os.kill(os.getpid(), signal.SIGKILL)", [], -signal.SIGKILL, ["error"]),
        ("os.closerange(3, 256); os.chdir('/'); publish()", [], 1, ["error"]),
    ],
)
def test_exit_status_and_report(project, body, flags, status, found):
    project.publisher(body)
    done = project.run(*flags, "train.py")
    assert (done.returncode, done.stdout, severities(project)) == (status, "", found)
    assert "1 of 3 backward passes checked closely" in done.stderr.splitlines()[-1]
    assert [done.stderr.count(f"{severity}[") for severity in found] == [1] * len(found)


@pytest.mark.parametrize(
    ("later", "news"), [("publish()", None), ("sink.withdraw('7')", "is withdrawn"), ("publish('note')", "now a note")]
)
def test_finding_is_shown_while_the_program_runs_and_only_once(project, later, news):
    project.publisher("publish()\n" + WAIT + later)
    process = project.start("train.py")
    assert process.stderr.readline() == "error[saved-tensor-modified]: planted\n"
    _, rest = process.communicate("\n")
    mentions = [line for line in rest.splitlines() if "saved-tensor-modified" in line]
    assert [news in line for line in mentions] == ([True] if news else [])


def test_forked_ranks_are_merged(project):
    project.publisher("""
        for rank in range(3):
            if os.fork() == 0:
                os.environ["RANK"] = str(rank)
                publish("error" if rank else "note")
                publish("note", line=20 + rank % 2)
                os._exit(0)
            os.wait()
    """)
    project.run("train.py")
    found = [(row["severity"], row["cause"]["line"], row["ranks"]) for row in project.report["findings"]]
    assert found == [("error", 7, [0, 1, 2]), ("note", 20, [0, 2]), ("note", 21, [1])]
    assert len({process["pid"] for process in project.report["processes"]}) == 4


def test_damaged_and_half_written_records_cost_only_themselves(project):
    project.publisher("""
        publish()
        with open(os.path.join(os.environ["GRADSAN_SPOOL"], "other.jsonl"), "w") as file:
            file.write('{"pid": "x"}\\n{"pid": 1, "ra')
    """)
    assert project.run("train.py").returncode == 1
    assert (severities(project), len(project.report["problems"])) == (["error"], 1)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_ends_the_program_and_then_gradsan(project, send, number):
    project.publisher("publish()\nprint('ready', flush=True)\nimport time; time.sleep(600)")
    process = project.start("train.py")
    process.stdout.readline()
    send(process.pid, number)
    _, said = process.communicate(timeout=60)
    assert process.returncode == project.report["exit_status"] == -number
    assert said.count("KeyboardInterrupt") == (number == signal.SIGINT)
    assert severities(project) == ["error"]


def test_ctrl_c_interrupts_the_program_only_once(project):
    project.publisher("""
        import time
        try:
            publish()
            time.sleep(600)
        except KeyboardInterrupt:
            time.sleep(1)
            print("checkpoint saved")
    """)
    process = project.start("train.py")
    process.stderr.readline()
    os.killpg(process.pid, signal.SIGINT)
    assert process.communicate(timeout=60)[0] == "checkpoint saved\n"


def test_killing_gradsan_takes_the_program_along(project):
    project.env["TMPDIR"] = str(project.folder)  # nobody is left to remove the spool
    project.publisher("publish()\nimport time; time.sleep(600)")
    process = project.start("train.py")
    process.stderr.readline()
    process.kill()
    process.communicate(timeout=60)  # returns only once the program has let go of the pipes


def test_closed_stderr_does_not_cost_the_report(project):
    project.publisher(WAIT + "publish()")
    process = project.start("train.py")
    process.stderr.close()
    process.stdin.close()
    assert (process.wait(60), severities(project)) == (1, ["error"])


def test_closed_stdout_fails_the_program_as_under_python(project):
    project.publisher("publish()\nsys.stdin.readline()\nos.write(1, b'x')")
    process = project.start("train.py")
    process.stdout.close()
    process.stdin.close()
    assert "BrokenPipeError" in process.stderr.read()
    assert (process.wait(60), severities(project)) == (1, ["error"])


def test_supervise_captures_output_and_adds_to_the_environment(project):
    project.publisher("publish(); print(os.environ['EXTRA'])")
    with (project.folder / "out").open("w+b") as out:
        report = supervise([sys.executable, "train.py"], Settings(), env={"EXTRA": "x"}, cwd=project.folder, stdout=out)
    assert (project.folder / "out").read_text() == "x\n"
    assert (report.exit_status, report.timed_out, report.fails("error")) == (0, False, True)


def test_supervise_stops_a_program_that_takes_too_long():
    report = supervise([sys.executable, "-c", "import time; time.sleep(600)"], Settings(), timeout=0.2)
    assert (report.exit_status, report.timed_out) == (-signal.SIGTERM, True)
