"""Why a finding has no graph. docs/graph.md lists those that have one."""

from gradsan.findings.model import Finding
from gradsan.findings.report import Report
from gradsan.rules.catalog import RULES

_DRAWN_FROM_CALLS = {"hidden-write", "nonfinite-gradient", "stale-value", "gradient-cut", "no-graph"}


def why_no_graph(finding: Finding, report: Report) -> str:
    rule = RULES.get(finding.rule)
    # Some rules both explain PyTorch's errors and warn of silent faults.
    may_be_raised = rule and rule.explain and (finding.severity == "error" or not rule.detector)
    if rule and not may_be_raised and rule.name not in _DRAWN_FROM_CALLS:
        return "none is drawn for this kind of fault, which does not lie at one node of the graph"
    # Whatever wrote such a report may not have stored graphs.
    if rule is None or not all(run.checks for run in report.all_runs):
        return "the report holds none for this finding"
    if rule.name not in _DRAWN_FROM_CALLS:
        return "for this rule, there is one only if PyTorch raises inside a backward pass"
    if finding.watch_steps:
        return "it is drawn from recorded calls, and this step was watched lightly"
    return "it is drawn around the call at fault, and this finding has no such call on record"
