import ast
import math
from dataclasses import dataclass

from gradsan.findings.model import Finding
from gradsan.history.tracing import ancestors
from gradsan.history.update_evidence import Broadcast, ScoresUsed, UnevenMeans, WeightedMean, WrongScores
from gradsan.history.values import Applied, Backward, Stack, Value
from gradsan.rules.base import Context, RepairCheck, Rule, handles
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import op_words
from gradsan.rules.suspects import Repeated, Tally
from gradsan.rules.update.loss_misuse_shapes import (
    NAME,
    Flow,
    is_mistaken,
    is_reduced_again,
    tell_broadcast,
    tell_weighted_mean,
)
from gradsan.rules.update.loss_misuse_terms import DroppedTerms
from gradsan.source.callees import callee_built, calls_torch
from gradsan.source.spelling import argument_of, owner_of
from gradsan.source.syntax import Syntax, called_name, frames_of, innermost
from gradsan.torchfacts.operators import LINEAR

_PATIENCE, _AT_EXIT = 4, 2
_MOST_WAITING = 256
_Suspicious = WrongScores | Broadcast | WeightedMean
# For each criterion: the function and the module that take what it was given instead.
_INSTEAD = {
    "nll_loss": ("cross_entropy", "NLLLoss", "CrossEntropyLoss"),
    "binary_cross_entropy_with_logits": ("binary_cross_entropy", "BCEWithLogitsLoss", "BCELoss"),
}


@dataclass(frozen=True)
class _Trained:
    """A suspicious call, and a pass whose loss it went into."""

    event: _Suspicious
    backward: Backward


class LossMisuse(DroppedTerms):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._waiting: list[_Suspicious] = []
        self._unapplied: dict[Stack, _Trained] = {}
        self._calls = Tally[_Trained](self, self._tell, _PATIENCE, _AT_EXIT)
        self._uneven = Tally[UnevenMeans](self, _tell_uneven, _PATIENCE, _AT_EXIT)
        # For the lines whose probabilities have other uses, one of those.
        self._users: dict[Stack, Stack] = {}

    @handles(WrongScores, Broadcast, WeightedMean)
    def wait_for_backward(self, event: _Suspicious) -> None:
        self._waiting = [*self._waiting[-_MOST_WAITING:], event]

    @handles(Backward)
    def check_loss(self, backward: Backward) -> None:
        if not (self._waiting and backward.accumulates):
            return
        flow = Flow(backward.roots)
        found = [each for each in self._waiting if _call_of(each) in flow.behind]
        self._waiting = [x for x in self._waiting if x not in found and _call_of(x).step == backward.step]
        broadcasts = [each for each in found if isinstance(each, Broadcast)]
        mistaken = [each for each in broadcasts if is_mistaken(each, broadcasts, flow)]
        # A second broadcast follows from the first.
        for event in found:
            is_unweighted = isinstance(event, WeightedMean) and is_reduced_again(event, flow)
            if is_unweighted or event in mistaken[:1] or (isinstance(event, WrongScores) and _is_loss(event, flow)):
                self._unapplied[_call_of(event).stack] = _Trained(event, backward)

    @handles(Applied)
    def applied(self, update: Applied) -> None:
        """An attack or a saliency map may well push on raw scores, but it trains no parameter."""
        for stack, trained in list(self._unapplied.items()):
            if any(leaf.is_parameter and trained.backward in leaf.contributions for leaf in update.leaves):
                self._calls.count(stack, self._unapplied.pop(stack))

    @handles(ScoresUsed)
    def used(self, event: ScoresUsed) -> None:
        if event.maker[:1] in self._users:
            return
        self._users[event.maker[:1]] = event.user
        for suspect in self._calls.values():
            if suspect.finding is not None and isinstance(suspect.latest.event, WrongScores):
                self._calls.withdraw(suspect, may_return=True)
                self._calls.review(suspect)

    @handles(UnevenMeans)
    def uneven(self, event: UnevenMeans) -> None:
        self._uneven.count(event.criterion.stack, event)

    def _tell(self, suspect: Repeated[_Trained]) -> Finding:
        event, backward = suspect.latest.event, suspect.latest.backward
        if isinstance(event, Broadcast):
            return tell_broadcast(event, backward)
        if isinstance(event, WeightedMean):
            return tell_weighted_mean(event, backward)
        maker, criterion = event.maker, event.criterion
        made, given, name = innermost(maker.stack), innermost(criterion.stack), criterion.op.name
        first, second = op_words(maker.op.name), op_words(name)
        is_written = called_name(made.node).lower().replace("_", "") == maker.op.name.replace("_", "")
        if event.kind == "other dimension":
            message = f"{second} is given log-probabilities over another dimension than the classes"
        elif name in {"nll_loss", "kl_div"}:
            values = "raw scores" if event.kind == "scores" else "probabilities"
            message = f"{second} needs log-probabilities, but is given {values}"
        else:
            message = f"the result of {first} goes into {second}, which applies it again"
        story = Story(NAME, message, made if is_written and event.kind != "scores" else given, backward.step, "warning")
        story.then(made, "this makes raw scores" if event.kind == "scores" else f"{first} normalises the scores")
        story.then(
            given, f"{second} takes them for {'log-probabilities' if name in {'nll_loss', 'kl_div'} else 'raw scores'}"
        )
        if consequence := _consequence(event):
            story.note(consequence)
        if event.kind == "other dimension":
            return story.help("take the `log_softmax` over dimension 1").finding
        if name in _INSTEAD and (event.kind == "scores" or name != "nll_loss"):
            return _suggest_criterion(story, given, criterion).finding
        return self._suggest_input(story, event, made if is_written else None).finding

    def _suggest_input(self, story: Story, event: WrongScores, made: Syntax | None) -> Story:
        needs_logs = event.criterion.op.name in {"nll_loss", "kl_div"}
        advice = "give it the result of `log_softmax`" if needs_logs else "give it the raw scores"
        if user := self._users.get(event.maker.stack[:1]):
            line = innermost(user).place.line
            return story.help(f"{advice}, and keep the probabilities for line {line}, which needs them")
        if made is None or event.maker.op.name != "softmax":
            return story.help(advice)
        if needs_logs:
            is_function = calls_torch(made, "softmax") or (owner_of(made, "softmax") and made.keyword("dim"))
            return story.help(
                advice, "replace-name" * bool(is_function), made, old="softmax", new="log_softmax", alters="loss"
            )
        # A method of the tensor takes only a dimension.
        first = argument_of(made, 0, "input")
        is_method = first is None or isinstance(first, ast.Constant | ast.UnaryOp)
        scores = owner_of(made, "softmax") if is_method else first
        return story.help(advice, "unwrap", made, made.at(scores), alters="loss") if scores else story.help(advice)


def _call_of(event: _Suspicious) -> Value:
    return event.criterion if isinstance(event, WrongScores) else event.call


def _is_loss(event: WrongScores, flow: Flow) -> bool:
    """`nll_loss` also serves to pick one value from each row, for a loss that is written by hand."""
    criterion = event.criterion
    if criterion.op.name == "log_softmax":
        return any(user.op.name in {"nll_loss", "kl_div"} for user in flow.users(criterion))
    if criterion.op.name not in {"nll_loss", "kl_div"}:
        return True
    others = (
        user for user in flow.after(event.maker) if user not in set(ancestors([criterion])) and user is not criterion
    )
    later = set(flow.after(criterion))
    return all(user.op.name in LINEAR for user in later) and all(user in later for user in others)


def _consequence(event: WrongScores) -> str:
    """What a softmax or sigmoid of numbers between 0 and 1 can come to."""
    if event.criterion.op.name in {"cross_entropy", "log_softmax"}:
        best = math.e / (math.e + event.classes - 1)
        return f"no class can get a probability above {best:.2f}, so the loss cannot fall below {-math.log(best):.2f}"
    if event.maker.op.name == "sigmoid" and event.kind == "probabilities":
        return "every prediction lies between 0.5 and 0.73, so none can be negative"
    return "the loss has no lower bound, and falls as the scores grow" if event.kind == "scores" else ""


def _suggest_criterion(story: Story, given: Syntax, criterion: Value) -> Story:
    old = criterion.op.name
    new, old_module, new_module = _INSTEAD[old]
    built = callee_built(given, frames_of(criterion.stack))
    if calls_torch(given, old):
        story.help(f"use `{new}`", "replace-name", given, old=old, new=new, alters="loss")
    elif built is not None and calls_torch(built, old_module):
        story.help(f"use `{new_module}`", "replace-name", built, old=old_module, new=new_module, alters="loss")
    else:
        story.help(f"use `{new}`")
    return (
        story
        if old == "nll_loss"
        else story.help("or leave out the sigmoid, which is more exact and safe under autocast")
    )


def _tell_uneven(suspect: Repeated[UnevenMeans]) -> Finding:
    event = suspect.latest
    fewest, most = min(event.counts), max(event.counts)
    message = f"means over {fewest:,} to {most:,} targets get the same weight in one update"
    message += ": sum each micro-batch's loss, and divide by the count of all"
    return Story(NAME, message, event.criterion.stack, event.update.step, "note").finding


RULE = Rule(
    NAME,
    "a loss is given the wrong kind of values, or shapes that broadcast",
    why="""
        These losses fall, and train something else than was meant. gradsan warns once parameters have been trained on
        one for 4 steps, or for 2 if the run ends there:

        - A softmax goes into `cross_entropy`, or a sigmoid into a loss `with_logits`, which applies it again.
        - `nll_loss` or `kl_div` is given raw scores, probabilities, or a `log_softmax` over the wrong dimension.
        - A prediction of shape `[N, 1]` meets a target of shape `[N]`, so that each is compared with every other.
        - A criterion's mean is multiplied by a weight or a mask for each sample, and then reduced again.

        Two facts get a note: micro-batches with unequal numbers of targets whose means are averaged, and a loss term
        that is computed with a graph in each step and then dropped or overwritten.
    """,
    example="""
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(5):
            x = torch.randn(8, 2)
      -     loss = (model(x) - x.sum(1)).square().mean()
      +     loss = (model(x).squeeze(1) - x.sum(1)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    """,
    leaves_alone="""
        Soft targets, a repeated `log_softmax`, a cross-entropy that is written by hand around `nll_loss`, and pairwise
        losses that make their shapes on purpose.
    """,
    cannot_see="A softmax that is written by hand or scaled on the way.",
    detector=LossMisuse,
    sensors=("gradients", "criteria"),
    repair_check=RepairCheck.NEW_UPDATE,
)
