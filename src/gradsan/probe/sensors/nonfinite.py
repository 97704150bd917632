"""Traces a NaN or Inf from the node that made it to the leaves that it ruins."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from gradsan.history.evidence import Birth, Culprit, NonFinite, NonFiniteWeights
from gradsan.history.log import History
from gradsan.history.tracing import makers_behind
from gradsan.history.update_evidence import NonFiniteGradient
from gradsan.history.values import Backward, Leaf, Stack, Value
from gradsan.probe import private
from gradsan.probe.compiled.culprits import RegionCulprits
from gradsan.probe.compiled.reach import sentinels_inside
from gradsan.probe.graph.nodes import is_singular, name_of
from gradsan.probe.graph.outlines import Outline, Stub
from gradsan.probe.graph.risks import Risks, risky_nodes
from gradsan.probe.graph.templates import COUNTERPART, Templates
from gradsan.probe.graph.walk import Loss, Pass, node_of, walk_graph
from gradsan.probe.guard import Guard
from gradsan.probe.listener import Outlet
from gradsan.probe.read import host
from gradsan.probe.read.births import Births
from gradsan.probe.read.host import fetch
from gradsan.probe.read.readings import Readings
from gradsan.probe.read.scores import NAN, badness_of
from gradsan.probe.read.summaries import (
    are_gradients_finite,
    flagged,
    is_loss_finite,
    nonfinite_among,
    summarize,
    totals_of,
)
from gradsan.probe.read.taints import LiveTrace, QueuedTrace, Taints
from gradsan.probe.sensor import Sensor
from gradsan.probe.state.tensors import Tensors, gradient_of, values_of
from gradsan.probe.state.threads import Threads
from gradsan.probe.state.tier import Tier
from gradsan.torchfacts.nodes import LIKELY_NONFINITE, VIEWS, bare_name
from gradsan.torchfacts.operators import MAKING_NONFINITE

# A hook on every node would double the time of a step, so later passes get them only where a NaN is likely.
_FULLY_HOOKED_PASSES = 24
# Those hooks read every gradient, so a large model gets fewer such passes: until its nodes or weights add up to this.
_FULLY_HOOKED_NODES, _FULLY_HOOKED_WEIGHTS = 1000, 150_000_000
_MOST_CULPRITS = 8
_MOST_GRAPHS = 64
# These only rearrange a gradient. `Expand` adds it up, which may overflow.
_PASSING_ON = VIEWS - {"Expand"}
_RISKY = frozenset(MAKING_NONFINITE)


def _count_nonfinite(leaves: Sequence[Leaf]) -> dict[Leaf, int]:
    summaries = summarize(map(values_of, leaves), "nonfinite")
    return {leaf: summary.nonfinite if summary else 0 for leaf, summary in zip(leaves, summaries, strict=True)}


def _version(leaves: Sequence[Leaf]) -> int:
    tensor = leaves[0].tensor() if leaves else None
    return -1 if tensor is None else private.version_of(tensor)


@dataclass
class _Ended:
    """A pass that is over. Its graph may be gone."""

    backward: Backward
    outline: Outline
    loss: Loss
    # As in `History.inferred`.
    inferred: dict[int, Value]
    # That of its first leaf, which shows an update that gradsan has not seen, such as a compiled one.
    version: int

    @property
    def is_applied(self) -> bool:
        return _version(self.backward.reached) != self.version


@dataclass(eq=False)
class NonFiniteGradients(Sensor):
    hooks_nodes = True
    births: Births
    guard: Guard
    history: History
    outlet: Outlet
    readings: Readings
    regions: RegionCulprits
    templates: Templates
    tensors: Tensors
    threads: Threads
    tier: Tier
    _passes: int = 0
    _nodes: int = 0
    _weights: int = 0
    # For each call of backward, in its last graph that was watched closely.
    _risks: dict[Stack, Risks] = field(default_factory=dict)
    # Gradients that are not applied yet, with how many bad elements each leaf had anyway.
    _pending: list[tuple[NonFinite, dict[Leaf, int]]] = field(default_factory=list)
    # When the last window ended: the step, and the trained leaves that held a NaN or Inf anyway.
    _counted_step: int = 0
    _bad_anyway: frozenset[Leaf] = frozenset()

    def close_pass_starting(self, run: Pass) -> None:
        self.weights_updated()
        risks = self._assess(run) if run.backward.outer is None and self.tier.has_seen_whole_step else None
        if self.history.ruined and any(_count_nonfinite(self.history.ruined[:1]).values()):
            return
        self.history.ruined = ()
        self._passes += run.backward.outer is None
        is_affordable = self._nodes < _FULLY_HOOKED_NODES and self._weights < _FULLY_HOOKED_WEIGHTS
        if is_early := is_affordable and self._passes <= _FULLY_HOOKED_PASSES:
            self._nodes += len(run.walk.nodes)
            self._weights += sum(node.variable.numel() for node in run.walk.accumulators)
        if run.loss.is_finite is False:
            live = LiveTrace(self.guard, run.walk, is_complete=True)
            live.hook(run.walk.nodes)
            run.endings.append(lambda: self._conclude_now(run.backward, live, run.loss))
            return
        trace = QueuedTrace(self.guard, is_early)
        if is_early:
            trace.hook(run.walk, [node for node in run.walk.nodes if name_of(node) not in _PASSING_ON])
        elif risks is None or risks.has_risky_nodes:
            trace.hook(run.walk, risky_nodes(run.walk))
        run.endings.append(lambda: self._ask(run, trace, risks))

    def _ended(self, backward: Backward, outline: Outline, loss: Loss) -> _Ended:
        return _Ended(backward, outline, loss, self.history.inferred, _version(backward.reached))

    def _ask(self, run: Pass, trace: QueuedTrace, risks: Risks | None) -> None:
        """Clipping spreads a NaN to all gradients, so they are measured now."""
        outline = Outline(run.walk, self.tensors, risks.layout if risks and not trace.is_complete else None)
        if risks is not None:
            risks.layout = outline.layout
        ended = self._ended(run.backward, outline, run.loss)
        totals = totals_of(map(gradient_of, run.backward.reached))
        self.readings.ask([*totals, *trace.scalars], self._answer, ended, trace, tuple(run.backward.reached))

    def _answer(self, ended: _Ended, trace: QueuedTrace, reached: Sequence[Leaf], numbers: list[Any]) -> None:
        if flagged(numbers):
            taints, totals = trace.read(numbers[len(reached) :]), dict(zip(reached, numbers, strict=False))
            # With a hook on each node and no NaN in any, it was in `.grad` before.
            if any(taints.edges.values()) or not trace.is_complete:
                self._conclude(ended, taints, totals)

    def computed_without_graph(self, value: Value) -> None:
        if value.op.name in _RISKY:
            self.births.keep_total(value)

    def _assess(self, run: Pass) -> Risks | None:
        last = self._risks.get(run.backward.stack)
        is_same = last and last.kinds == run.walk.kinds and all(leaf.tensor() is not None for leaf in last.sentinels)
        if not is_same and (last or len(self._risks) < _MOST_GRAPHS):
            inside = sentinels_inside(run.backward.roots)
            last = self._risks[run.backward.stack] = Risks.of(run.walk, self.tensors, host.is_on_host, inside)
        return last

    def routine_pass_starting(self, roots: Any) -> None:
        if not (self.history.ruined or is_loss_finite(roots)):
            self.tier.routine.clear()

    def light_pass_starting(self, run: Pass) -> None:
        """A light pass can afford a look at the loss and a few gradients, and hooks on singular nodes near the loss."""
        self.weights_updated()
        risks, loss = self._risks.get(run.backward.stack), Loss(True)
        may_walk = not (self.history.ruined or run.backward.outer)
        if may_walk and not is_loss_finite(run.roots):
            # Only now, before backward frees them, do the saved tensors show where it began.
            run.walk = walk_graph(map(node_of, run.roots))
            trace, loss = LiveTrace(self.guard, run.walk, is_complete=True), Loss(False)
            trace.hook(run.walk.nodes)
        elif may_walk and risks and risks.reach:
            run.walk = walk_graph(map(node_of, run.roots), risks.reach)
            trace = LiveTrace(self.guard, run.walk, run.roots)
            trace.hook(filter(is_singular, run.walk.nodes))
        else:
            # That also keeps the pass from becoming routine.
            run.endings += [self.weights_updated] * bool(self._pending)
            return
        run.endings.append(lambda: self._after_light_pass(run.backward, trace, loss) if trace.taints.firsts else None)

    def pass_ended(self, backward: Backward, roots: Any) -> None:
        risks = self._risks.get(backward.stack)
        if (
            not risks
            or self.tier.is_close
            or backward.reached
            or self.history.ruined
            or are_gradients_finite(risks.sentinels)
        ):
            return
        if backward.accumulates and not backward.outer:
            self._after_light_pass(backward, LiveTrace(self.guard, walk_graph(map(node_of, roots))), Loss(True))

    def _after_light_pass(self, backward: Backward, trace: LiveTrace, loss: Loss) -> None:
        self.templates.infer(backward, trace.walk)
        backward.reached = [self.tensors.leaf_of(node.variable) for node in trace.walk.accumulators]
        self._conclude_now(backward, trace, loss)
        self.outlet.look_closer(is_new_graph=True)

    def _ask_about_weights(self, answer: Any, *args: Any) -> None:
        leaves = [leaf for leaf in self.history.held_leaves() if leaf.grad_clock]
        self.readings.ask(totals_of(map(values_of, leaves)), answer, leaves, self.history.step, *args)

    def window_ended(self) -> None:
        self._ask_about_weights(self._note_bad_weights)

    def _note_bad_weights(self, leaves: list[Leaf], step: int, totals: list[Any]) -> None:
        self._counted_step, self._bad_anyway = step, frozenset(leaves[at] for at in flagged(totals))

    def catch_up(self) -> None:
        """Find the weights that became NaN or Inf unnoticed."""
        self.weights_updated()
        if not self.history.ruined and self.history.backwards:
            self._ask_about_weights(self._find_ruined, self.history.backwards[-1])

    def _find_ruined(self, leaves: list[Leaf], step: int, last: Backward, totals: list[Any]) -> None:
        leaves = [leaves[at] for at in flagged(totals) if leaves[at] not in self._bad_anyway]
        if not self.history.ruined and (ruined := tuple(leaves[at] for at in nonfinite_among(map(values_of, leaves)))):
            self.history.ruined = ruined
            self.outlet.emit(NonFiniteWeights(ruined, self._counted_step, step, last))

    def _conclude_now(self, backward: Backward, trace: LiveTrace, loss: Loss) -> None:
        if any(trace.taints.edges.values()) or not trace.is_complete:
            totals = dict(zip(backward.reached, fetch(totals_of(map(gradient_of, backward.reached))), strict=True))
            self._conclude(self._ended(backward, Outline(trace.walk, self.tensors), loss), trace.taints, totals)

    def _conclude(self, ended: _Ended, taints: Taints, totals: dict[Leaf, Any]) -> None:
        """`totals` are those of each `.grad` after the pass. None for one that cannot be read, such as a sparse one."""
        sound = {leaf for leaf, total in totals.items() if total is not None and not flagged([total])}
        bad = {leaf for leaf, total in totals.items() if total is not None} - sound
        backward, is_loss_finite = ended.backward, ended.loss.is_finite is not False
        if not taints.firsts:
            if backward.accumulates and bad and not (self._pending or self.history.ruined):
                self._infer(ended, bad)
            return
        makers, stubs = ended.inferred | makers_behind(backward.roots), ended.outline.stubs
        for key, values in islice(taints.firsts.items(), _MOST_CULPRITS):
            reached = taints.downstream(stubs[key])
            first = Culprit(stubs[key].name, makers.get(stubs[key].sequence), values)
            origin = taints.origin_among(reached, makers, is_loss_finite)
            birth = None if is_loss_finite else self._birth_behind(origin or first)
            leaves = [each.leaf for each in reached if each.leaf and each.leaf not in sound]
            found = NonFinite(backward, first, origin, (), "NaN" if taints.has_nan else "Inf")
            found = replace(found, is_loss_finite=is_loss_finite, birth=birth)
            self._await(self._refined(found, stubs[key], reached) if leaves else found, leaves, ended)

    def _refined(self, found: NonFinite, first: Stub, reached: Iterable[Stub]) -> NonFinite:
        """With the line inside, if it began in a compiled region."""
        numbers = [stub.sequence for stub in reached if not stub.leaf]
        return self.regions.refine(found, first.sequence, numbers, self._birth_behind)

    def _birth_behind(self, culprit: Culprit) -> Birth | None:
        if culprit.maker is None:
            return None
        counterpart = COUNTERPART.on(culprit.maker)
        birth = self.births.behind((counterpart or culprit.maker).inputs, is_counterpart=counterpart is not None)
        # An operation that explains the NaN by itself gives way only to a proof.
        is_proven = birth is not None and birth.kind == "NaN" and not (birth.is_inferred or birth.is_data)
        return birth if is_proven or culprit.was_handed else None

    def _infer(self, ended: _Ended, bad: set[Leaf]) -> None:
        """With no hook on the guilty node, choose the likeliest of those that lead to the bad gradients alone."""
        backward, outline, stubs = ended.backward, ended.outline, ended.outline.stubs.values()
        sound = outline.leading_to(stub for stub in stubs if stub.leaf and stub.leaf not in bad)
        above = outline.leading_to(stub for stub in stubs if stub.leaf in bad)

        def unlikeliness(stub: Stub) -> tuple[float, ...]:
            name = bare_name(stub.name)
            rank = LIKELY_NONFINITE.index(name) if name in LIKELY_NONFINITE else math.inf
            return stub.stays_finite, stub in sound, rank, -stub.sequence

        stub = min((stub for stub in stubs if stub in above and not stub.leaf), key=unlikeliness, default=None)
        if stub is not None:
            maker = (ended.inferred | makers_behind(backward.roots)).get(stub.sequence)
            found = self._refined(NonFinite(backward, Culprit(stub.name, maker), None, is_inferred=True), stub, above)
            self._await(found, [leaf for leaf in backward.reached if leaf in bad], ended)

    def _await(self, found: NonFinite, leaves: list[Leaf], ended: _Ended) -> None:
        if leaves:
            self.outlet.emit(NonFiniteGradient(found))
        if leaves and len(self._pending) < _MOST_CULPRITS:
            before = _count_nonfinite(leaves)
            self._pending.append((found, before))
            self.tier.routine.clear()
            if ended.is_applied:
                # It is too late to count. An Inf may be a mask, but a NaN is not there by design.
                levels = zip(leaves, badness_of(list(map(values_of, leaves))), strict=True)
                before |= {leaf: 0 for leaf, level in levels if level == NAN and leaf not in self._bad_anyway}
                self.weights_updated()

    def weights_updated(self) -> None:
        """A gradient was applied if its leaf has new bad elements: that holds for any optimizer, scaler or clipping."""
        if not self._pending or not private.may_read_values():
            return
        pending, self._pending = [] if self.history.ruined else self._pending, []
        for found, before in pending:
            if leaves := tuple(leaf for leaf, count in _count_nonfinite(list(before)).items() if count > before[leaf]):
                self.history.ruined = leaves
                self.outlet.emit(replace(found, leaves=leaves))
            elif any(map(self.threads.is_foreign, before)) or nonfinite_among(map(gradient_of, before)):
                self._pending.append((found, before))
