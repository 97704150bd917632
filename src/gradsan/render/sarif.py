"""A report as SARIF 2.1.0, with each story as a code flow."""

import json
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from gradsan.findings.baseline import digest, twin_numbers
from gradsan.findings.checkout import line_hash
from gradsan.findings.model import Change, Finding, Place, Remedy
from gradsan.findings.report import Report
from gradsan.render.sarif_paths import RepositoryPaths
from gradsan.render.summary import failure_words
from gradsan.rules.catalog import RULES

Json = dict[str, Any]
_ROOT = "SRCROOT"
_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
# GitHub's limits. It rejects a file with more results.
_LONGEST_DESCRIPTION, _MOST_RESULTS = 1024, 25_000


def sarif(report: Report, folder: Path) -> str:
    """Files are given relative to the repository that the run was made in, or else to the one around `folder`."""
    paths, findings = RepositoryPaths(report, folder), report.findings[:_MOST_RESULTS]
    names = sorted({finding.rule for finding in findings})
    remarks = [*report.problems, *(f"not seen: {what}" for what in report.coverage.unseen)]
    if report.exit_status:
        remarks.append(f"the program {failure_words(report)}")
    if len(findings) < len(report.findings):
        remarks.append(f"left out: the findings after the first {_MOST_RESULTS:,}")
    run = {
        "tool": {"driver": {"name": "gradsan", "version": report.version, "rules": [_rule(name) for name in names]}},
        "originalUriBaseIds": {_ROOT: {"uri": paths.root.as_uri().removesuffix("/") + "/"}},
        "columnKind": "unicodeCodePoints",
        "invocations": [
            {
                "executionSuccessful": bool(report.processes or report.findings),
                "toolExecutionNotifications": [{"level": "warning", "message": _message(text)} for text in remarks],
            }
        ],
        "results": [
            _result(finding, names.index(finding.rule), paths) | _fingerprints(finding, number, paths)
            for finding, number in zip(findings, twin_numbers(findings), strict=True)
        ],
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _message(text: str) -> Json:
    """In a message, `[text](target)` would be a link."""
    return {"text": text.replace("](", "\\](")}


def _rule(name: str) -> Json:
    rule = RULES.get(name)
    unknown = f"{name} is a rule of another version of gradsan."
    summary, why, text = (rule.summary, rule.why, rule.text) if rule else (name, unknown, unknown)
    opening = textwrap.dedent(why).strip().partition("\n\n")[0]
    return {
        "id": name,
        "shortDescription": {"text": summary},
        "fullDescription": {"text": textwrap.shorten(opening, _LONGEST_DESCRIPTION, placeholder="...")},
        "help": {"text": text, "markdown": text},
    }


def _fingerprints(finding: Finding, twin_number: int, paths: RepositoryPaths) -> Json:
    """GitHub reads only the line hash. Without the source, any value serves that outlasts moved lines."""
    local = paths.root / (paths.relative(finding.cause.file) or finding.cause.file)
    known = finding.line_hash or line_hash(replace(finding.cause, file=str(local)))
    ours = digest(finding)
    prints = {"gradsan/v1": ours[:32], "primaryLocationLineHash": known or f"{ours[:16]}:{twin_number}"}
    return {"partialFingerprints": prints}


def _result(finding: Finding, rule_index: int, paths: RepositoryPaths) -> Json:
    advice = [f"help: {remedy.message}" for remedy in finding.remedies[:1]]
    headline = finding.message or finding.rule
    result = {
        "ruleId": finding.rule,
        "ruleIndex": rule_index,
        "level": finding.severity,
        "message": _message("\n".join([headline, *(f"note: {note}" for note in finding.notes), *advice])),
        "locations": [_location(finding.cause, paths)],
    }
    if finding.is_new is not None:
        result["baselineState"] = "new" if finding.is_new else "unchanged"
    if finding.events:
        steps = [
            {
                "executionOrder": order,
                "importance": "essential" if event.place == finding.cause else "important",
                "location": _location(event.place, paths) | {"message": _message(event.label or headline)},
            }
            for order, event in enumerate(finding.events, 1)
        ]
        result["codeFlows"] = [{"threadFlows": [{"locations": steps}]}]
    if fixes := [_fix(remedy, paths) for remedy in finding.remedies if remedy.changes]:
        result["fixes"] = fixes
    return result


def _artifact(file: str, paths: RepositoryPaths) -> Json:
    relative = paths.relative(file)
    if relative is None:
        return {"uri": Path(file).as_uri()}
    return {"uri": quote(relative.as_posix(), errors="surrogateescape"), "uriBaseId": _ROOT}


def _location(place: Place, paths: RepositoryPaths) -> Json:
    region = {
        "startLine": place.line,
        "startColumn": place.column or 1,
        "endLine": place.end_line or place.line + max(len(place.source) - 1, 0),
        "endColumn": place.end_column or (len(place.source[-1]) + 1 if place.source else None),
    }
    physical: Json = {"artifactLocation": _artifact(place.file, paths)}
    if place.line >= 1:
        physical["region"] = {key: value for key, value in region.items() if value}
    if place.line >= 1 and place.source:
        lines = {"startLine": place.line, "endLine": place.line + len(place.source) - 1}
        physical["contextRegion"] = lines | {"snippet": {"text": "\n".join(place.source)}}
    return {"physicalLocation": physical, "properties": {"inferred": place.inferred}}


def _fix(remedy: Remedy, paths: RepositoryPaths) -> Json:
    edits = [
        {
            "artifactLocation": _artifact(file, paths),
            "replacements": [_replacement(change) for change in remedy.changes if change.file == file],
        }
        for file in dict.fromkeys(change.file for change in remedy.changes)
    ]
    return {"description": _message(remedy.message), "artifactChanges": edits}


def _replacement(change: Change) -> Json:
    return {
        "deletedRegion": {
            "startLine": change.line,
            "startColumn": 1,
            "endLine": change.line + len(change.old),
            "endColumn": 1,
        },
        "insertedContent": {"text": "".join(f"{line}\n" for line in change.new)},
    }
