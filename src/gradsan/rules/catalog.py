"""Every rule, and which of them explains an error."""

from collections.abc import Callable
from importlib import import_module

from gradsan.findings.filters import is_selected
from gradsan.findings.model import Finding
from gradsan.history.failures import Failure
from gradsan.rules.base import Context, Rule
from gradsan.rules.raised import function_contract, unexplained
from gradsan.rules.shared.graphs import around_failure
from gradsan.settings import Settings
from gradsan.torchfacts.errors import ONLY_IN_BACKWARD

# In the order of the manual, which is also the order in which rules are asked.
_MODULES = (
    "raised.saved_tensor_modified",
    "raised.graph_freed",
    "raised.leaf_modified",
    "raised.view_modified",
    "raised.no_graph",
    "raised.unused_input",
    "raised.non_leaf",
    "raised.function_contract",
    "raised.inference_tensor",
    "raised.checkpoint_mismatch",
    "raised.ddp_mismatch",
    "raised.non_scalar_loss",
    "raised.dtype_mismatch",
    "raised.compile_limit",
    "silent.hidden_write",
    "silent.stale_value",
    "silent.graph_leak",
    "silent.gradient_cut",
    "silent.not_optimized",
    "silent.stale_gradient",
    "silent.nonfinite_gradient",
    "silent.wrong_backward",
    "update.loss_misuse",
    "update.amp_misuse",
    "update.clip_misuse",
    "update.optimizer_setup",
    "update.frozen_changes",
    "update.lost_update",
    "update.wrong_mode",
    "update.wrong_sharing",
    "update.nonfinite_value",
    "update.rank_divergence",
    "raised.unexplained",
)
_ALL: list[Rule] = [import_module(f"gradsan.rules.{module}").RULE for module in _MODULES]
RULES = {rule.name: rule for rule in _ALL}


def needed_for(settings: Settings) -> list[Rule]:
    """The rules whose sensors and detectors have to run."""
    allowed = (rule for rule in _ALL if not rule.opt_in or getattr(settings, rule.opt_in))
    return [rule for rule in allowed if any(is_selected(name, settings) for name in (rule.name, *rule.also_reports))]


def is_autograd_error(message: object) -> bool:
    """Whether an error that was raised outside a backward pass is one for the rules."""
    kinds = (kind for rule in _ALL for kind in rule.errors if kind not in ONLY_IN_BACKWARD)
    return isinstance(message, str) and any(kind.search(message) for kind in kinds)


def explain(
    failure: Failure, context: Context, needed: set[str], on_fault: Callable[[str, Exception], None]
) -> list[Finding]:
    """The findings of the first rule that can tell what happened. Only the `needed` rules have had their sensors."""
    fitting = [rule for rule in _ALL if rule is not unexplained.RULE and failure.kinds.keys() & rule.errors]
    # Whatever else goes wrong in or around a custom Function is a matter of its contract.
    for rule in dict.fromkeys([*fitting, function_contract.RULE, unexplained.RULE]):
        try:
            findings = rule.explain(failure, context) if rule.explain else []
            for finding in findings:
                finding.graph = finding.graph or around_failure(failure, context)
        except Exception as fault:
            on_fault(f"the rule {rule.name}", fault)
        else:
            # The error of a rule that is switched off must not come back as unexplained.
            if findings or (rule.sensors and rule.name not in needed):
                return findings
    return []
