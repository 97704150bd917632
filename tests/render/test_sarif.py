"""`--sarif`, and what GitHub's code scanning asks of it."""

import json
import shutil

import pytest
from sarif_pydantic import Sarif

from gradsan.findings.checkout import line_hash
from gradsan.findings.model import Change, Finding, Place, Remedy
from gradsan.findings.report import Report
from gradsan.render.sarif import sarif
from gradsan.rules.catalog import RULES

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


PLANT = """
    from gradsan.findings.model import Coverage, Finding, Place
    from gradsan.launch.sink import SpoolSink
    import os
    place = Place(__file__, 4, source=("import os",))
    SpoolSink(os.environ["GRADSAN_SPOOL"]).publish("", Finding("graph-leak", "warning", "planted", place))
"""


def run_of(folder, *findings, **fields):
    return json.loads(sarif(Report(findings=list(findings), **fields), folder))["runs"][0]


def only_result(path):
    [result] = json.loads(path.read_text())["runs"][0]["results"]
    uri = result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"]
    return uri, result["partialFingerprints"]["primaryLocationLineHash"]


def test_what_github_requires_is_there_and_within_its_limits(tmp_path):
    findings = [Finding(rule, "warning", "", Place("a.py", 2, source=("x = 1",))) for rule in (*RULES, "unknown")]
    log = json.loads(sarif(Report(findings=findings), tmp_path))
    assert log["$schema"] == "https://json.schemastore.org/sarif-2.1.0.json"
    [run] = log["runs"]
    for rule, result in zip(run["tool"]["driver"]["rules"], run["results"], strict=True):
        assert all(0 < len(rule[key]["text"]) <= 1024 for key in ("shortDescription", "fullDescription"))
        assert rule["help"]["text"] and result["message"]["text"]
        region = result["locations"][0]["physicalLocation"]["region"]
        assert region == {"startLine": 2, "startColumn": 1, "endLine": 2, "endColumn": 6}


def test_too_many_results_are_cut_and_a_failure_is_told(tmp_path, monkeypatch):
    monkeypatch.setattr("gradsan.render.sarif._MOST_RESULTS", 2)
    run = run_of(tmp_path, *(Finding("r", "error", "m", Place("a.py", line)) for line in (1, 2, 3)), exit_status=3)
    said = [each["message"]["text"] for each in run["invocations"][0]["toolExecutionNotifications"]]
    assert said == ["the program failed with exit status 3", "left out: the findings after the first 2"]
    assert len(run["results"]) == 2


# The hashes are those that the tests of github/codeql-action expect of `upload-sarif`.
@pytest.mark.parametrize(
    ("text", "line", "expected"),
    [
        (" a\nb\n  \t\tc\n d", 1, "271789c17abda88f:1"),
        (" a\r\nb\r  \t\tc\n d", 2, "54703d4cd895b18:1"),
        (" a\nb\n  \t\tc\n d", 4, "a23a3dc5e078b07b:1"),
        ("Lorem ipsum dolor sit amet.\n" * 10, 6, "a7f2ff13bc495cf2:6"),
    ],
)
def test_the_line_hash_is_githubs(tmp_path, text, line, expected):
    (path := tmp_path / "a.py").write_bytes(text.encode())
    assert line_hash(Place(str(path), line, source=(text.splitlines()[line - 1],))) == expected
    assert line_hash(Place(str(path), line, source=("edited since",))) == ""


def test_without_the_file_hashes_are_distinct_and_outlast_a_move(tmp_path):
    def hashes(*lines):
        findings = (Finding("r", "error", "m", Place("a.py", line, source=("h += x",))) for line in lines)
        return [
            each["partialFingerprints"]["primaryLocationLineHash"] for each in run_of(tmp_path, *findings)["results"]
        ]

    assert hashes(3, 5) == hashes(13, 15)
    assert len(set(hashes(3, 5))) == 2


@pytest.mark.parametrize("layout", ["repository", "worktree", "submodule", "symlink", "from outside"])
def test_paths_start_at_the_repository_also_when_rendered_elsewhere(project, layout):
    def git(*args):
        settings = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "protocol.file.allow=always"]
        assert project.execute("git", *settings, *args).returncode == 0

    top = project.folder
    script = project.write("repo/src/train.py", PLANT)
    expected = "src/train.py", line_hash(Place(str(script), 4, source=("import os",)))
    for args in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git("-C", "repo", *args)
    folder, name = "repo/src", "train.py"
    if layout == "worktree":
        git("-C", "repo", "worktree", "add", "../tree")
        folder = "tree/src"
    elif layout == "submodule":
        git("init", "outer")
        git("-C", "outer", "submodule", "add", str(top / "repo"), "inner")
        folder = "outer/inner/src"
    elif layout == "symlink":
        (top / "repo/src" / (name := "link.py")).symlink_to("train.py")
    elif layout == "from outside":
        folder, name = ".", "repo/src/train.py"
    project.folder = top / folder
    project.gradsan("run", "--sarif", top / "run.sarif", "--json", top / "run.json", name)
    assert only_result(top / "run.sarif") == expected
    assert expected[1].endswith(":1")

    for gone in ("repo", "tree", "outer"):
        shutil.rmtree(top / gone, ignore_errors=True)
    project.folder = project.write(top / "elsewhere/empty", "").parent
    project.gradsan("report", "--sarif", "later.sarif", top / "run.json", top / "run.json")
    assert only_result(project.folder / "later.sarif") == expected


def test_a_report_without_runs_goes_by_the_repository_at_hand(tmp_path):
    for folder in (".git", "src"):
        (tmp_path / folder).mkdir()
    files = [f"{tmp_path}/lib/a.py", "b.py", "/elsewhere/c.py", "<stdin>"]
    remedy = Remedy("edit", changes=tuple(Change(file, 1, (), ("x",)) for file in files))
    [result] = run_of(tmp_path / "src", Finding("r", "error", "m", Place("b.py", 1), remedies=[remedy]))["results"]
    uris = [edit["artifactLocation"]["uri"] for edit in result["fixes"][0]["artifactChanges"]]
    assert uris == ["lib/a.py", "src/b.py", "file:///elsewhere/c.py", "%3Cstdin%3E"]
