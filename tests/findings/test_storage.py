"""Writing and reading the JSON report."""

import json
from dataclasses import asdict

import pytest

from gradsan.common.errors import InputError
from gradsan.findings.storage import read_report, write_report


def test_round_trip_keeps_names_that_are_not_unicode(tmp_path, stored_report):
    report = read_report(stored_report)
    report.command.append("caf\udce9.py")
    write_report(report, tmp_path / "report.json")
    assert read_report(tmp_path / "report.json") == report
    assert [path.name for path in tmp_path.iterdir()] == ["report.json"]


def test_writing_goes_through_a_symlink(tmp_path, stored_report):
    (tmp_path / "latest.json").symlink_to("run-1.json")
    write_report(read_report(stored_report), tmp_path / "latest.json")
    assert (tmp_path / "latest.json").is_symlink()
    assert read_report(tmp_path / "run-1.json") == read_report(stored_report)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_least_report_with_a_key_from_the_future(tmp_path, encoding):
    finding = '{"rule": "r", "severity": "error", "message": "m", "cause": {"file": "a.py", "line": 3}, "new": 1}'
    (tmp_path / "report.json").write_text(f'{{"format": 1, "findings": [{finding}]}}', encoding)
    assert read_report(tmp_path / "report.json").findings[0].cause.line == 3


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not valid JSON"),
        (b"\xff\x00\xfe", "not valid JSON"),
        (b'{"format": 1, "findings": [', "not valid JSON"),
        (b"[]", "not a gradsan report"),
        (b'{"format": 2, "findings": {}}', "upgrade gradsan"),
        (b'{"format": 1}', "damaged report"),
        (b'{"format": 1, "findings": [{"rule": 1}]}', r"findings\[0\]\.rule"),
    ],
)
def test_damaged_or_newer_report(tmp_path, content, words):
    (tmp_path / "report.json").write_bytes(content)
    with pytest.raises(InputError, match=words):
        read_report(tmp_path / "report.json")


def test_a_stored_report_with_a_graph_opens_whole(stored_report):
    def contains(whole, part):
        if isinstance(part, dict):
            return all(key in whole and contains(whole[key], value) for key, value in part.items())
        if isinstance(part, list):
            return len(whole) == len(part) and all(map(contains, whole, part))
        return whole == part

    path = stored_report.with_name("format-1-graph.json")
    report = read_report(path)
    assert report.findings[0].graph is not None
    assert contains(asdict(report), json.loads(path.read_text()))
