"""What the page says about a run, for each way in which one can go. `test_html.py` has it in a browser."""

import json
from dataclasses import replace

import pytest

from gradsan.findings.merge import merge_reports
from gradsan.findings.model import Coverage, Finding, Place
from gradsan.findings.report import Crash, Process, Report
from gradsan.findings.storage import read_report
from gradsan.launch.description import described
from gradsan.render.anchors import anchors
from gradsan.render.no_graph import why_no_graph
from gradsan.render.scope import facts
from gradsan.render.verdict import program_name, verdict
from gradsan.settings import Settings

COVERAGE = Coverage(60, 60, 48)
CLEAN = Report(command=["python", "train.py"], findings=[], coverage=COVERAGE, processes=[Process(1, None, COVERAGE)])
CRASHED = [Process(rank, rank, COVERAGE, Crash("KeyError", True, "'lr'")) for rank in (0, 1)]


def finding(rule="graph-leak", severity="warning", file="/a/train.py", line=5, text="total += loss", **fields):
    return Finding(rule, severity, "m", Place(file, line, source=(text,)), **fields)


def told(report):
    return {fact.name: " ".join([fact.line, *fact.details]) for fact in facts(report)}


@pytest.fixture
def ran(tmp_path):
    return lambda report=CLEAN, **settings: described(replace(report), Settings(**settings), tmp_path)


@pytest.mark.parametrize(
    ("fields", "tone", "headline", "account"),
    [
        ({}, "clean", "No findings", "exited with status 0 after 60 steps"),
        ({"stopped": True}, "clean", "No findings", "`--steps` stopped the program after 60 steps."),
        ({"stopped": True, "exit_status": 1}, "error", "The program failed with exit status 1", "`--steps` stopped"),
        ({"exit_status": -9}, "error", "The program was ended by SIGKILL", "SIGKILL after 60 steps"),
        ({"exit_status": 1, "processes": CRASHED}, "error", "The program failed with KeyError", "not a gradient fault"),
        ({"processes": CRASHED}, "warning", "One of the program's processes failed", "status 0"),
        ({"unfinished": True}, "warning", "The run is unfinished", "its first 60 steps"),
        ({"timed_out": True, "exit_status": -15}, "error", "The program was ended by SIGTERM", "time limit"),
        ({"processes": []}, "warning", "Nothing was checked", "no process imported torch"),
        ({"processes": [], "exit_status": 2}, "error", "The program failed with exit status 2", "Nothing was checked"),
        ({"coverage": Coverage()}, "warning", "No backward pass was seen", "before it had completed a step"),
        ({"problems": ["lost a process"]}, "warning", "No findings", ""),
        ({"findings": [finding(severity="note")]}, "clean", "1 note", ""),
        ({"findings": [finding()]}, "warning", "1 warning", ""),
        ({"findings": [finding(is_new=False)]}, "note", "No new findings, and 1 known from the baseline", ""),
    ],
)
def test_verdict(fields, tone, headline, account):
    said = verdict(replace(CLEAN, **fields))
    assert (said.tone, said.headline) == (tone, headline)
    assert account in said.account


def test_one_error_on_several_ranks_is_told_once():
    assert verdict(replace(CLEAN, processes=CRASHED)).crashes == [(CRASHED[0].crash, "ranks 0, 1")]


@pytest.mark.parametrize(
    ("settings", "name", "words"),
    [
        ({}, "Coverage", "the first 48 steps"),
        ({"every_step": True}, "Coverage", "for every step"),
        ({"watch_steps": (5, 9)}, "Coverage", "steps 5 to 9"),
        ({"eager": True}, "Coverage", "ran eagerly"),
        ({}, "Rules", "Off: `wrong-backward`, which needs `--check-functions`"),
        ({"select": ("wrong-backward",), "check_functions": True}, "Rules", "On: `wrong-backward`."),
        ({"ignore": ("graph-leak",)}, "Ignored", "`graph-leak`"),
    ],
)
def test_facts_follow_the_settings(ran, settings, name, words):
    assert words in told(ran(**settings))[name]


def test_nothing_is_claimed_that_an_old_report_lacks(stored_report, tmp_path):
    old = merge_reports([read_report(stored_report)])
    said = told(old)
    assert list(said) == ["Coverage", "Rules", "Not seen"]
    assert said["Rules"].startswith("not recorded") and "Which steps those were is not recorded" in said["Coverage"]
    assert why_no_graph(old.findings[0], old) == "the report holds none for this finding"
    least = Report(findings=old.findings)
    assert verdict(least).account == "The report does not record how the program ended."
    assert told(least)["Coverage"].startswith("not recorded")


def test_merging_keeps_each_runs_own_story(ran, stored_report):
    failed = ran(replace(CLEAN, command=["python", "b.py"], exit_status=3), every_step=True, ignore=("graph-leak",))
    merged = merge_reports([merge_reports([ran(), failed]), read_report(stored_report)])
    said = told(merged)
    assert (verdict(merged).tone, verdict(merged).account) == ("error", "This page merges 3 runs, of up to 60 steps.")
    assert all(words in said["Coverage"] for words in ("first 48", "every step", "not recorded"))
    assert "1 of them only in some runs; not recorded for 1 run" in said["Rules"]
    assert "`python b.py` failed with exit status 3" in said["Merged"]


def test_rules_that_report_hides_stay_listed(project, stored_report):
    project.gradsan("report", stored_report, "--ignore", "saved-tensor-modified", "--json", "first.json")
    project.gradsan("report", "first.json", "--ignore", "graph-leak", "--json", "report.json")
    said = told(read_report(project.folder / "report.json"))["Ignored"]
    assert said.startswith("`saved-tensor-modified`, `graph-leak` Left out afterwards")
    assert json.loads((project.folder / "first.json").read_text())["findings"] == []


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("/env/bin/python src/train.py --config conf.py", "train.py"),
        ("python -m pkg.train conf.py", "pkg.train"),
        ("python -m torch.distributed.run --nproc-per-node 2 train.py", "train.py"),
        ("/env/bin/accelerate launch train.py", "train.py"),
        ("/usr/bin/make train", "make"),
        ("", ""),
    ],
)
def test_program_name(command, name):
    assert program_name(command.split()) == name


@pytest.mark.parametrize(
    ("found", "words"),
    [
        (finding("not-optimized"), "this kind of fault"),
        (finding("leaf-modified", "error"), "only if PyTorch raises inside a backward pass"),
        (finding("hidden-write", "error", watch_steps="5:9"), "watched lightly"),
        (finding("gradient-cut"), "no such call on record"),
        (finding("from-the-future"), "holds none"),
    ],
)
def test_why_there_is_no_graph(ran, found, words):
    assert words in why_no_graph(found, ran())


def test_an_anchor_outlasts_moves_and_other_findings():
    moved = finding(severity="error", file="/b/train.py", line=50, text="    total += loss  # sum")
    assert anchors([finding()]) == anchors([finding(text="other += loss"), finding("stale-value"), moved])[2:]


def test_twins_get_anchors_in_source_order():
    twins = [finding(line=9), finding(), finding(file="/b/train.py")]
    [base] = anchors([finding()])
    assert anchors(twins) == [f"{base}-2", base, f"{base}-3"] == anchors(twins[::-1])[::-1]
