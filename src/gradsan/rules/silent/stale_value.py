from dataclasses import dataclass

from gradsan.findings.model import Finding
from gradsan.history.events import Applied
from gradsan.history.evidence import StaleCopy
from gradsan.history.values import Leaf
from gradsan.rules.base import Context, Rule, Tracker
from gradsan.rules.shared.carrying import Carried, find_carried, suggest_detaching, suggest_recomputing
from gradsan.rules.shared.graphs import around_call
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import counted, leaves_words, quoted
from gradsan.source.flow import grad_switch_around
from gradsan.source.syntax import innermost

NAME = "stale-value"
_PATIENCE = 2
_MOST_SUSPECTS = 50


@dataclass
class _Suspect:
    latest: StaleCopy
    # How many updates old the copy is, at least.
    age: int = 1
    applications: int = 0
    is_waiting: bool = True
    # Each step adds to the old graph, which is `graph-leak` if it goes on.
    is_growing: bool = False
    # Held back until it is clear which of the two it is.
    finding: Finding | None = None
    is_told: bool = False


class StaleValue(Tracker):
    events = (StaleCopy, Applied)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._suspects: dict[object, _Suspect] = {}

    @property
    def is_suspicious(self) -> bool:
        step = self.context.history.step
        return any(not s.is_told and s.latest.backward.step >= step - 2 for s in self._suspects.values())

    def observed(self, event: object) -> None:
        if isinstance(event, StaleCopy):
            self._reached(event)
        elif isinstance(event, Applied):
            for suspect in self._suspects.values():
                copy = suspect.latest
                if suspect.is_waiting and any(copy.backward in leaf.contributions for leaf in _both(copy, event)):
                    suspect.is_waiting = False
                    suspect.applications += 1
                    if suspect.applications >= _PATIENCE:
                        self._judge(suspect)

    def _reached(self, copy: StaleCopy) -> None:
        key = "cast" if copy.is_cast else (copy.user or copy.tie or copy.backward).stack[:2]
        suspect = self._suspects.get(key)
        if suspect is None:
            if len(self._suspects) < _MOST_SUSPECTS:
                self._suspects[key] = _Suspect(copy)
        elif not suspect.is_told and not suspect.is_waiting:
            is_same_graph = copy.oldest == suspect.latest.oldest
            suspect.is_growing = is_same_graph and copy.sequence != suspect.latest.sequence
            suspect.age = suspect.age + 1 if is_same_graph else 1
            suspect.latest, suspect.is_waiting = copy, True
        elif not suspect.is_told and copy.backward is not suspect.latest.backward:
            suspect.latest = copy

    def _judge(self, suspect: _Suspect) -> None:
        suspect.finding = suspect.finding or _tell(suspect.latest, suspect.age, self.context)
        if not suspect.is_growing:
            suspect.is_told = True
            self.context.report(suspect.finding)

    def finish(self) -> None:
        for suspect in self._suspects.values():
            if suspect.finding is not None and not suspect.is_told:
                self.context.report(suspect.finding)


def _both(copy: StaleCopy, applied: Applied) -> set[Leaf]:
    return set(copy.leaves).intersection(applied.leaves)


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
        name = quoted(carried.keeper.name if carried else None, "a value")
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
        story.help("switch the cache off", "set-keyword", autocast[0], name="cache_enabled", value="False")
        story.help("or keep only the forward pass and the loss inside the autocast block")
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
    faulty="""
        w = nn.Parameter(torch.randn(4))
        optimizer = torch.optim.SGD([w], lr=0.1)
        chosen = torch.cat([w[:1], w[3:]])
        for step in range(5):
            optimizer.zero_grad()
            chosen.norm().backward()
            optimizer.step()
    """,
    repaired="""
        w = nn.Parameter(torch.randn(4))
        optimizer = torch.optim.SGD([w], lr=0.1)
        for step in range(5):
            optimizer.zero_grad()
            chosen = torch.cat([w[:1], w[3:]])
            chosen.norm().backward()
            optimizer.step()
    """,
    leaves_alone="""
        Views, which follow the parameter. Old values that are detached, such as targets and old log-probabilities.
        Graphs whose own parameters were not updated in between, and stale gradients that are applied once or never.
    """,
    cannot_see="Copies without a graph. Python assignments: the statement that keeps a copy is read from the source.",
    tracker=StaleValue,
    recipe="`gradsan.recipes.FilterPenalty` penalises chosen filters at their current values.",
)
