"""The curves of the whole run, with a few words on each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from gradsan.common.units import counted, number_words
from gradsan.findings.health import Health, Series
from gradsan.findings.ranges import rank_words


@dataclass(frozen=True)
class Curve:
    title: str
    # By name.
    lines: dict[str, Series]
    remark: str = ""
    is_logarithmic: bool = False


def curves_of(health: Health) -> list[Curve]:
    return [curve for curve in _curves(health) if curve.lines or curve.remark]


def _curves(health: Health) -> Iterator[Curve]:
    ranks = len(health.ranks)
    yield Curve("loss", health.losses, f"mean of {ranks:,} ranks" * (ranks > 1 and bool(health.losses)))
    norms = {"before clipping": health.unclipped_norm, "applied": health.gradient_norm}
    clips = f"clipped in {sum(health.clipped):,} of {counted(sum(health.clips), 'call')}" * any(health.clips)
    yield Curve("gradient norm", {name: series for name, series in norms.items() if series}, clips, True)
    yield Curve("learning rate", distinct_rates(health))
    skips = f"{counted(sum(health.skipped), 'step')} skipped" * bool(health.skipped)
    yield Curve("loss scale", {"scale": health.loss_scale} if health.loss_scale else {}, skips, True)


def distinct_rates(health: Health) -> dict[str, Series]:
    """Param groups often differ only in their weight decay."""
    first: dict[frozenset[float | None], str] = {}
    for name, series in health.learning_rates.items():
        first.setdefault(frozenset(series) - {None}, name)
    return {name: health.learning_rates[name] for name in first.values()}


def course_words(series: Series) -> str:
    """From its first finite value to its last. A scaler's first steps overflow by design."""
    known = [number for number in series if number is not None]
    return " → ".join(dict.fromkeys(map(number_words, [*filter(math.isfinite, known)][:1] + known[-1:])))


def sampling_words(health: Health) -> str:
    return f"{counted(len(health.steps), 'sample')} of steps {health.steps[0]:,} to {health.steps[-1]:,}"


def remarks_on(health: Health) -> list[str]:
    """What the numbers do not cover."""
    partial = any(len(each.shards) < each.shard_count for each in health.parameters)
    shards = f"of sharded parameters, only the shards of {rank_words(health.ranks) if health.ranks else 'one rank'}"
    return [*health.notes, *[f"{shards} are counted"] * partial]
