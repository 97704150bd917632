"""`--baseline`."""

import json


def report(*causes):
    findings = [
        {"rule": "graph-leak", "severity": severity, "message": "m", "cause": {"file": file, "line": line} | source}
        for severity, file, line, text in causes
        for source in [{"source": [text]} if text else {}]
    ]
    return json.dumps({"format": 1, "findings": findings})


def test_only_new_findings_fail(project):
    def status(old, new):
        project.write("old.json", report(*old))
        project.write("new.json", report(*new))
        return project.gradsan("report", "--baseline", "old.json", "new.json").returncode

    known = ("warning", "/a/train.py", 5, "total += loss")
    moved = ("warning", "/b/train.py", 9, "    total += loss  # sum")
    assert status([known], [moved]) == 0
    assert status([known], [known, moved]) == 1
    assert status([known], [("warning", "/a/train.py", 5, "other += loss")]) == 1
    assert status([("note", *known[1:])], [known]) == 1
    assert status([(*known[:3], "")], [known]) == 0


def test_run_passes_against_its_own_report(project):
    project.publisher("publish()")
    assert project.run("train.py").returncode == 1
    done = project.run("--baseline", "report.json", "train.py")
    assert (done.returncode, project.report["findings"][0]["is_new"]) == (0, False)
    assert "nothing is new against the baseline" in done.stderr


def test_a_missing_baseline_stops_before_the_program(project):
    project.write("train.py", "print('ran')")
    done = project.gradsan("run", "--baseline", "absent.json", "train.py")
    assert (done.returncode, done.stdout) == (2, "")


KNOWN = "error[saved-tensor-modified]: planted (train.py:7, in the baseline)"


def test_a_known_finding_takes_one_line_live_and_in_a_report(project):
    project.publisher("publish()")
    project.gradsan("run", "--json", "base.json", "train.py")
    project.publisher("publish(); sys.stdin.readline(); publish(line=9)")
    process = project.start("--baseline", "base.json", "train.py")
    assert process.stderr.readline() == KNOWN + "\n"
    _, rest = process.communicate("\n")
    assert rest.startswith("error[saved-tensor-modified]: planted\n  --> train.py:9\n")
    assert ("train.py:7" in rest, process.returncode) == (False, 1)
    lines = project.gradsan("report", "--baseline", "base.json", "report.json").stdout.splitlines()
    assert lines[:3] == [KNOWN, "error[saved-tensor-modified]: planted", "  --> train.py:9"]


def test_a_line_that_was_shown_as_known_and_turns_out_new_is_told_in_full(project):
    project.write("base.json", report(("warning", "train.py", 3, "total += loss")))
    project.publisher("""
        def copy(line, severity):
            place = Place("train.py", line, source=("total += loss",))
            sink.publish(str(line), Finding("graph-leak", severity, "m", place))
            sink.wait_until_shown()
        copy(5, "warning")
        copy(3, "error")
    """)
    done = project.run("--baseline", "base.json", "train.py")
    assert ("  --> train.py:5\n" in done.stderr, done.returncode) == (True, 1)


def test_stored_marks_reach_the_files_but_not_the_exit_status(project):
    project.publisher("publish()")
    project.gradsan("run", "--json", "base.json", "train.py")
    project.gradsan("run", "--baseline", "base.json", "--json", "known.json", "train.py")
    done = project.gradsan("report", "--json", "report.json", "--fail-on", "error", "known.json", "known.json")
    assert (done.returncode, "--> train.py:7" in done.stdout) == (1, True)
    assert (project.report["baselines"], project.report["findings"][0]["is_new"]) == (["base.json"], False)
    project.gradsan("report", "--json", "report.json", "known.json", "base.json")
    assert project.report["findings"][0]["is_new"] is None
