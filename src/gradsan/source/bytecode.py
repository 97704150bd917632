"""Reads code objects."""

from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

from gradsan.common.collector import collector_paused

# The first and last line, and the UTF-8 columns of the start and the end.
Position = tuple[int | None, int | None, int | None, int | None]


class CodeKey:
    """A code object as a cache's key. Its own hash takes time in proportion to its size."""

    __slots__ = ("code",)

    def __init__(self, code: CodeType) -> None:
        self.code = code

    def __hash__(self) -> int:
        return id(self.code)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CodeKey) and other.code is self.code


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and that of each function, class and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def position_of(code: CodeType, offset: int) -> Position:
    """Where in the source the instruction at an offset came from."""
    return _positions(CodeKey(code))[max(offset, 0) // 2]


def offset_of(code: CodeType, position: Position) -> int:
    """The first instruction from that span of the source, or else from its line."""
    positions = _positions(CodeKey(code))
    if position in positions:
        return 2 * positions.index(position)
    return 2 * next((at for at, each in enumerate(positions) if each[0] == position[0]), 0)


@lru_cache(maxsize=8)
def _positions(key: CodeKey) -> list[Position]:
    """Python can only read them from the start."""
    with collector_paused():
        return list(key.code.co_positions())
