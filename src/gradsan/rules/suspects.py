"""How a silent rule comes to a finding: suspect, wait for evidence, report, and withdraw if later steps disprove it."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from gradsan.common import debug
from gradsan.findings.model import Finding
from gradsan.history.values import Leaf
from gradsan.rules.base import Detector, Live

# A suspect keeps the steps close for this long after it last showed.
RECENT_STEPS = 2
_MOST_CHECKSUMS = 32
_MOST_TALLIED = 256


@dataclass(eq=False, kw_only=True)
class Suspect:
    # How much evidence makes it ripe during the run, and at its end.
    patience: ClassVar[int]
    patience_at_exit: ClassVar[float] = math.inf
    evidence: int = 0
    seen_step: float = -math.inf
    is_judged: bool = False
    finding: Finding | None = None

    def is_ripe(self, *, at_exit: bool) -> bool:
        return self.evidence >= (self.patience_at_exit if at_exit else self.patience)

    def needs_close_step(self, step: int) -> bool:
        return not self.is_judged and self.seen_step >= step - RECENT_STEPS


S = TypeVar("S", bound=Suspect)
T = TypeVar("T")


class Suspects(dict[Hashable, S]):
    """A detector's suspects of one kind. `judge` is asked once about each that is ripe, and gives None to clear it."""

    def __init__(self, detector: Detector, judge: Callable[[S], Finding | None]) -> None:
        self._context, self._judge = detector.context, judge
        detector.suspect_lists.append(self)

    def review(self, suspect: S, *, at_exit: bool = False) -> None:
        """Call this when the evidence against it has grown."""
        if not suspect.is_judged and suspect.is_ripe(at_exit=at_exit):
            suspect.is_judged = True
            suspect.finding = self._judge(suspect)
            outcome = "reports" if suspect.finding else "clears"
            debug.log(f"{self._judge.__qualname__} {outcome} a suspect, on evidence of {suspect.evidence}")
            if suspect.finding is not None:
                self._context.report(suspect.finding)

    def withdraw(self, suspect: S, *, may_return: bool = False) -> None:
        if suspect.finding is not None:
            self._context.withdraw(suspect.finding)
        suspect.finding, suspect.is_judged = None, suspect.is_judged and not may_return


@dataclass(eq=False)
class Repeated(Suspect, Generic[T]):
    """Something that was seen in several steps, which are the evidence."""

    first: T
    latest: T
    # How many make it ripe during the run, and at its end.
    needed: tuple[int, float]

    def is_ripe(self, *, at_exit: bool) -> bool:
        return self.evidence >= self.needed[at_exit]


class Tally(Suspects[Repeated[T]]):
    """Suspects for the rules that only have to see a thing often enough."""

    def __init__(
        self, detector: Detector, judge: Callable[[Repeated[T]], Finding | None], patience: int, at_exit: float
    ) -> None:
        super().__init__(detector, judge)
        self._needed = patience, at_exit

    def count(self, key: Hashable, record: T, *, once_a_step: bool = True) -> None:
        if key in self or len(self) < _MOST_TALLIED:
            suspect, step = self.setdefault(key, Repeated(record, record, self._needed)), self._context.history.step
            suspect.evidence += not once_a_step or suspect.seen_step != step
            suspect.latest, suspect.seen_step = record, step
            self.review(suspect)

    def acquit(self, key: Hashable) -> None:
        if key in self:
            self.withdraw(self.pop(key))


class Checksums(Mapping[Leaf, int | None]):
    """Shows whether something that gradsan cannot see, such as compiled code, updates a suspect's leaves after all."""

    def __init__(self, known: Mapping[Leaf, int | None] | None = None) -> None:
        self._known = dict(known or {})
        self._unread: list[tuple[Sequence[Leaf], Callable[[], list[int | None]]]] = []

    def __len__(self) -> int:
        return len(self._known)

    def __iter__(self) -> Iterator[Leaf]:
        return iter(self._known)

    def __getitem__(self, leaf: Leaf) -> int | None:
        while self._unread:
            leaves, read = self._unread.pop(0)
            self._known.update(zip(leaves, read(), strict=True))
        return self._known[leaf]

    def add(self, leaves: Sequence[Leaf], live: Live) -> None:
        if not (leaves := leaves[: _MOST_CHECKSUMS - len(self)]):
            return
        # Most suspects are cleared without a look at them, so they stay on the device.
        self._known |= dict.fromkeys(leaves)
        self._unread = [each for each in self._unread if each[0] != leaves]
        self._unread.append((leaves, live.checksums_for_later(leaves)))

    def changes(self, live: Live) -> dict[Leaf, bool | None]:
        """Whether each leaf has other values now. None where that cannot be read."""
        sums = zip(self.items(), live.checksums(list(self)), strict=True)
        return {leaf: None if old is None or new is None else old != new for (leaf, old), new in sums}

    def may_have_changed(self, live: Live) -> bool:
        return any(has_changed is not False for has_changed in self.changes(live).values())
