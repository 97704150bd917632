"""Which parameter or module of one side stands for which of the other."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher

from gradsan.compare.sketches import Sketch, have_equal_bits
from gradsan.compare.trace import Step

Weights = Mapping[str, Sketch]


def owner_of(name: str) -> str:
    return name.rpartition(".")[0]


def _path(name: str) -> str:
    """Less the variable that holds the model, which each program may call what it likes."""
    return name.partition(".")[2]


def _root(name: str) -> str:
    return name.partition(".")[0]


def _roots(ours: Weights, theirs: Weights) -> dict[str, str]:
    """The pairs of models that have most in common. Among equals, the same name decides, and then the order."""
    members: list[dict[str, set[Hashable]]] = [defaultdict(set), defaultdict(set)]
    for side, weights in zip(members, (ours, theirs), strict=True):
        for name, sketch in weights.items():
            side[_root(name)] |= {(_path(name), sketch.size), _path(name) or name}
    pairs = {root: root for root in members[0] if members[0][root] == members[1].get(root)}
    others = [root for root in members[1] if root not in pairs]
    choices = [(a, b, len(members[0][a] & members[1][b])) for a in members[0] if a not in pairs for b in others]
    for a, b, shared in sorted(choices, key=lambda choice: (choice[0] != choice[1] or not choice[2], -choice[2])):
        if shared and a not in pairs and b not in pairs.values():
            pairs[a] = b
    return pairs


def match_parameters(ours: Weights, theirs: Weights) -> dict[str, str]:
    """By path. After a renaming, which may give a path to another layer, by values first and by order last."""
    roots = _roots(ours, theirs)
    renamed = {name: roots[_root(name)] + name.removeprefix(_root(name)) for name in ours if _root(name) in roots}
    by_path = {name: other for name, other in renamed.items() if other in theirs}
    if len(by_path) == len(ours) == len(theirs):
        return by_path
    pairs = {name: other for name, other in by_path.items() if have_equal_bits(ours[name], theirs[other])}

    def left() -> tuple[list[str], list[str]]:
        taken = set(pairs.values())
        return [name for name in ours if name not in pairs], [name for name in theirs if name not in taken]

    a, b = left()
    pairs |= _unique(a, b, lambda name: _bits(ours[name]), lambda name: _bits(theirs[name]))
    a, b = left()
    if [ours[name].shape for name in a] != [theirs[name].shape for name in b]:
        free = set(b)
        pairs |= {name: by_path[name] for name in a if by_path.get(name) in free}
        a, b = left()
    shapes = [ours[name].shape for name in a], [theirs[name].shape for name in b]
    return pairs | {a[i]: b[j] for i, j in _aligned(*shapes, is_strict=True)}


def _bits(sketch: Sketch) -> Hashable:
    return sketch.shape, sketch.checksum


def _unique(
    ours: list[str], theirs: list[str], our_key: Callable[[str], Hashable], their_key: Callable[[str], Hashable]
) -> dict[str, str]:
    counts = Counter(map(our_key, ours)), Counter(map(their_key, theirs))
    names = {their_key(name): name for name in theirs}
    return {name: names[key] for name in ours if counts[0][key := our_key(name)] == counts[1][key] == 1}


def _aligned(ours: Sequence[Hashable], theirs: Sequence[Hashable], *, is_strict: bool) -> Iterator[tuple[int, int]]:
    if ours == theirs:
        yield from enumerate(range(len(ours)))
        return
    for change, a, a_end, b, b_end in SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes():
        if change == "equal" or (not is_strict and a_end - a == b_end - b):
            yield from zip(range(a, a_end), range(b, b_end), strict=True)


def match_modules(ours: Step, theirs: Step, parameters: Mapping[str, str]) -> dict[str, str]:
    """Those that hold the same parameters, and the others by their paths or else by their order."""
    kinds = [{call.name: call.kind for call in step.calls} for step in (ours, theirs)]
    holders: dict[str, str] = {}
    for name, other in parameters.items():
        if owner_of(name) and owner_of(other):
            holders.setdefault(owner_of(name), owner_of(other))
            holders.setdefault(_root(name), _root(other))
    pairs = {name: other for name, other in holders.items() if name in kinds[0] and other in kinds[1]}
    if all(_path(name) == _path(other) for name, other in parameters.items()):
        for name, kind in kinds[0].items():
            other = holders.get(_root(name), _root(name)) + name.removeprefix(_root(name))
            # An index into a Sequential may have moved.
            if other in kinds[1] and (kind == kinds[1][other] or not name.rpartition(".")[2].isdecimal()):
                pairs.setdefault(name, other)
    taken = set(pairs.values())
    # A layer whose parameters have no counterpart, such as a fused one, has none either.
    owners = [set(map(owner_of, step.parameters)) for step in (ours, theirs)]
    a = [name for name in kinds[0] if name in pairs or name not in owners[0]]
    b = [name for name in kinds[1] if name in taken or name not in owners[1]]
    tokens = [pairs.get(name, (kinds[0][name],)) for name in a], [n if n in taken else (kinds[1][n],) for n in b]
    rest = ((a[i], b[j]) for i, j in _aligned(*tokens, is_strict=False))
    return pairs | {name: other for name, other in rest if name not in pairs and other not in taken}
