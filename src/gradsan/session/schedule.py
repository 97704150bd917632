"""Decides which steps are watched closely."""

from gradsan.settings import Settings

FIRST_STEPS = 48
# Where each step makes very many calls, the first window ends sooner: after this many records, and this many steps.
_FIRST_RECORDS, _FEWEST_FIRST_STEPS = 100_000, 10
WINDOW, PERIOD = 4, 400
# Suspicion and new code may prolong windows by this many steps, and by this share of the run.
_ALLOWANCE, _SHARE = 600, 0.02
_SHORTEST_GAP, _LONGEST_GAP = 8, 400


class Schedule:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._first_steps, self._until = FIRST_STEPS, 0
        self._spent = 0
        # For each kind of recurring news: the step from which it may open a window again, and the last gap.
        self._backoffs: dict[str, tuple[int, int]] = {}

    def is_close(self, step: int, *, is_suspicious: bool = False) -> bool:
        """Whether to watch this step closely. Ask once, as it begins: the answer uses up allowance."""
        if self._settings.every_step:
            return True
        if self._settings.watch_steps is not None:
            first, last = self._settings.watch_steps
            return first <= step <= last
        if step < self._first_steps or step % PERIOD < WINDOW:
            return True
        is_granted = (is_suspicious or step < self._until) and self._has_allowance(step)
        self._spent += is_granted
        return is_granted

    def count_records(self, step: int, clock: int) -> None:
        if clock > _FIRST_RECORDS and step >= _FEWEST_FIRST_STEPS:
            self._first_steps = min(self._first_steps, step)

    def start_afresh(self, step: int) -> None:
        self._until, self._spent = step + FIRST_STEPS, 0

    def opens(self, step: int, recurring: str | None = None) -> bool:
        """Whether to watch the rest of this step and the next few, since the program does something new.

        Some programs have news of a `recurring` kind in each step, such as a graph's size, so those grow ever rarer.
        """
        if recurring is not None:
            due, gap = self._backoffs.get(recurring, (0, _SHORTEST_GAP))
            if step < due:
                return False
            gap = min(2 * gap, _LONGEST_GAP) if step < due + gap else _SHORTEST_GAP
            self._backoffs[recurring] = step + gap, gap
        if self._settings.watch_steps is not None or not self._has_allowance(step):
            return False
        self._until = max(self._until, step + WINDOW)
        return True

    def _has_allowance(self, step: int) -> bool:
        return self._spent < _ALLOWANCE + _SHARE * step
