"""Tells a `rank-divergence` finding."""

import re
from collections.abc import Sequence
from dataclasses import replace

from gradsan.findings.drift_causes import Cause
from gradsan.findings.drifts import Drift
from gradsan.findings.model import Event, Finding, Remedy, Severity
from gradsan.findings.ranges import rank_words
from gradsan.findings.traces import RULE, Sample

_NAMES_SHOWN = 3
_EVERY_RANK = "run it on every rank"
_INSIDE = "run the forward pass of each step's last backward outside `no_sync`: DDP decides in forward"
# For each kind of cause: the end of the headline, the label of its line, that of its related place, and the help.
STORIES = {
    "start": (
        "they start from different values",
        "each rank draws its own values here, and nothing makes them equal",
        "",
        "seed all ranks alike before building the model, or `broadcast` the parameters from one rank afterwards",
    ),
    "no-sync": (
        "DistributedDataParallel does not reduce their gradients",
        "this switches the reduction off",
        "this forward pass runs without it, so its backward reduces nothing",
        _INSIDE,
    ),
    "local": (
        "DistributedDataParallel does not reduce their gradients",
        "this switches the reduction off, also for the last backward before the update",
        "so this forward pass prepares none",
        "run each step's last forward and backward outside `no_sync`; for local SGD, average the weights now and then",
    ),
    "bypass": (
        "the forward pass bypasses DistributedDataParallel",
        "this calls past the wrapper, so backward reduces no gradient",
        "",
        "call the wrapper itself, and let the module's `forward` choose what to compute",
    ),
    "again": (
        "DistributedDataParallel reduces only one backward after a forward pass",
        "no forward pass came since the last backward, so these gradients stay on their rank",
        "",
        "add the losses and call backward once, or run the wrapper's forward pass before each backward",
    ),
    "late": (
        "DistributedDataParallel does not know of them",
        "they begin to train here, after the wrapper has listed what it will reduce",
        "",
        "do this before wrapping the model, or wrap it again afterwards",
    ),
    "outside": (
        "they are not part of the model that DistributedDataParallel wraps",
        "they start equal, and nothing reduces their gradients",
        "",
        "make them part of the wrapped model, or `all_reduce` their gradients",
    ),
    "hook": (
        "each rank is left with other gradients",
        "this hook replaces the reduction",
        "",
        "have the hook return the same values on every rank",
    ),
    "reduce-copy": (
        "only a copy of their gradients is reduced",
        "this reduces a copy, and `.grad` keeps the rank's own values",
        "",
        "reduce `.grad` itself, or copy the result back into it",
    ),
    "reduce-to-one": (
        "only one rank gets the sum of their gradients",
        "`reduce` leaves the other ranks without it",
        "",
        "use `all_reduce`, or `broadcast` the weights after each update",
    ),
    "clear on some": (
        "only some ranks drop their gradients before the update",
        "this clears their gradients",
        "this decides whether it runs",
        "skip the update on every rank or on none: `all_reduce` what the decision depends on",
    ),
    "unawaited": (
        "nothing waits for the reduction of their gradients",
        "this returns at once, and the update does not wait for it",
        "",
        "keep the handle, and call its `wait()` before using the gradients",
    ),
    "early": (
        "their gradients are reduced at the wrong time",
        "the update uses gradients that this has not reduced",
        "",
        "reduce after the step's last backward, and before the update",
    ),
    "skipped": (
        "an update uses gradients that were not reduced",
        "this does not come between that backward and its update",
        "this decides whether it runs",
        "reduce before every update, after the step's last backward",
    ),
    "left-out": (
        "their gradients are left out of the reduction",
        "this reduces the model's other gradients, but not theirs",
        "this decides whether it runs",
        "reduce the gradient of every parameter that the ranks share",
    ),
    "use": (
        "each rank computes other gradients for them",
        "their gradients come from here, and nothing reduces them",
        "",
        "reduce their gradients; for a DTensor, give `to_local` or `full_tensor` `grad_placements=[Partial()]`",
    ),
    "edit": (
        "each rank changes their gradients in its own way",
        "this leaves each rank with other gradients",
        "",
        "use the same factor or noise on every rank, or apply it before the reduction",
    ),
    "edit differs": (
        "each rank changes their gradients in its own way",
        "this leaves each rank with other gradients",
        "",
        "give it the same argument on every rank",
    ),
    "edit on some": (
        "only some ranks change their gradients",
        "this changes their gradients",
        "this decides whether it runs",
        "change the gradients of a replica on every rank that has one",
    ),
    "write": (
        "each rank writes other values to them",
        "this writes them, and DDP and `all_reduce` equalise only gradients",
        "",
        "write the same values on every rank, or `broadcast` the result from one",
    ),
    "write on some": (
        "only some ranks write to them",
        "this writes them",
        "this decides whether it runs",
        f"{_EVERY_RANK}, or `broadcast` the result",
    ),
    "step on some": (
        "only some ranks take a step",
        "this updates them",
        "this decides whether it runs",
        "step on every rank or on none: `all_reduce` what the decision depends on",
    ),
    "state on some": (
        "only some ranks load the optimizer's state",
        "this loads it",
        "this decides whether it runs",
        _EVERY_RANK,
    ),
    "schedule on some": (
        "only some ranks step the scheduler",
        "this changes the rate",
        "this decides whether it runs",
        _EVERY_RANK,
    ),
    "options": (
        "the optimizer's options differ",
        "this gives each rank its own value",
        "",
        "use the same value on every rank: `all_reduce` any metric that it depends on",
    ),
    "unknown": (
        "",
        "the ranks agree before this, and differ after it",
        "",
        "look for what depends on the rank: a write, the optimizer's state, or a reduction that is missing",
    ),
}
_SINGULAR = {
    **{f"they {verb}": f"it {verb}s" for verb in ("start", "begin")},
    **{"they are": "it is", "theirs": "this one", "their": "its", "them": "it"},
}
_REPLICAS = {"wrap": "this makes the weights replicas", "replicate": "this takes the weights for replicas"}


def tell(drifts: Sequence[Drift], cause: Cause, others: Sequence[int], severity: Severity) -> Finding:
    """The weights of all `drifts` differ between the first rank and the `others`, for one reason."""
    drift = drifts[0]
    side, ranks = drift.sides[0], [each.trace.rank for each in drift.sides]
    reason, label, related, advice = STORIES.get(cause.kind) or STORIES["unknown"]
    place = cause.act.place if cause.act else side.weight.made_at
    place = place if cause.is_proved else replace(place, inferred=True)
    if cause.only_on is not None:
        label += f" on rank {ranks[cause.only_on]}, but not on rank {ranks[1 - cause.only_on]}"
    if len(drifts) == 1:
        reason, label = _singular(reason), _singular(label)
    events = [Event(place, label)]
    if cause.act and cause.act.related and related and cause.act.related != cause.act.place:
        events.insert(int(cause.kind in {"no-sync", "local"}), Event(cause.act.related, related))
    acts = side.acts(None, drift.parted[0])
    if (made := next((act for act in reversed(acts) if act.kind in _REPLICAS), None)) and made.place != place:
        events.insert(0, Event(made.place, _REPLICAS[made.kind]))
    step = next((act for act in reversed(acts) if act.kind == "step"), None)
    is_later = cause.kind.split()[0] not in {"write", "step", "start", "unknown"}
    if step and is_later and step.place.line != place.line:
        events.append(Event(step.place, "so this updates each rank differently"))

    count = len(drifts)
    message = f"{_names(drifts)} {'differs' if count == 1 else 'differ'} between ranks"
    finding = Finding(RULE, severity, message + f", because {reason}" * bool(reason), place, events, step=drift.step)
    finding.ranks = sorted({ranks[0], *others})
    verb = "differs" if len(others) == 1 else "differ"
    finding.notes.append(f"{rank_words(others)} {verb} from rank {ranks[0]} {_when(drift)}")
    if cause.values:
        finding.notes.append(f"{cause.values[0]} on rank {ranks[0]}, and {cause.values[1]} on rank {ranks[1]}")
    if not drift.is_dated and not cause.is_proved:
        finding.watch_steps = f"{drift.step}:{_step(drift.parted)}"
    finding.remedies.append(Remedy(advice))
    if side.weight.basis == "beside":
        finding.remedies.append(
            Remedy("if each rank is meant to have its own, add `# gradsan: ignore[rank-divergence]`")
        )
    return finding


def _singular(text: str) -> str:
    return re.sub("|".join(_SINGULAR), lambda found: _SINGULAR[found[0]], text)


def _step(pair: Sequence[Sample]) -> int:
    return max(sample.step for sample in pair)


def _when(drift: Drift) -> str:
    parted, until = _step(drift.parted), f"up to the last comparison, in step {_step(drift.latest):,}"
    if drift.agreed is None:
        return f"from {'the start' if parted == 0 else f'step {parted:,} or earlier'} {until}"
    if parted <= drift.step + 1:
        return f"from step {drift.step:,} {until}"
    return f"from a step between {drift.step:,} and {parted - 1:,} {until}"


def _names(drifts: Sequence[Drift]) -> str:
    names = [f"`{drift.sides[0].weight.name}`" for drift in drifts[:_NAMES_SHOWN]]
    if len(drifts) > len(names):
        return f"{', '.join(names)} and {len(drifts) - len(names):,} more"
    return " and ".join([", ".join(names[:-1]), names[-1]] if len(names) > 1 else names)
