"""Puts a difference into words, and finds its lines."""

import math
from collections.abc import Iterator, Sequence

from gradsan.common.units import counted
from gradsan.compare.pairs import Pair, Stage, gap_between
from gradsan.compare.patterns import Pattern, is_round, pattern_of
from gradsan.compare.result import Difference, Spot
from gradsan.compare.search import Parting
from gradsan.compare.sketches import norm_of
from gradsan.compare.trace import Stepping
from gradsan.findings.model import Event

# These choose how an optimizer computes, and not what.
_WAYS = {"foreach", "fused", "capturable", "differentiable", "initial_lr", "max_lr", "min_lr"}
_MOST_OPTIONS = 3
Labels = Sequence[str]


def gap_words(gap: float) -> str:
    return f"{100 * gap:.0f}%" if gap >= 0.1 else f"{100 * gap:.2g}%" if gap >= 1e-3 else f"{gap:.1e}"


def subject(pair: Pair) -> str:
    """As in "the gradient of `model.fc.weight`"."""
    name = f"`{pair.names[0]}`"
    key = "" if pair.key in ("", "0") else f" `{pair.key}`" if not pair.key.isdecimal() else f" {pair.key}"
    if pair.what == "loss":
        return "the loss" + f" of pass {pair.key}" * (len(pair.moments[0].step.losses) > 1)
    if pair.what == "batch":
        return f"the batch that {name} is given" + f" as argument{key}" * bool(key)
    if pair.what == "weights":
        return f"the value that {name} starts with"
    what = "input" if pair.is_input else "unclipped gradient" if pair.is_unclipped else pair.what
    return f"{what}{key} of {name}" if key[1:].isdecimal() else f"the {what}{key} of {name}"


def describe(parting: Parting, labels: Labels) -> Difference:
    stage, pair = parting.stage, parting.cause
    pattern, within = pattern_of(pair), None
    notes = [*_pattern_notes(stage, pair, pattern, labels), *_circumstances(stage, pair, labels)]
    if pair.is_input and pair.calls:
        within = outer.name if (outer := stage.outer.get(id(pair.calls[0]))) else ""
        code = f"`{within}`" if within else "the code between the modules"
        notes.insert(0, f"{code} computes it, after the last module whose output agrees")
    if pair.names[0].partition(".")[2] != pair.names[1].partition(".")[2]:
        notes.append(f"{labels[1]} calls it `{pair.names[1]}`")
    has_size = pair.gap < math.inf
    return Difference(
        stage.number,
        pair.what,
        pair.names[0],
        f"{subject(pair)} {_how(pair, pattern, labels)}",
        pair.gap if has_size else None,
        max(pair.tolerance, 0.0) if has_size else None,
        pattern.kind,
        pattern.factor,
        within,
        [_spot(stage, pair, side, labels[side]) for side in (0, 1)],
        notes,
        _agreed(stage, pair),
    )


def _factor_words(factor: float, labels: Labels) -> str:
    ratio = max(abs(factor), 1 / abs(factor))
    digits = max(3, 2 - math.floor(math.log10(ratio - 1 or 1)))
    times = f"{ratio:,.0f}" if is_round(ratio) else f"{ratio:.{digits}g}"
    return f"is {times} times as large in {labels[abs(factor) > 1]}" + ", with the opposite sign" * (factor < 0)


def _how(pair: Pair, pattern: Pattern, labels: Labels) -> str:
    (ours, theirs), (a, b) = pair.sketches, labels
    lacking = labels[ours is not None and (theirs is None or norm_of(ours) > 0)]
    match pattern.kind:
        case "nonfinite":
            kinds = [each.nonfinite if each else "" for each in pair.sketches]
            return " and ".join(f"has {kind} in {label}" for kind, label in zip(kinds, labels, strict=True) if kind)
        case "missing":
            return f"is missing in {lacking}"
        case "zero":
            return f"is zero in {lacking}"
        case "shape":
            return f"is {ours} in {a} and {theirs} in {b}"
        case "transposed":
            return f"is transposed in {b}"
        case "sign":
            return f"has the opposite sign in {b}"
        case "factor":
            return _factor_words(pattern.factor or 1, labels)
        case "order":
            return f"has the same values in another order in {b}"
        case "random":
            return f"comes from other random numbers in {b}"
    if pair.is_pooled:
        return "differs"
    return f"differs by about {gap_words(pair.gap)}" if pair.gap else "differs in its bits"


def _batch_rows(stage: Stage, side: int) -> int:
    """Of the step's last batch."""
    calls = reversed(stage.sides[side][0].step.calls)
    given = (each for call in calls if call.has_grad for each in call.batch.values())
    return next((each.shape[0] for each in given if each.shape), 0)


def _pattern_notes(stage: Stage, pair: Pair, pattern: Pattern, labels: Labels) -> Iterator[str]:
    if pattern.factor is None:
        return
    if pair.what in ("gradient", "update"):
        others = [each for each in stage.only(pair.what) if each.scale and each is not pair]
        factors = [pattern_of(each).factor or 0 for each in others]
        count = sum(math.isclose(factor, pattern.factor, rel_tol=0.01) for factor in factors)
        if count:
            of = f"all {count + 1:,}" if count == len(others) else f"{count + 1:,} of {len(others) + 1:,}"
            yield f"{of} {pair.what}s have this factor"
    ratio = round(max(abs(pattern.factor), 1 / abs(pattern.factor))) if is_round(pattern.factor) else 0
    for side in (1, 0) if ratio else ():
        ranks, passes = len(stage.sides[side]), stage.passes(side)
        counts = {"ranks": ranks, "micro-batches": passes}
        if ratio not in counts.values():
            counts = {"ranks times micro-batches": ranks * passes, "samples in a batch": _batch_rows(stage, side)}
        if meanings := [meaning for meaning, count in counts.items() if count == ratio]:
            yield f"{ratio:,} is the number of {' and of '.join(meanings)} in {labels[side]}"
            return


def _stepping(pair: Pair, side: int) -> tuple[Stepping, dict[str, str]] | None:
    steppings = pair.moments[side].step.optimizers
    found = ((each, options) for each in steppings for names, options in each.groups if pair.names[side] in names)
    return next(found, None)


def _circumstances(stage: Stage, pair: Pair, labels: Labels) -> Iterator[str]:
    """What else was seen to differ there."""
    (a, b), steps = labels, [moment.step for moment in pair.moments]
    if pair.calls and pair.what == "output" and not pair.is_input:
        ours, theirs = pair.calls
        if ours.kind != theirs.kind:
            yield f"its class is {ours.kind} in {a} and {theirs.kind} in {b}"
        if ours.is_training != theirs.is_training:
            yield f"it is in eval mode in {labels[ours.is_training]} only"
        elif bool(ours.drew) != bool(theirs.drew):
            yield f"it draws random numbers in {labels[not ours.drew]} only"
    if pair.is_pooled and pair.gap < math.inf:
        yield f"over all rows of the step, in any order, its sums differ by {gap_words(pair.gap)}"
    if pair.what == "gradient" and steps[0].clipped_by != steps[1].clipped_by:
        factors = f"{steps[0].clipped_by:.3g} in {a} and {steps[1].clipped_by:.3g} in {b}"
        yield f"clipping by norm scales the gradients by {factors}"
    if pair.what == "gradient" and not stage.is_split_alike:
        yield from _split_notes(stage, labels)
    for side, moments in enumerate(stage.sides) if pair.what == "gradient" else ():
        grads = [each.gradients[pair.names[side]] for each in moments if pair.names[side] in each.gradients]
        if any(gap_between(grads[0], grad) > 1e-3 for grad in grads):
            yield f"the ranks of {labels[side]} do not agree on it, so it is not reduced between them"
    if pair.what == "update":
        yield from _optimizer_notes(pair, labels)
    if pair.what == "weights":
        for side in (0, 1):
            if any(each.has_state for each in steps[side].optimizers) and not stage.numbers[side]:
                yield f"{labels[side]} seems to resume a run. If so, `--steps` has to reach past its checkpoint"


def _split_notes(stage: Stage, labels: Labels) -> Iterator[str]:
    parts = []
    for side, moments in enumerate(stage.sides):
        values = [value for moment in moments for loss in moment.step.losses for value in loss.values]
        if not values or any(value.size != 1 or value.nonfinite for value in values):
            return
        split = counted(stage.passes(side), "pass") + f", the mean of {len(moments)} ranks" * (len(moments) > 1)
        parts.append(f"{sum(value.total for value in values) / len(moments):.6g} in {labels[side]} ({split})")
    yield f"the losses of the step add up to {' and '.join(parts)}"


def _optimizer_notes(pair: Pair, labels: Labels) -> Iterator[str]:
    (a, b), found = labels, [_stepping(pair, side) for side in (0, 1)]
    for side, moment in enumerate(pair.moments):
        if found[side] is None and found[1 - side] is not None and pair.sketches[side] is None:
            yield f"no optimizer steps it in {labels[side]}"
        elif found[side] is not None and pair.names[side] in moment.step.by_hand:
            yield f"{labels[side]} also changes it after the optimizer's step"
    if found[0] is None or found[1] is None:
        return
    (ours, our_options), (theirs, their_options) = found[0], found[1]
    if ours.kind != theirs.kind:
        yield f"the optimizer is {ours.kind} in {a} and {theirs.kind} in {b}"
    changed = [name for name, value in our_options.items() if their_options.get(name, value) != value]
    for name in [name for name in changed if name not in _WAYS][:_MOST_OPTIONS]:
        yield f"`{name}` is {our_options[name]} in {a} and {their_options[name]} in {b}"
    if ours.has_state != theirs.has_state and ours.kind == theirs.kind:
        yield f"the optimizer has no state from earlier steps in {labels[ours.has_state]}"


def _spot(stage: Stage, pair: Pair, side: int, label: str) -> Spot:
    moment, name, sketch = pair.moments[side], pair.names[side], pair.sketches[side]
    step, norm = moment.step, norm_of(sketch)
    value = f"{sketch.total:.7g}" if sketch and sketch.size == 1 else f"{sketch}, norm {norm:.6g}"
    value = f"{sketch}, with {sketch.nonfinite}" if sketch and sketch.nonfinite else value
    value = value if sketch else "None" if pair.what == "gradient" else "no change"
    made = step.parameters.get(name, ""), f"`{name}` is made here"
    if pair.calls:
        call = pair.calls[side]
        lines = [(call.place, f"`{name}` {'gives' if pair.what == 'output' and not pair.is_input else 'gets'} {value}")]
        maker = stage.outer.get(id(call)) if pair.is_input else call
        lines += [(maker.made, f"this is `{maker.name}`")] if maker and pair.what == "output" else []
    elif pair.what == "loss":
        lines = [(step.losses[int(pair.key)].place, value)]
    elif pair.what == "weights":
        lines = [(made[0], value)]
    elif pair.what == "gradient":
        lines = [(loss.backward, f"the gradient: {value}") for loss in step.losses[-1:]] + [made]
    else:
        found = _stepping(pair, side)
        lines = [(found[0].place, f"the update: {value}"), made] if found else [(made[0], f"its update: {value}")]
    events = [Event(moment.lane.places[key], text) for key, text in lines if key in moment.lane.places]
    rank = moment.lane.rank if len(stage.sides[side]) > 1 and not pair.is_pooled else None
    return Spot(label, name, stage.numbers[side], rank, str(sketch or ""), norm, events)


def _agreed(stage: Stage, pair: Pair) -> str:
    earlier = [each for each in stage.pairs[: stage.pairs.index(pair)] if not each.differs]
    parts = []
    if min(stage.numbers):
        parts.append(f"all of step {stage.number - 1}")
    elif weights := [each for each in earlier if each.what == "weights"]:
        parts.append("the initial weights" if pair.what != "weights" else counted(len(weights), "other parameter"))
    for what in ("batch", "output", "loss", "gradient", "update"):
        # What is all noise agrees only in a sense.
        same = [each for each in earlier if each.what == what and not each.is_input and each.gap < 0.1]
        if same and what == pair.what:
            parts.append(subject(same[-1]) + f" (to {gap_words(same[-1].gap)})" * bool(same[-1].gap))
        elif same and not any(each.differs for each in stage.only(same[0].what)):
            parts.append(f"the {what}" + "s" * (what in ("output", "gradient")))
    if pair.calls and any(each.is_input and each.calls == pair.calls for each in earlier):
        parts.append(f"the input of `{pair.names[0]}`")
    return ", ".join(parts[:-1]) + " and " * (len(parts) > 1) + "".join(parts[-1:])
