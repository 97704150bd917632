"""Whether an edit changes the updates of parameters that the fault had left alone.

It goes by what the reruns recorded, and not by what the finding says, since a rule can be wrong about the cause.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator

from gradsan.repair.traces import Record, Trace, agree, is_fed

# The recorder knows no more than this many of the passes in a `.grad`.
_MOST_PASSES = 8
# The number of passes before an update, and a parameter that it changes.
Slot = tuple[int, str]


class _Training:
    def __init__(self, trace: Trace) -> None:
        self.passes = trace.only("pass")
        self.updates: dict[Slot, Record] = {}
        # What each optimizer, or line of a hand-written update, ever changes.
        self.held: dict[int, set[str]] = defaultdict(set)
        count = 0
        for record in trace.records:
            count += record.kind == "pass"
            for name in record.gradients if record.kind == "update" else ():
                self.updates.setdefault((count, name), record)
                self.held[record.by].add(name)

    def is_foreign(self, number: int, own: Collection[int], update: Record) -> bool:
        """Whether a pass is there for something that the update does not train, as a generator's is to the critic."""
        other, ours = self.passes[number], [self.passes[each] for each in own]
        outside = other.gradients.keys() - self.held[update.by]
        if any(each.by == other.by for each in ours):
            return bool(outside.difference(*(each.gradients for each in ours)))
        return bool(outside)


class Updates:
    def __init__(self, before: Trace, after: Trace) -> None:
        self._before, self._after = _Training(before), _Training(after)
        pairs = list(zip(self._before.passes, self._after.passes, strict=False))
        # Other weights may send the program another way, after which its passes cannot be paired.
        self._paired = next((at for at, (old, new) in enumerate(pairs) if old.by != new.by), len(pairs))
        self._newly_fed = after.fed() - before.fed()
        # The passes before this one ran on the same weights in both runs.
        self._parting = min((slot[0] for slot in self._after.updates if self._differs(slot)), default=self._paired)

    def _differs(self, slot: Slot, scale: float = 1.0) -> bool:
        old, new = self._before.updates.get(slot), self._after.updates[slot]
        ours = old.gradients[slot[1]] if old else None
        return not agree(ours and ours.scaled(scale), new.gradients[slot[1]], new.noise)

    def _trained(self) -> Iterator[tuple[Slot, Record, Record]]:
        """The updates that had a gradient to apply before the edit, each with its counterpart."""
        for (count, name), old in self._before.updates.items():
            new, size = self._after.updates.get((count, name)), old.gradients[name]
            if count <= self._paired and new and is_fed(size) and old.passes.get(name):
                yield (count, name), old, new

    def wrong_losses(self) -> str | None:
        """How an update comes to apply a loss that is not its own, or to miss one that is."""
        applied: dict[str, set[int]] = defaultdict(set)
        for (_, name), old, new in self._trained():
            ours, theirs = set(old.passes[name]), set(new.passes.get(name, ()))
            fresh = ours - applied[name]
            applied[name] |= ours
            if max(len(ours), len(theirs)) >= _MOST_PASSES:
                continue
            if any(self._after.is_foreign(each, ours, new) for each in theirs - ours):
                return f"in step {old.step} they would also apply a loss that is there for other parameters"
            # With other weights, a pass may rightly go past a parameter, as it does past an expert.
            lost = [
                each for each in fresh - theirs if each < self._parting or name in self._after.passes[each].gradients
            ]
            if theirs and not all(self._after.is_foreign(each, theirs, new) for each in lost):
                return f"in step {old.step} they would miss one of their own losses"
        return None

    def other_first_update(self, *, may_change_graph: bool) -> Record | None:
        """The first update of a parameter that takes the same passes, on the same weights, to another gradient.

        With `may_change_graph` that is the repair, unless the parameters that it revives are another optimizer's.
        """
        seen = set()
        for (count, name), old, new in self._trained():
            if name in seen:
                continue
            seen.add(name)
            is_comparable = old.passes[name] == new.passes.get(name) and max(old.passes[name]) < self._parting
            revives = not self._newly_fed.isdisjoint(self._after.held[new.by])
            if not is_comparable or (may_change_graph and (revives or not self._newly_fed)):
                continue
            # Clipping by a norm that now includes more parameters scales all gradients alike.
            if self._differs((count, name)) and self._differs(
                (count, name), _scale(old, new) if self._newly_fed else 1
            ):
                return old
        return None


def _scale(old: Record, new: Record) -> float:
    sizes = [
        (size.norm, other.norm) for name, size in old.gradients.items() if size and (other := new.gradients.get(name))
    ]
    ours, theirs = max(sizes, default=(1.0, 1.0))
    return theirs / ours if ours else 1.0
