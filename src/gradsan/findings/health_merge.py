"""Puts the health of several ranks together: shards add up, and of replicas one speaks for all."""

from collections.abc import Sequence
from dataclasses import replace

from gradsan.common.units import counted
from gradsan.findings.health import (
    MEASURES,
    Health,
    ParameterHealth,
    Series,
    global_norm,
    joined,
    prevailing_state,
    rounded,
    weighted_mean,
)


def merge_health(parts: Sequence[Health]) -> Health | None:
    """Processes that are not ranks of one job trained different things, so only the longest training is kept."""
    parts = sorted((part for part in parts if part.steps), key=lambda part: (-part.steps[-1], part.ranks))
    if len(parts) < 2:
        return next(iter(parts), None)
    kept, ranks = parts[:1], set(parts[0].ranks)
    for part in parts[1:]:
        if ranks and part.ranks and ranks.isdisjoint(part.ranks):
            kept.append(part)
            ranks.update(part.ranks)
    whole = _merge_ranks(sorted(kept, key=lambda part: part.ranks)) if kept[1:] else kept[0]
    left_out = [f"{counted(len(parts) - len(kept), 'other training')} in this report, not shown"] * (kept != parts)
    return replace(whole, notes=[*whole.notes, *left_out])


def _merge_ranks(parts: Sequence[Health]) -> Health:
    steps = sorted({step for part in parts for step in part.steps})
    parts = [part if part.steps == steps else _at_steps(part, steps) for part in parts]
    # Ranks clip and skip together.
    whole = replace(parts[0], ranks=sorted(rank for part in parts for rank in part.ranks), losses={})
    whole.learning_rates = {group: rates for part in reversed(parts) for group, rates in part.learning_rates.items()}
    for name in dict.fromkeys(name for part in parts for name in part.losses):
        mean = weighted_mean((part.losses.get(name, []), [len(part.ranks)] * len(steps)) for part in parts)
        whole.losses[name] = [rounded(loss, 6) for loss in mean]
    shards: dict[str, list[ParameterHealth]] = {}
    for parameter in (parameter for part in parts for parameter in part.parameters):
        known = shards.setdefault(parameter.name, [])
        known += [parameter] * all(set(other.shards).isdisjoint(parameter.shards) for other in known)
    whole.parameters = [_merge_shards(known, steps) if known[1:] else known[0] for known in shards.values()]
    whole.gradient_norm = global_norm(whole.parameters)
    return whole


def _merge_shards(shards: list[ParameterHealth], steps: list[int]) -> ParameterHealth:
    whole = joined(shards[0].name, shards)
    whole.shards, whole.shard_count = sorted(each for part in shards for each in part.shards), shards[0].shard_count
    for name in MEASURES:
        # A rank that was killed has fewer samples, and the other shards alone would look like a fall.
        series = [getattr(part, name) for part in shards if getattr(part, name) and name != "lost"]
        is_whole = [None not in column for column in zip(*series, strict=True)] or [True] * len(steps)
        numbers = zip(getattr(whole, name), is_whole, strict=False)
        setattr(whole, name, [rounded(number) if is_known else None for number, is_known in numbers])
    # One shard's gradient may be all zeros.
    whole.states = []
    for step in steps:
        states = [state for part in shards if (state := part.state_at(step))]
        state = "trained" if "trained" in states else next(iter(states), None)
        if state and not (whole.states and whole.states[-1][1] == state):
            whole.states.append((step, state))
    whole.state = prevailing_state(whole, steps) if whole.states else whole.state
    return whole


def _at_steps(health: Health, steps: list[int]) -> Health:
    places = {step: at for at, step in enumerate(health.steps)}

    def moved(series: Series) -> Series:
        return [series[places[step]] if step in places else None for step in steps if series]

    def counts(series: list[int]) -> list[int]:
        return [series[places[step]] if step in places else 0 for step in steps if series]

    return replace(
        health,
        steps=steps,
        parameters=[replace(each, **{m: moved(getattr(each, m)) for m in MEASURES}) for each in health.parameters],  # type: ignore[arg-type]
        losses={name: moved(series) for name, series in health.losses.items()},
        learning_rates={name: moved(series) for name, series in health.learning_rates.items()},
        unclipped_norm=moved(health.unclipped_norm),
        loss_scale=moved(health.loss_scale),
        clips=counts(health.clips),
        clipped=counts(health.clipped),
        skipped=counts(health.skipped),
    )
