"""Explains why DistributedDataParallel got no gradient for some parameters."""

from gradsan.findings.model import Finding
from gradsan.history.evidence import Replicated
from gradsan.history.failures import Failure
from gradsan.history.log import History
from gradsan.history.tracing import leaves_behind
from gradsan.history.values import Backward, Leaf, Value
from gradsan.rules.base import Context
from gradsan.rules.shared.cuts import cuts_before, suggest_joining, tell_cut
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import leaves_words
from gradsan.source.callees import calls_torch
from gradsan.source.flow import condition_of
from gradsan.source.syntax import frames_of, innermost
from gradsan.torchfacts.errors import ErrorKind

NAME = "ddp-mismatch"
_EXPECTS = "this expects a gradient for every parameter in every step"


def tell_unused(failure: Failure, model: Replicated, context: Context) -> list[Finding]:
    history = context.history
    passes = [backward for backward in history.backwards if backward.accumulates and backward.outer is None]
    # With several models, the latest pass may be another's.
    own = [backward for backward in passes if not backward.is_close or set(backward.reached) & set(model.leaves)]
    last = next(reversed(own or passes), None)
    unused = _unused(failure, model, last)
    if not unused:
        return []
    message = f"DistributedDataParallel waits for a gradient that never comes, for {leaves_words(unused, context)}"
    story = Story(NAME, message, model.stack, failure.step)
    frozen = [leaf for leaf in unused if not context.live.is_trainable(leaf)]
    if frozen:
        _tell_frozen(story, model, frozen, context)
    else:
        _tell_left_out(story, model, unused, own, history)
    story.then(last.stack if last else (), "this backward does not reach them", last.step if last else None)
    return [story.then(failure.stack, "the next forward pass raises", failure.step).finding]


def _unused(failure: Failure, model: Replicated, last: Backward | None) -> list[Leaf]:
    """PyTorch's numbers count the parameters that required grad when the model was wrapped."""
    listed = list(map(int, " ".join(failure.kinds.get(ErrorKind.DDP_UNUSED_INDICES, ())).split()))
    reached = set(last.reached if last else ())
    if listed and max(listed) < len(model.leaves):
        return [model.leaves[index] for index in listed]
    return [leaf for leaf in model.leaves if leaf not in reached] if last and last.is_close else []


def _tell_frozen(story: Story, model: Replicated, frozen: list[Leaf], context: Context) -> None:
    cause = next((leaf.frozen_at for leaf in frozen if leaf.frozen_at), ())
    story.finding.cause = innermost(cause or model.stack).place
    story.then(model.stack, "this expects a gradient for every parameter that requires one now")
    story.then(cause, f"this freezes {leaves_words(frozen, context)} afterwards")
    story.help("freeze them before wrapping the model, or wrap it again afterwards")
    _suggest_searching(story, model, "if they are frozen only for a while,")


def _tell_left_out(story: Story, model: Replicated, unused: list[Leaf], own: list[Backward], history: History) -> None:
    wanted, since = set(unused), own[-2].clock if len(own) > 1 else 0
    cuts = cuts_before(own[-1].roots if own else (), history)
    cut = next((cut for cut in cuts if wanted.intersection(leaves_behind(cut))), None)
    calls = [call for call in history.calls() if call.tracked]
    uses = [call for call in calls if any(source.leaf in wanted for source in call.inputs)]
    use = next((call for call in uses if call.clock > since), None)
    # Layers that one line builds are usually run by one line too.
    alike = {leaf for leaf in model.leaves if leaf not in wanted and leaf.made_at == unused[0].made_at != ()}
    uses = uses or [call for call in calls if any(source.leaf in alike for source in call.inputs)]
    condition = next(filter(None, map(condition_of, frames_of(uses[-1].stack))), None) if uses else None
    was_reached = any(wanted.intersection(backward.reached) for backward in own[:-1])
    if cut is not None:
        story.finding.cause = innermost(cut.stack).place
        tell_cut(story.then(model.stack, _EXPECTS), cut)
        suggest_joining(story, cut, history)
    elif use is not None:
        _tell_dropped(story, model, use)
    elif was_reached or (condition and alike):
        story.finding.cause = condition.inferred().place if condition else story.finding.cause
        story.then(model.stack, _EXPECTS)
        story.then(condition.inferred() if condition else (), "this skips them in some steps")
        _suggest_searching(story, model, "they are unused in some steps only, so")
        return
    else:
        made_at = unused[0].made_at if unused[0].made_at[:1] != model.stack[:1] else ()
        story.finding.cause = innermost(made_at or model.stack).place
        story.then(made_at, "this is built, and not used in that step").then(model.stack, _EXPECTS)
    _suggest_searching(story, model, "if they are unused in some steps,")
    if not was_reached:
        story.help("if they are never used, freeze or remove them before wrapping the model")


def _tell_dropped(story: Story, model: Replicated, use: Value) -> None:
    story.finding.cause = innermost(use.stack).place
    story.then(model.stack, _EXPECTS).then(use.stack, "this result has no part in the loss", use.step)


def _suggest_searching(story: Story, model: Replicated, when: str) -> None:
    message = f"{when} let DDP look for unused parameters, at the cost of a graph walk a step"
    wrapping = innermost(model.stack)
    if calls_torch(wrapping, "DistributedDataParallel"):
        story.help(message, "set-keyword", wrapping, name="find_unused_parameters", value="True")
    else:
        story.help(f"{message}: have what wraps the model give it `find_unused_parameters=True`")
