"""Sets of ranks or positions as short text, so that a report does not grow with the square of the ranks."""

from collections.abc import Iterable
from functools import lru_cache

from gradsan.common.errors import InputError

_RUNS_SHOWN = 6
_LARGEST = 1 << 22


def _runs(numbers: Iterable[int]) -> list[range]:
    """Evenly spaced runs. Those with gaps have at least four members, and the others three or one."""
    ordered, runs, at = sorted(set(numbers)), [], 0
    while at < len(ordered):
        end = at + 1
        stride = ordered[end] - ordered[at] if end < len(ordered) else 1
        while end < len(ordered) and ordered[end] - ordered[end - 1] == stride:
            end += 1
        if end - at < (3 if stride == 1 else 4):
            end, stride = at + 1, 1
        runs.append(range(ordered[at], ordered[end - 1] + 1, stride))
        at = end
    return runs


def pack(numbers: Iterable[int]) -> str:
    """As in `0-7,9,16-64/8`."""
    return ",".join(
        f"{run[0]}" + f"-{run[-1]}" * (len(run) > 1) + f"/{run.step}" * (run.step > 1) for run in _runs(numbers)
    )


@lru_cache(maxsize=4096)
def unpack(text: str) -> frozenset[int]:
    numbers: set[int] = set()
    try:
        for run in filter(None, text.split(",")):
            ends, _, stride = run.partition("/")
            first, _, last = ends.partition("-")
            numbers.update(range(int(first), min(int(last or first), _LARGEST) + 1, int(stride or 1)))
    except ValueError:
        raise InputError(f"a report is damaged: {text[:40]!r} is not a set of numbers") from None
    return frozenset(numbers)


def rank_words(ranks: Iterable[int]) -> str:
    """As in `rank 3`, `ranks 0-7, 9` or `ranks 0, 8, ..., 64`."""
    runs = _runs(ranks)
    shown = [
        f"{run[0]}, {run[1]}, ..., {run[-1]}" if run.step > 1 else f"{run[0]}" + f"-{run[-1]}" * (len(run) > 1)
        for run in runs[:_RUNS_SHOWN]
    ]
    more = sum(map(len, runs[_RUNS_SHOWN:]))
    return ("rank " if sum(map(len, runs)) == 1 else "ranks ") + ", ".join(shown) + f" and {more:,} more" * bool(more)
