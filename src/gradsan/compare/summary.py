"""Makes the outcome of a search: the verdict, what was left out, and the differences by layer and step."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import get_args

from gradsan.common.units import counted
from gradsan.compare.describe import describe, gap_words, subject
from gradsan.compare.pairs import Stage, What
from gradsan.compare.result import LABELS, Comparison, Row, Run
from gradsan.compare.search import Search

_MOST_NAMES = 4


def _whole_steps(stages: Sequence[Stage]) -> int:
    return sum(stage.sides[0][0].step.is_whole for stage in stages)


def summarized(found: Search, runs: list[Run]) -> Comparison:
    stages, steps = found.stages, _whole_steps(found.stages)
    result = Comparison(same=None, summary="", exact=found.is_exact, sides=runs, rows=_rows(stages))
    result.steps = [stage.number for stage in stages]
    for side, run in enumerate(runs):
        run.unmatched = found.pairing.unmatched(side)
    pairs = [pair for stage in stages for pair in stage.pairs]
    span = f"in {counted(steps, 'step')}" if steps else "in their outputs; neither takes a step"
    if found.parting is not None:
        result.same, result.first = False, describe(found.parting, LABELS)
        result.summary, result.later = f"A and B part ways in step {result.first.step}", _later(found)
    elif found.horizon is not None and not stages:
        result.summary = "could not compare: rounding alone changes the first gradients too much"
    elif not any(pair.decides and pair.what != "weights" for pair in pairs):
        result.summary = "could not compare: no gradient, update or result of A has a counterpart in B"
    elif found.is_exact or all(pair.has_equal_bits for pair in pairs):
        result.same, result.summary = True, f"A and B are the same, bit for bit, {span}"
    else:
        result.same, result.summary = True, f"A and B are the same within rounding {span}"
        result.notes += _rounding_notes(stages)
    updates = [pair for pair in pairs if pair.what == "update"]
    if found.parting and any(pair.scale for pair in updates) and not any(pair.differs for pair in updates):
        result.notes.append(f"yet their updates agree {span}")
    has_statistics = any("BatchNorm" in call.kind for stage in stages[:1] for call in stage.sides[0][0].step.calls)
    if result.same and has_statistics and not any(pair.decides for pair in pairs if pair.what == "output"):
        result.notes.append("BatchNorm's running statistics were not compared, since no evaluation was")
    if found.horizon is not None and stages:
        result.notes.append(f"from step {found.horizon} on, rounding alone has taken them too far apart to compare")
    result.notes += _pairing_notes(found, runs)
    return result


def _later(found: Search) -> str:
    assert found.parting is not None
    stage, cause = found.parting.stage, found.parting.cause
    after = stage.pairs[stage.pairs.index(cause) + 1 :]
    counts = Counter(what for what, _ in {(p.what, p.names) for p in after if p.differs and not p.is_input})
    nouns = {"weights": "initial value", "batch": "batch input"}
    parts = [counted(counts[what], nouns.get(what, what)) for what in get_args(What) if counts[what]]
    later = [each for each in found.stages if each.number > stage.number and each.sides[0][0].step.is_whole]
    differing = sum(any(pair.differs and pair.decides for pair in each.pairs) for each in later)
    words = [f"{', '.join(parts)} in that step"] * bool(parts)
    words += [f"{differing} of {counted(len(later), 'later step')}"] * bool(differing)
    return ", and ".join(words)


def _rounding_notes(stages: Sequence[Stage]) -> Iterator[str]:
    gradients = [(stage, pair) for stage in stages for pair in stage.only("gradient")]
    largest = max((pair.scale for _, pair in gradients), default=0.0)
    if weighty := [(stage, pair) for stage, pair in gradients if pair.gap and pair.scale > 1e-3 * largest]:
        stage, pair = max(weighty, key=lambda each: each[1].gap)
        yield f"the gradients differ by up to {gap_words(pair.gap)} (`{pair.names[0]}`, step {stage.number})"
    dtypes = [sorted({name for stage in stages for name in stage.sides[side][0].step.dtypes}) for side in (0, 1)]
    if all(dtypes) and dtypes[0] != dtypes[1]:
        ours, theirs = map(" and ".join, dtypes)
        yield f"A computes in {ours}, and B in {theirs}; the coarsest dtype sets the tolerance"
    harmless = ((s, pair) for s in stages for pair in s.pairs if pair.differs and pair.gap > 1e-3 and not pair.is_input)
    for stage, pair in harmless:
        yield f"{subject(pair)} differs in step {stage.number}, though the gradients agree"
        return


def _names(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(f"`{name}`" for name in names[:_MOST_NAMES]) + f" and {more:,} more" * (more > 0)


def _pairing_notes(found: Search, runs: list[Run]) -> Iterator[str]:
    pairing = found.pairing
    for side, offset in enumerate(pairing.offsets):
        if offset:
            begins = f"{LABELS[1 - side]} begins with the weights that {LABELS[side]} has in step {offset}"
            yield f"{begins}, so they are compared from there"
    if not any(pairing.offsets) and runs[0].steps != runs[1].steps and found.parting is None:
        shorter = min(runs, key=lambda run: run.steps)
        yield f"{shorter.label} ends after {counted(shorter.steps, 'step')}"
    if pairing.renamed:
        name, other = next(iter(pairing.renamed.items()))
        yield f"matched {counted(len(pairing.renamed), 'renamed parameter')}, such as `{name}` with `{other}`"
    if pairing.transposed:
        yield f"B stores these transposed: {_names(sorted(pairing.transposed))}"
    for run in runs:
        if run.unmatched:
            yield f"only in {run.label}, and so not compared: {_names(run.unmatched)}"


def _rows(stages: Sequence[Stage]) -> list[Row]:
    rows: dict[tuple[What, str], Row] = {}
    for at, stage in enumerate(stages):
        # A block's row comes after those of its layers, as its output does.
        for pair in sorted(stage.pairs, key=lambda pair: pair.is_input):
            key = pair.what, pair.names[0]
            if key not in rows:
                rows[key] = Row(*key, [None] * len(stages), [])
            row = rows[key]
            # An input that differs is reported as its module's.
            if not pair.is_input or pair.differs:
                row.sizes[at] = max(row.sizes[at] or 0.0, float(f"{min(pair.gap, 2.0):.2g}"))
                row.beyond += [at] * (pair.differs and at not in row.beyond[-1:])
    kept = (row for row in rows.values() if any(size is not None for size in row.sizes))
    return sorted(kept, key=lambda row: get_args(What).index(row.what))
