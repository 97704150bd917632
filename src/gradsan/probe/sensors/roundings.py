"""Compares samples of the weights before and after an update, to see how much of it arrives."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from gradsan.common.units import dtype_words
from gradsan.history.events import Update, Write
from gradsan.history.log import History
from gradsan.history.update_evidence import MOST_LOST, UpdatesArrive, UpdatesLost
from gradsan.history.values import FROM_GRADIENT, Leaf, Optimizer, Stack, Value
from gradsan.probe import private
from gradsan.probe.listener import Outlet
from gradsan.probe.read.movements import intended_sizes, is_measurable, lost_part, top_of
from gradsan.probe.read.readings import Readings
from gradsan.probe.read.samples import some_values
from gradsan.probe.read.summaries import measure
from gradsan.probe.sensor import Sensor
from gradsan.probe.state.tensors import gradient_of, values_of
from gradsan.probe.state.threads import Threads
from gradsan.torchfacts.operators import STEPPING

_AT_ONCE, _MOST_LEAVES = 12, 256
# The share of its updates that a leaf must lose if it is not in half precision.
_ALL = 0.999
# The first steps of Adam are its largest, so they do not clear a leaf in half precision.
_FEWEST_STEPS, _MOST_STEPS = 16, 64
# A gradient below this is at its optimum, or is rounding noise, like that of a bias before a batch norm.
_SMALLEST_GRADIENT, _NOISE = 1e-4, 0.01


@dataclass(eq=False, slots=True)
class _Account:
    dtype: Any
    since: int
    lost: float = 0.0
    whole: float = 0.0
    steps: int = 0
    is_suspect: bool = False
    is_closed: bool = False


@dataclass(frozen=True, slots=True)
class _Row:
    """One leaf in one update."""

    leaf: Leaf
    account: _Account
    is_half: bool
    is_adaptive: bool


@dataclass(eq=False)
class Roundings(Sensor):
    history: History
    outlet: Outlet
    readings: Readings
    threads: Threads
    _accounts: weakref.WeakKeyDictionary[Leaf, _Account] = field(default_factory=weakref.WeakKeyDictionary)
    _peaks: weakref.WeakKeyDictionary[Any, dict[int, float]] = field(default_factory=weakref.WeakKeyDictionary)
    # Samples from before the update under way.
    _before: dict[Leaf, Any] = field(default_factory=dict)
    _update: Update | None = None
    # On the device: whether a scaler has told a fused optimizer to skip it.
    _is_skipped: Any = None
    _written_in_step: int = 0

    def _account(self, leaf: Leaf) -> _Account | None:
        """None once the leaf's case is settled for its present dtype."""
        account, dtype = self._accounts.get(leaf), getattr(leaf.tensor(), "dtype", None)
        if account is None and len(self._accounts) >= _MOST_LEAVES:
            return None
        if account is None or account.dtype != dtype:
            account = self._accounts[leaf] = _Account(dtype, self.history.tick())
        return None if account.is_closed else account

    def _sample(self, leaf: Leaf) -> None:
        weights = values_of(leaf)
        if is_measurable(weights) and is_measurable(gradient_of(leaf)) and self._account(leaf):
            with private.unobserved():
                self._before[leaf] = some_values(weights)

    def applying(self, optimizer: Any, update: Update) -> None:
        self._before, self._update = {}, update
        # LBFGS may rightly find no step to take.
        if not (update.optimizer.is_builtin and private.may_read_values()) or "line_search_fn" in optimizer.defaults:
            return
        peaks = self._peaks.setdefault(optimizer, {})
        leaves: list[Leaf] = []
        for at, group in enumerate(update.groups):
            rate, peak = group.options.get("lr"), peaks.get(at, 0.0)
            if isinstance(rate, int | float):
                peaks[at] = max(peak, rate)
                # Updates are meant to be small while the rate warms up, and when it has decayed.
                leaves += group.leaves if 0 < peak / 2 <= rate <= peak else ()
        # Gains start at 1, where the gaps between numbers are widest.
        for leaf in sorted(leaves, key=lambda leaf: leaf.is_matrix):
            if len(self._before) == _AT_ONCE:
                break
            if leaf not in self._accounts or self._account(leaf):
                self._sample(leaf)
        [self._is_skipped] = measure([getattr(optimizer, "found_inf", None) if self._before else None], "largest")

    def stepped(self, update: Update) -> None:
        if self._before and update is self._update:
            self._settle(
                update.optimizer, update.stack, getattr(update.optimizer.live(), "state", {}), self._is_skipped
            )

    def writing(self, tensor: Any, write: Write) -> None:
        """An update by hand, or in the program's own optimizer."""
        is_step = write.op.removeprefix(private.FOREACH) in STEPPING and self._written_in_step < _AT_ONCE
        if is_step and (leaf := write.leaf) and leaf.grad_clock and _is_half(tensor) and private.may_read_values():
            self._sample(leaf)

    def written(self, write: Write, sources: tuple[Value, ...]) -> None:
        if self._before and (leaf := write.leaf) in self._before and leaf is not None:
            others, self._before = self._before, {leaf: self._before[leaf]}
            del others[leaf]
            if any(map(FROM_GRADIENT.on, sources)):
                self._written_in_step += 1
                steps = [update.optimizer for update, _ in self.threads.current.steps.values()]
                self._settle(steps[-1] if steps else None, write.stack, {})
            self._before = others

    def step_ended(self) -> None:
        self._written_in_step = 0

    def _settle(self, optimizer: Optimizer | None, stack: Stack, states: Any, is_skipped: Any = None) -> None:
        before, self._before = self._before, {}
        rows, scalars = [], [is_skipped]
        with private.unobserved():
            for leaf, old in before.items():
                if (weights := values_of(leaf)) is not None and is_measurable(gradient := gradient_of(leaf)):
                    state, is_half = states.get(leaf.tensor(), {}), _is_half(old)
                    rows.append(_Row(leaf, self._accounts[leaf], is_half, is_half and "exp_avg_sq" in state))
                    scalars += [
                        *lost_part(old, some_values(weights), intended_sizes(gradient, state)),
                        top_of(gradient),
                    ]
        self.readings.ask(scalars, self._add_up, rows, optimizer, stack)

    def _add_up(self, rows: list[_Row], optimizer: Optimizer | None, stack: Stack, numbers: list[Any]) -> None:
        is_skipped, losses, wholes, tops = numbers[0], numbers[1::3], numbers[2::3], numbers[3::3]
        floor = max(_SMALLEST_GRADIENT, _NOISE * max(tops, default=0.0))
        for row, lost, whole, top in () if is_skipped else zip(rows, losses, wholes, tops, strict=True):
            leaf, account, is_half = row.leaf, row.account, row.is_half
            if not (0 < whole < float("inf") and (top >= floor or row.is_adaptive or lost < whole)):
                continue
            account.lost, account.whole, account.steps = account.lost + lost, account.whole + whole, account.steps + 1
            share = account.lost / account.whole
            if share >= (MOST_LOST if is_half else _ALL):
                account.is_suspect, account.is_closed = True, account.steps >= _MOST_STEPS
                dtype = dtype_words(account.dtype)
                self.outlet.emit(UpdatesLost(leaf, dtype, share, account.steps, optimizer, stack, account.since))
                continue
            if account.is_suspect:
                self.outlet.emit(UpdatesArrive(leaf))
            account.is_suspect, account.is_closed = False, not is_half or account.steps >= _FEWEST_STEPS


def _is_half(tensor: Any) -> bool:
    return bool(tensor.element_size() == 2)
