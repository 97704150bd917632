"""Infers which module ran each operation. Recording that would cost every call, so it is worked out afterwards."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from gradsan.history.values import Stack, StackEntry

Path = tuple[str, ...]
# Of each frame, the id of its code and the offset.
Frames = tuple[tuple[int, int], ...]


@dataclass(eq=False)
class Use:
    """An operation, with the paths of the parameters that it takes."""

    stack: Stack
    parameters: list[Path]


def modules_of(uses: list[Use]) -> list[Path]:
    """`uses` are in time order. One without parameters goes by the nearest on both sides that have some."""
    modules, uses = [], _without_guests(uses)
    before, after = _latest(uses), _latest(uses[::-1])[::-1]
    for use, earlier, later in zip(uses, before, after, strict=True):
        sides = [side for side in (earlier, later) if side]
        between = _shared([path[:-1] for side in sides for path in side.parameters]) if earlier and later else ()
        if earlier and later and earlier is not later:
            between = _in_block(between, earlier.parameters[0])
        modules.append(between if use.parameters or not use.stack else _by_frame(use.stack, earlier, later, between))
    return modules


def _without_guests(uses: list[Use]) -> list[Use]:
    """A hook may use another module's parameters in the middle of a library's module. They do not end that call."""
    anchors = [use for use in uses if use.parameters]
    first = {use.parameters[0]: at for at, use in reversed(list(enumerate(anchors)))}
    latest: dict[Frames, int] = {}
    guests: set[Use] = set()
    for at, use in enumerate(anchors):
        call = _frames(use.stack)
        start, latest[call] = latest.get(call, at), at
        ends = [anchors[start].parameters[0], use.parameters[0]]
        # Going back to an earlier parameter starts the module's next call.
        if call and first[ends[0]] < first[ends[1]] and (host := _shared([path[:-1] for path in ends])):
            inside = range(start + 1, at)
            if all(_depth_below(_frames(anchors[each].stack), call) for each in inside):
                guests.update(anchors[each] for each in inside if anchors[each].parameters[0][: len(host)] != host)
    return [Use(use.stack, []) if use in guests else use for use in uses]


def _frames(stack: Stack) -> Frames:
    """An inferred entry is a copy, so entries cannot be compared."""
    return tuple((id(entry.code), entry.offset) for entry in stack)


def _agree(ours: Frames, theirs: Frames) -> bool:
    """Whether these are the same callers. Of a deep stack, only the inner frames are recorded."""
    return all(mine == other for mine, other in zip(ours, theirs, strict=False))


def _depth_below(frames: Frames, call: Frames) -> int | None:
    """How many of the frames are inside the call, or None if it is not among them."""
    return next((at for at in range(len(frames)) if _agree(frames[at:], call)), None)


def _latest(uses: list[Use]) -> list[Use | None]:
    found: list[Use | None] = []
    for use in uses:
        found.append(use if use.parameters else found[-1] if found else None)
    return found


def _shared(paths: list[Path]) -> Path:
    return tuple(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)))


def _in_block(between: Path, earlier: Path) -> Path:
    """A list of blocks computes nothing itself: what lies between two of them is the end of the first."""
    rest = earlier[len(between) : -1]
    return (*between, rest[0]) if between and len(rest) > 1 and rest[0].isdecimal() else between


def _is_method(entry: StackEntry) -> bool:
    return entry.code.co_varnames[:1] == ("self",)


def _by_frame(stack: Stack, earlier: Use | None, later: Use | None, between: Path) -> Path:
    """Goes outwards to the first method, or call of a library's module, inside which a neighbour ran too."""
    frames = _frames(stack)
    sides = [(side, sign) for side, sign in ((earlier, 1), (later, -1)) if side]
    for at, entry in enumerate(stack):
        if between and any(_shares_library_call(frames, at, _frames(side.stack)) for side, _ in sides):
            return between
        for side, sign in sides:
            for theirs, outer, module in _owners(side):
                # An earlier operation further down the method belongs to an earlier call.
                is_same_call = theirs.code is entry.code and _agree(_frames(outer), frames[at + 1 :])
                if is_same_call and sign * (entry.offset - theirs.offset) >= 0:
                    return module
    return between if any(map(_is_method, stack)) else ()


def _shares_library_call(ours: Frames, at: int, theirs: Frames) -> bool:
    """A library's frames are not recorded. They show where one call leads to different functions, or to none."""
    depth = _depth_below(theirs, ours[at:])
    return depth is not None and (at == 0 or depth == 0 or ours[at - 1][0] != theirs[depth - 1][0])


def _owners(use: Use) -> Iterator[tuple[StackEntry, Stack, Path]]:
    """Each method on the way to a parameter, its callers and its `self`, going by the attributes that it names."""
    path, start = use.parameters[0], 1
    for at, entry in reversed(list(enumerate(use.stack))):
        parts = range(start, len(path)) if _is_method(entry) else ()
        named = next((part for part in parts if path[part] in entry.code.co_names), None)
        if named is not None:
            yield entry, use.stack[at + 1 :], path[:named]
            start = named + 1
