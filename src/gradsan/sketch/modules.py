"""Infers which module ran each operation. Recording that would cost every call, so it is worked out afterwards."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from gradsan.history.values import Stack, StackEntry

Path = tuple[str, ...]


@dataclass
class Use:
    """An operation, with the paths of the parameters that it takes."""

    stack: Stack
    parameters: list[Path]


def modules_of(uses: list[Use]) -> list[Path]:
    """`uses` are in time order. One without parameters goes by the nearest on both sides that have some."""
    modules = []
    before, after = _latest(uses), _latest(uses[::-1])[::-1]
    for use, earlier, later in zip(uses, before, after, strict=True):
        sides = [side for side in (earlier, later) if side]
        between = _shared([path[:-1] for side in sides for path in side.parameters]) if earlier and later else ()
        if earlier and later and earlier is not later:
            between = _in_block(between, earlier.parameters[0])
        # Inside a library's module, all operations have the stack of the user's call.
        if use.parameters or not use.stack or (between and any(side.stack == use.stack for side in sides)):
            modules.append(between)
        else:
            modules.append(_by_frame(use.stack, earlier, later, between))
    return modules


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
    """The module whose method is running, if a neighbour ran inside the same call of it."""
    for at, entry in enumerate(stack):
        for side, sign in ((earlier, 1), (later, -1)):
            for theirs, outer, module in _owners(side) if side else ():
                # An earlier operation further down the method belongs to an earlier call.
                is_same_call = theirs.code is entry.code and outer == stack[at + 1 :]
                if is_same_call and sign * (entry.offset - theirs.offset) >= 0:
                    return module
    return between if any(map(_is_method, stack)) else ()


def _owners(use: Use) -> Iterator[tuple[StackEntry, Stack, Path]]:
    """Each method on the way to a parameter, its callers and its `self`, going by the attributes that it names."""
    path, start = use.parameters[0], 1
    for at, entry in reversed(list(enumerate(use.stack))):
        parts = range(start, len(path)) if _is_method(entry) else ()
        named = next((part for part in parts if path[part] in entry.code.co_names), None)
        if named is not None:
            yield entry, use.stack[at + 1 :], path[:named]
            start = named + 1
