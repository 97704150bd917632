"""`--sarif` and `--baseline`."""

import json

from sarif_pydantic import Sarif

FAULT = """
    import torch
    x = torch.ones(3, requires_grad=True)
    h = x.exp()
    h.data.mul_(2)
    h.sum().backward()
"""


def test_sarif_tells_the_story_as_a_code_flow(project):
    project.write("my größe.py", FAULT)
    assert project.gradsan("run", "--sarif", "out.sarif", "--html", "out.html", "my größe.py").returncode == 1
    [run] = Sarif.model_validate_json((project.folder / "out.sarif").read_text()).runs
    [result] = run.results
    place = result.locations[0].physical_location
    assert (result.rule_id, result.level.value) == ("hidden-write", "error")
    assert (place.artifact_location.uri, place.region.start_line) == ("my%20gr%C3%B6%C3%9Fe.py", 5)
    raw = json.loads((project.folder / "out.sarif").read_text())["runs"][0]["results"][0]
    steps = raw["codeFlows"][0]["threadFlows"][0]["locations"]
    assert [step["location"]["physicalLocation"]["region"]["startLine"] for step in steps] == [4, 5, 6]
    assert "hidden-write" in (project.folder / "out.html").read_text()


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
