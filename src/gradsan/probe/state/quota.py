"""Limits a costly check to the first steps in which each place is seen."""

from collections.abc import Hashable

from gradsan.history.log import History

_FIRST_STEPS = 4
# After those, one step in this many.
_REST = 100
_MOST_PLACES = 20_000


class Quota:
    def __init__(self, history: History) -> None:
        self._history = history
        # For each place: how many steps it was granted, and the last of them.
        self._granted: dict[Hashable, tuple[int, int]] = {}
        self._unlimited: set[Hashable] = set()

    def grants(self, place: Hashable) -> bool:
        step = self._history.step
        count, last = self._granted.get(place, (0, -1))
        if last == step or place in self._unlimited:
            return True
        if count >= _FIRST_STEPS and step < last + _REST:
            return False
        if len(self._granted) > _MOST_PLACES:
            self._granted.clear()
        self._granted[place] = count + 1, step
        return True

    def lift(self, place: Hashable) -> None:
        self._unlimited.add(place)

    def renew_all(self) -> None:
        """Grant each place one more step."""
        self._granted = {place: (count, -_REST) for place, (count, _) in self._granted.copy().items()}
