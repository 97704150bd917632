from dataclasses import dataclass

from gradsan.common.units import counted
from gradsan.findings.model import Finding
from gradsan.history.evidence import StaleCopy
from gradsan.history.values import Applied
from gradsan.rules.base import Context, Detector, Rule, handles
from gradsan.rules.shared.carrying import Carried, find_carried, suggest_detaching, suggest_recomputing
from gradsan.rules.shared.graphs import around_call
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import leaves_words, quoted
from gradsan.rules.suspects import Suspect, Suspects
from gradsan.source.callees import calls_torch
from gradsan.source.flow import grad_switch_around
from gradsan.source.syntax import innermost

NAME = "stale-value"
_MOST_SUSPECTS = 50


@dataclass(eq=False)
class _Copy(Suspect):
    """The evidence is the number of updates that applied a gradient at its old values."""

    patience = 2
    latest: StaleCopy
    # How many updates old the copy is, at least.
    age: int = 1
    is_applied: bool = False
    # Each step adds to the old graph, which is `graph-leak` if it goes on.
    is_growing: bool = False
    # Told early, and held back until it is clear which of the two it is.
    draft: Finding | None = None

    def is_ripe(self, *, at_exit: bool) -> bool:
        return self.evidence >= self.patience and (at_exit or not self.is_growing)


class StaleValue(Detector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._suspects = Suspects[_Copy](self, lambda suspect: suspect.draft)

    @handles(StaleCopy)
    def reached(self, copy: StaleCopy) -> None:
        key = "cast" if copy.is_cast else (copy.user or copy.tie or copy.backward).stack[:2]
        if key not in self._suspects and len(self._suspects) >= _MOST_SUSPECTS:
            return
        suspect = self._suspects.setdefault(key, _Copy(copy))
        if suspect.is_applied:
            is_same_graph = copy.oldest == suspect.latest.oldest
            suspect.is_growing = is_same_graph and copy.sequence != suspect.latest.sequence
            suspect.age = suspect.age + 1 if is_same_graph else 1
        if copy.backward is not suspect.latest.backward:
            suspect.latest = copy
        suspect.is_applied, suspect.seen_step = False, copy.backward.step

    @handles(Applied)
    def applied(self, event: Applied) -> None:
        for suspect in self._suspects.values():
            copy = suspect.latest
            both = () if suspect.is_applied or suspect.is_judged else set(copy.leaves).intersection(event.leaves)
            if any(copy.backward in leaf.contributions for leaf in both):
                suspect.is_applied, suspect.evidence = True, suspect.evidence + 1
                if suspect.evidence == suspect.patience:
                    suspect.draft = _tell(copy, suspect.age, self.context)
                self._suspects.review(suspect)


def _tell(copy: StaleCopy, age: int, context: Context) -> Finding:
    leaves, old = leaves_words(copy.leaves, context), f"{counted(age, 'update')} old"
    used = copy.user.stack if copy.user else ()
    autocast = grad_switch_around(used, {"autocast"}) if copy.is_cast else None
    carried: Carried | None = None
    if autocast is not None:
        story = Story(NAME, f"autocast reuses casts of the weights that are {old}", autocast[0], None, "warning")
        story.then(autocast[0], "casts are cached until this block ends")
    else:
        near = used or copy.backward.stack
        carried = find_carried(copy.sequence, copy.tie, copy.user, near, context, after_failure=False)
        name = quoted(carried.keeper.name or next(iter(carried.holders), None) if carried else None, "a value")
        cause = carried.keeper.syntax if carried else innermost(near).inferred()
        story = Story(NAME, f"{name} was computed from {leaves}, and is {old} when it is used", cause, None, "warning")
        carried.tell(story) if carried else story.then(cause, "this takes a value that was computed in an earlier step")
    story.finding.step = copy.backward.step
    story.finding.graph = around_call(copy.backward.roots, copy.tie, f"this value is {old}", context)
    leaves = "the weights" if autocast else leaves
    applied = next((leaf.applied for leaf in copy.leaves if leaf.applied), None)
    story.then(applied.stack if applied else (), f"this updates {leaves}", applied.step if applied else None)
    story.then(used if autocast or carried else (), "this still uses the old values", copy.backward.step)
    story.then(copy.backward.stack, "so this gives the gradient at the old values", copy.backward.step)
    if autocast is not None:
        if calls_torch(autocast[0], "autocast"):
            story.help("switch the cache off", "set-keyword", autocast[0], name="cache_enabled", value="False")
        story.help("keep only the forward pass and the loss inside the autocast block")
    elif carried is None:
        story.help("compute it again in each step, from the current parameters")
    elif carried.is_recurrent or carried.is_data:
        suggest_detaching(story, carried, copy.backward.stack)
    if carried is not None and not carried.is_recurrent:
        suggest_recomputing(story, carried)
    return story.finding


RULE = Rule(
    NAME,
    "a copy of parameters is used after they were updated",
    why="""
        `torch.cat`, `stack`, indexing by a list, arithmetic and casts all make copies. A copy of a parameter that is
        made once keeps its old values, while its graph still leads to the parameter. If that graph saved nothing, or
        is retained, backward does not raise. Each step then applies the gradient at the old values, which pushes in
        one direction for ever. An autocast block around the whole loop does the same, with its cached casts.
    """,
    example="""
        w = nn.Parameter(torch.randn(4))
        optimizer = torch.optim.SGD([w], lr=0.1)
      - chosen = torch.cat([w[:1], w[3:]])
        for step in range(5):
            optimizer.zero_grad()
      +     chosen = torch.cat([w[:1], w[3:]])
            chosen.norm().backward()
            optimizer.step()
    """,
    leaves_alone="""
        Views, which follow the parameter. Old values that are detached, such as targets and old log-probabilities.
        Graphs whose own parameters were not updated in between, and stale gradients that are applied once or never.
    """,
    cannot_see="Copies without a graph. Python assignments: the statement that keeps a copy is read from the source.",
    detector=StaleValue,
    sensors=("gradients", "stale_graphs"),
    supersedes=("graph-leak",),
    recipe="`gradsan.recipes.FilterPenalty` penalises chosen filters at their current values.",
)
