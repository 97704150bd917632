"""Compares two sides, and runs them again where that is needed to tell a fault from chance or rounding."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from gradsan.compare.describe import describe
from gradsan.compare.pairing import Pairing
from gradsan.compare.pairs import middle
from gradsan.compare.result import LABELS, Comparison, Run
from gradsan.compare.search import Parting, Search, search
from gradsan.compare.summary import summarized
from gradsan.compare.tolerances import CHAOS, Sensitivity, nudge_for
from gradsan.compare.trace import Trace


@dataclass(frozen=True)
class Nudge:
    """From this step on, each weight is first multiplied by 1 + size or by 1 - size."""

    step: int
    size: float


class Side(Protocol):
    source: str
    is_stored: bool

    def trace(self, nudge: Nudge | None = None, *, is_eager: bool = False) -> Trace:
        """A side that is not stored runs for each call."""


def compare(sides: Sequence[Side], *, is_exact: bool, say: Callable[[str], None] = lambda text: None) -> Comparison:
    traces = []
    for label, side in zip(LABELS, sides, strict=True):
        if not side.is_stored:
            say(f"running {label}: {side.source}")
        traces.append(side.trace())
    return _Procedure(sides, traces, is_exact, say).run()


@dataclass
class _Procedure:
    sides: Sequence[Side]
    traces: list[Trace]
    is_exact: bool
    say: Callable[[str], None]

    def __post_init__(self) -> None:
        self._live = [at for at, side in enumerate(self.sides) if not side.is_stored]
        self._runs = [
            Run(label, side.source, trace.command, side.is_stored, trace.torch, len(trace.lanes), trace.steps)
            for label, side, trace in zip(LABELS, self.sides, self.traces, strict=True)
        ]

    def run(self) -> Comparison:
        for label, trace in zip(LABELS, self.traces, strict=True):
            if not trace.lanes:
                reason = trace.failure or "called no module and ran no backward"
                return Comparison(same=None, summary=f"could not compare: {label} {reason}", sides=self._runs)
        pairing, sensitivity = Pairing(*self.traces), Sensitivity()
        found = search(pairing, sensitivity if self._live else None, is_exact=self.is_exact)
        unsteady = self._repeat(sensitivity) if found.parting else None
        if found.parting and self._live and not unsteady:
            pairing = Pairing(*self.traces)
            found = search(pairing, Sensitivity(), is_exact=self.is_exact)
        if found.parting and self._live and not self._is_moot(found, unsteady) and not _is_certain(found):
            found = search(pairing, sensitivity if self._nudge(pairing, sensitivity) else None)
        result = summarized(found, self._runs)
        if unsteady and self._is_moot(found, unsteady):
            label, parting = LABELS[unsteady[0]], unsteady[1]
            summary = f"could not compare: {label} does not repeat its own numbers, even when seeded"
            difference = describe(parting, (label, f"{label}'s rerun"))
            return replace(result, same=None, first=None, summary=summary, unrepeatable=difference, later="", notes=[])
        if found.parting:
            return self._with_doubts(self._inside_compiled(found.parting, result))
        for label, trace in zip(LABELS, self.traces, strict=True):
            if trace.failure:
                agreed = f". Up to there, {result.summary}" * bool(result.same and trace.steps)
                return replace(result, same=None, summary=f"could not compare: {label} {trace.failure}{agreed}")
        if not self._live and result.same and not self.is_exact and search(pairing, Sensitivity()).parting:
            result.notes.append("two stored traces are given wide tolerances; give a command to have them measured")
        return result

    def _repeat(self, sensitivity: Sensitivity) -> tuple[int, Parting] | None:
        """The side that differs from itself first, and where. The new traces have more detail, and are kept."""
        partings = []
        for side in self._live:
            self.say(f"running {LABELS[side]} again, to see whether it repeats itself")
            again = self.sides[side].trace()
            twins = Pairing(self.traces[side], again, may_be_resumed=False)
            parting = search(twins, None, is_exact=self.is_exact).parting
            partings += [(side, parting)] if parting else []
            sensitivity.add(side, twins.stages)
            if parting is None and again.lanes and again.steps == self.traces[side].steps:
                self.traces[side] = again
        return min(partings, key=lambda each: each[1].position, default=None)

    @staticmethod
    def _is_moot(found: Search, unsteady: tuple[int, Parting] | None) -> bool:
        if unsteady is None or found.parting is None:
            return unsteady is not None
        side, own = unsteady
        step, what = own.position
        return (step, what) <= (found.parting.stage.numbers[side], found.parting.position[1])

    def _nudge(self, pairing: Pairing, sensitivity: Sensitivity) -> bool:
        """Both ways, since only one of them may take a ReLU's input over its kink. Returns whether that worked."""
        side = min(self._live, key=lambda at: (self.traces[at].has_compiled, len(self.traces[at].lanes)))
        stage = next(stage for stage in pairing.stages if not all(pair.has_equal_bits for pair in stage.pairs))
        self.say(f"running {LABELS[side]} twice with nudged weights, to measure what rounding can do")
        has_worked = True
        for sign in (1, -1):
            nudged = self.sides[side].trace(Nudge(stage.numbers[side], sign * nudge_for(stage.epsilon)))
            twins = Pairing(self.traces[side], nudged, may_be_resumed=False).stages if nudged.lanes else []
            has_worked &= nudged.steps >= self.traces[side].steps and any(each.drift for each in twins)
            sensitivity.add(side, twins)
        return has_worked

    def _inside_compiled(self, parting: Parting, result: Comparison) -> Comparison:
        """Compiled code shows no module's output but its own."""
        compiled = [side for side in self._live if self.traces[side].has_compiled]
        first = result.first
        if not compiled or first is None or parting.cause.what not in ("output", "loss", "gradient"):
            return result
        who = " and ".join(LABELS[side] for side in compiled)
        self.say(f"running {who} without compiling, to look inside")
        traces = [self.sides[at].trace(is_eager=True) if at in compiled else t for at, t in enumerate(self.traces)]
        if any(new.steps < old.steps or not new.lanes for new, old in zip(traces, self.traces, strict=True)):
            return result
        eager = search(Pairing(*traces), None, is_exact=self.is_exact)
        if eager.parting and eager.parting.position <= parting.position:
            result = summarized(eager, self._runs)
            result.notes.append(f"this was found with the compiled code of {who} run eagerly")
        elif parting.proof.gap > 0.1 or not search(eager.pairing, Sensitivity(), is_exact=self.is_exact).parting:
            first.notes.append(f"this difference is gone when the compiled code of {who} is run eagerly")
            if first.pattern == "random":
                first.notes.append(
                    "`torch._inductor.config.fallback_random = True` has Inductor draw as eager code does"
                )
        return result

    def _with_doubts(self, result: Comparison) -> Comparison:
        """A stored side cannot be run again to see whether it repeats itself."""
        first = result.first
        if first is None or not (first.what in ("weights", "batch") or first.pattern == "random"):
            return result
        for label, side, trace in zip(LABELS, self.sides, self.traces, strict=True):
            if side.is_stored and not trace.lanes[0].is_seeded and first.pattern in ("random", "order", ""):
                summary = f"could not compare: the run in {side.source} set no seed, so it would not repeat itself"
                return replace(result, same=None, first=None, unrepeatable=first, later="", summary=summary)
            if side.is_stored:
                first.notes.append(f"{label} is stored, so it was not run again to see whether it repeats itself")
        return result


def _is_certain(found: Search) -> bool:
    """Whether no sensitivity could excuse the difference."""
    assert found.parting is not None
    stage, proof = found.parting.stage, found.parting.proof
    if found.is_exact or proof.gap == math.inf or (proof.what == "weights" and not stage.number):
        return True
    gradients = [pair for each in found.stages[: found.stages.index(stage) + 1] for pair in each.only("gradient")]
    if proof.what == "update":
        return bool(gradients) and all(pair.has_equal_bits for pair in gradients)
    return not stage.drift and middle(pair.gap for pair in stage.only("gradient")) > CHAOS
