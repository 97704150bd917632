"""Limits a costly check to the first steps in which each stack is seen."""

from gradsan.history.values import Stack

_FIRST_STEPS = 4
# After those, one step in this many.
_REST = 100
_MOST_STACKS = 20_000


class Quota:
    def __init__(self) -> None:
        # For each stack: how many steps it was granted, and the last of them.
        self._granted: dict[Stack, tuple[int, int]] = {}
        self.unlimited: set[Stack] = set()

    def grants(self, stack: Stack, step: int) -> bool:
        count, last = self._granted.get(stack, (0, -1))
        if last == step or stack in self.unlimited:
            return True
        if count >= _FIRST_STEPS and step < last + _REST:
            return False
        if len(self._granted) > _MOST_STACKS:
            self._granted.clear()
        self._granted[stack] = count + 1, step
        return True

    def renew_all(self) -> None:
        """Grant each stack one more step."""
        self._granted = {stack: (count, -_REST) for stack, (count, _) in self._granted.copy().items()}
