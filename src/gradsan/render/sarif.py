"""A report as SARIF 2.1.0, with each story as a code flow."""

import json
from hashlib import sha256
from pathlib import Path
from typing import Any
from urllib.parse import quote

from gradsan.findings.baseline import fingerprint
from gradsan.findings.model import Change, Finding, Place, Remedy
from gradsan.findings.report import Report
from gradsan.rules.catalog import RULES

Json = dict[str, Any]
_ROOT = "SRCROOT"


def sarif(report: Report, root: Path) -> str:
    """Files below `root` are given relative to it, as code scanning services want them."""
    names = sorted({finding.rule for finding in report.findings})
    run = {
        "tool": {"driver": {"name": "gradsan", "version": report.version, "rules": [_rule(name) for name in names]}},
        "originalUriBaseIds": {_ROOT: {"uri": root.as_uri().removesuffix("/") + "/"}},
        "columnKind": "unicodeCodePoints",
        "invocations": [
            {
                "executionSuccessful": bool(report.processes or report.findings),
                "toolExecutionNotifications": [
                    {"level": "warning", "message": _message(text)}
                    for text in (*report.problems, *(f"not seen: {what}" for what in report.coverage.unseen))
                ],
            }
        ],
        "results": [_result(finding, names.index(finding.rule), root) for finding in report.findings],
    }
    return json.dumps({"version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _message(text: str) -> Json:
    """In a message, `[text](target)` would be a link."""
    return {"text": text.replace("](", "\\](")}


def _rule(name: str) -> Json:
    rule = RULES.get(name)
    if rule is None:
        return {"id": name}
    return {"id": name, "shortDescription": {"text": rule.summary}, "help": {"text": rule.text, "markdown": rule.text}}


def _result(finding: Finding, rule_index: int, root: Path) -> Json:
    advice = [f"help: {remedy.message}" for remedy in finding.remedies[:1]]
    result = {
        "ruleId": finding.rule,
        "ruleIndex": rule_index,
        "level": finding.severity,
        "message": _message("\n".join([finding.message, *(f"note: {note}" for note in finding.notes), *advice])),
        "locations": [_location(finding.cause, root)],
        "partialFingerprints": {"gradsan/v1": sha256(json.dumps(fingerprint(finding)).encode()).hexdigest()[:32]},
    }
    if finding.is_new is not None:
        result["baselineState"] = "new" if finding.is_new else "unchanged"
    if finding.events:
        steps = [
            {
                "executionOrder": order,
                "importance": "essential" if event.place == finding.cause else "important",
                "location": _location(event.place, root) | {"message": _message(event.label or finding.message)},
            }
            for order, event in enumerate(finding.events, 1)
        ]
        result["codeFlows"] = [{"threadFlows": [{"locations": steps}]}]
    if fixes := [_fix(remedy, root) for remedy in finding.remedies if remedy.changes]:
        result["fixes"] = fixes
    return result


def _artifact(file: str, root: Path) -> Json:
    path = Path(file)
    if path.is_absolute() and not path.is_relative_to(root):
        return {"uri": path.as_uri()}
    relative = path.relative_to(root) if path.is_absolute() else path
    return {"uri": quote(relative.as_posix(), errors="surrogateescape"), "uriBaseId": _ROOT}


def _location(place: Place, root: Path) -> Json:
    region = {
        "startLine": place.line,
        "startColumn": place.column,
        "endLine": place.end_line,
        "endColumn": place.end_column,
    }
    physical: Json = {"artifactLocation": _artifact(place.file, root)}
    if place.line >= 1:
        physical["region"] = {key: value for key, value in region.items() if value}
    if place.line >= 1 and place.source:
        lines = {"startLine": place.line, "endLine": place.line + len(place.source) - 1}
        physical["contextRegion"] = lines | {"snippet": {"text": "\n".join(place.source)}}
    return {"physicalLocation": physical, "properties": {"inferred": place.inferred}}


def _fix(remedy: Remedy, root: Path) -> Json:
    edit = {
        "artifactLocation": _artifact(remedy.changes[0].file, root),
        "replacements": [_replacement(change) for change in remedy.changes],
    }
    return {"description": _message(remedy.message), "artifactChanges": [edit]}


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
