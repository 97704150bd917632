"""Pairs what two sides compute in the forward of a step: batches, the modules' outputs, and losses."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from gradsan.compare.matching import match_modules
from gradsan.compare.moments import Moment
from gradsan.compare.pairs import Pair, Stage, What, gap_between
from gradsan.compare.sketches import Sketch, are_comparable, have_equal_bits, pooled, pooled_distance
from gradsan.compare.trace import Call

_PARTS: dict[str, What] = {"batch": "batch", "inputs": "output", "outputs": "output"}


def _events(calls: Sequence[Call], outer: dict[int, Call]) -> list[tuple[Call, str]]:
    """The parts of the calls in time order. Fills `outer`. A call is recorded when it ends, after those inside it."""
    pending: list[tuple[Call, list[tuple[Call, str]]]] = []
    for call in calls:
        start = len(pending)
        while start and pending[start - 1][0].depth > call.depth:
            start -= 1
        outer |= {id(inner): call for inner, _ in pending[start:]}
        inside = [event for _, events in pending[start:] for event in events]
        pending[start:] = [(call, [(call, "batch"), (call, "inputs"), *inside, (call, "outputs")])]
    return [event for _, events in pending for event in events]


def _by_name(moments: Sequence[Moment]) -> dict[str, list[Call]]:
    found = defaultdict(list)
    for call in (call for moment in moments for call in moment.step.calls):
        found[call.name].append(call)
    return found


def _with_grad(calls: list[Call]) -> list[Call]:
    return [call for call in calls if call.has_grad]


def _shapes(call: Call) -> list[tuple[int, ...]]:
    return [sketch.shape for sketch in (*call.batch.values(), *call.outputs.values())]


def _keys(ours: Mapping[str, Sketch], theirs: Mapping[str, Sketch], *, is_pooled: bool) -> Iterator[tuple[str, str]]:
    """An argument may be passed by position on one side and by name on the other."""
    free = [key for key in theirs if key not in ours]
    for key, sketch in ours.items():
        alike = (other for other in free if theirs[other].shape[is_pooled:] == sketch.shape[is_pooled:])
        if key in theirs:
            yield key, key
        elif (other := next(alike, None)) is not None:
            free.remove(other)
            yield key, other


def forward_pairs(stage: Stage, parameters: Mapping[str, str]) -> Iterator[Pair]:
    ours, theirs = stage.sides
    groups = [([a], [b]) for a, b in zip(ours, theirs, strict=True)] if stage.is_split_alike else [(ours, theirs)]
    for group in groups:
        yield from _call_pairs(stage, *group, parameters)
    for a, b in zip(ours, theirs, strict=True) if stage.is_split_alike else ():
        # The losses of several passes or ranks may be weighted in many ways to one gradient.
        decides = len(ours) == len(a.step.losses) == 1
        for at, losses in enumerate(zip(a.step.losses, b.step.losses, strict=False)):
            for values in zip(losses[0].values, losses[1].values, strict=False):
                if values[0].size == values[1].size:
                    gap, is_equal = gap_between(*values), have_equal_bits(*values)
                    yield Pair("loss", ("loss", "loss"), values, (a, b), gap, is_equal, decides, key=str(at))


def _call_pairs(
    stage: Stage, ours: list[Moment], theirs: list[Moment], parameters: Mapping[str, str]
) -> Iterator[Pair]:
    moments, calls = (ours[0], theirs[0]), (_by_name(ours), _by_name(theirs))
    partners: dict[int, Call] = {}
    pools: dict[int, tuple[list[Call], list[Call]]] = {}
    for name, other in match_modules(ours[0].step, theirs[0].step, parameters).items():
        a, b = calls[0][name], calls[1][other]
        if not (stage.is_split_alike and len(a) == len(b)) and _with_grad(a) and _with_grad(b):
            a, b = _with_grad(a), _with_grad(b)
            # One side has made a dry run first.
            if stage.is_split_alike and _shapes(a[-1]) == _shapes(b[-1]):
                a, b = a[-len(b) :], b[-len(a) :]
        if len(a) == len(b) and len(ours) == len(theirs):
            partners |= dict(zip(map(id, a), b, strict=True))
        elif a[0].has_grad == b[0].has_grad:
            pools[id(a[0])] = a, b
    batches = [
        pair
        for a in ours[0].step.calls
        if id(a) in partners
        for pair in _single((a, partners[id(a)]), "batch", moments)
    ]
    is_reordered = _is_reordered([pair for pair in batches if pair.calls and pair.calls[0].has_grad])
    is_training = bool(stage.passes(0) or stage.passes(1))
    _events(theirs[0].step.calls, stage.outer)
    for call, part in _events(ours[0].step.calls, stage.outer):
        if id(call) in partners and is_reordered and call.has_grad:
            yield from _pooled([call], [partners[id(call)]], part, moments)
        elif id(call) in partners:
            both = call, partners[id(call)]
            is_result = not (is_training and any(each.has_grad for each in both)) and part == "outputs"
            for pair in _single(both, part, moments):
                pair.decides = is_result and not (both[0].depth or both[1].depth) and are_comparable(*pair.sketches)
                yield pair
        elif id(call) in pools:
            yield from _pooled(*pools[id(call)], part, moments)


def _is_reordered(batches: list[Pair]) -> bool:
    """Whether inputs and targets alike have their rows in another order, which need not matter."""
    both = [(pair.gap, a, b) for pair in batches for a, b in [pair.sketches] if a and b]
    return len(both) > 1 and all(0.01 < gap <= 2 and pooled_distance(a, b) < 1e-5 for gap, a, b in both)


def _single(calls: tuple[Call, Call], part: str, moments: tuple[Moment, Moment]) -> Iterator[Pair]:
    ours, theirs = (getattr(call, part) for call in calls)
    for key, other in _keys(ours, theirs, is_pooled=False):
        a, b = ours[key], theirs[other]
        is_equal, names = have_equal_bits(a, b), (calls[0].name, calls[1].name)
        pair = Pair(_PARTS[part], names, (a, b), moments, 0.0 if is_equal else gap_between(a, b), is_equal)
        # Another layout, such as time first instead of batch first.
        if a.shape != b.shape and sorted(a.shape) == sorted(b.shape) and a.nonfinite == b.nonfinite:
            pair.gap, pair.is_pooled = min(pair.gap, pooled_distance(a, b)), True
        pair.calls, pair.key, pair.is_input = calls, key, part == "inputs"
        yield pair


def _pooled(ours: list[Call], theirs: list[Call], part: str, moments: tuple[Moment, Moment]) -> Iterator[Pair]:
    for keys in _keys(getattr(ours[0], part), getattr(theirs[0], part), is_pooled=True):
        a, b = (
            pooled([getattr(call, part)[key] for call in calls if key in getattr(call, part)])
            for calls, key in zip((ours, theirs), keys, strict=True)
        )
        # A module that is given no batch, such as a position embedding, runs once for each part of one.
        if a.size == b.size:
            gap = pooled_distance(a, b) if a.nonfinite == b.nonfinite else float("inf")
            pair = Pair(_PARTS[part], (ours[0].name, theirs[0].name), (a, b), moments, gap, False, is_pooled=True)
            pair.calls, pair.key, pair.is_input = (ours[0], theirs[0]), keys[0], part == "inputs"
            yield pair
