"""Every rule, and which of them explains an error."""

import re
from collections.abc import Callable

from gradsan.findings.model import Finding
from gradsan.history.failures import Failure
from gradsan.rules.base import Context, Rule
from gradsan.rules.raised import (
    checkpoint_mismatch,
    ddp_mismatch,
    function_contract,
    graph_freed,
    inference_tensor,
    leaf_modified,
    no_graph,
    non_leaf,
    saved_tensor_modified,
    unexplained,
    unused_input,
    view_modified,
)
from gradsan.rules.shared.graphs import around_failure
from gradsan.rules.silent import (
    gradient_cut,
    graph_leak,
    hidden_write,
    nonfinite_gradient,
    not_optimized,
    stale_gradient,
    stale_value,
    wrong_backward,
)

_ALL = (
    saved_tensor_modified.RULE,
    graph_freed.RULE,
    leaf_modified.RULE,
    view_modified.RULE,
    no_graph.RULE,
    unused_input.RULE,
    non_leaf.RULE,
    function_contract.RULE,
    inference_tensor.RULE,
    checkpoint_mismatch.RULE,
    ddp_mismatch.RULE,
    hidden_write.RULE,
    stale_value.RULE,
    graph_leak.RULE,
    gradient_cut.RULE,
    not_optimized.RULE,
    stale_gradient.RULE,
    nonfinite_gradient.RULE,
    wrong_backward.RULE,
    unexplained.RULE,
)
RULES: dict[str, Rule] = {rule.name: rule for rule in _ALL}


def is_autograd_error(message: object) -> bool:
    return isinstance(message, str) and any(kind.search(message) for rule in _ALL for kind in rule.errors)


def explain(failure: Failure, context: Context, on_fault: Callable[[str, Exception], None]) -> list[Finding]:
    """The findings of the first rule that can tell what happened."""
    fitting = [rule for rule in _ALL[:-1] if not failure.kinds.keys().isdisjoint(rule.errors)]
    # Whatever else goes wrong in or around a custom Function is a matter of its contract.
    for rule in dict.fromkeys([*fitting, function_contract.RULE, unexplained.RULE]):
        try:
            findings = rule.explain(failure, context) if rule.explain else []
            for finding in findings:
                finding.graph = finding.graph or around_failure(failure, context)
        except Exception as fault:
            on_fault(f"the rule {rule.name}", fault)
        else:
            if findings:
                return findings
    return []


def manual() -> str:
    """The text of docs/rules.md."""
    rows = "".join(f"| [`{rule.name}`](#{rule.name}) | {rule.summary} |\n" for rule in _ALL)
    pages = "".join(f"\n## {rule.name}\n\n{re.sub(r'(?m)^## ', '### ', rule.text)}" for rule in _ALL)
    intro = (
        "`gradsan explain RULE` prints the same text. The examples assume `import torch` and `from torch import nn`."
    )
    return f"# Rules\n\n{intro}\n\n| Rule | Reports that |\n| --- | --- |\n{rows}{pages}"
