"""Traces a NaN or Inf from the node that made it to the leaves that it ruins."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from gradsan.history.evidence import Culprit, NonFinite, RuinedMeanwhile
from gradsan.history.tracing import makers_behind
from gradsan.history.values import Leaf
from gradsan.probe import private
from gradsan.probe.graph.nodes import is_singular, name_of, risky_nodes, stays_finite
from gradsan.probe.graph.walk import Walk, node_of, walk_graph
from gradsan.probe.read.domains import singular_inputs, undefined_in_forward
from gradsan.probe.state.tensors import is_readable, values_of
from gradsan.torchfacts.nodes import LIKELY_NONFINITE

if TYPE_CHECKING:
    from gradsan.probe.core import Probe
    from gradsan.probe.hooks.engine import Pass

# A hook on every node would double the time of a step, so later passes get them only where a NaN is likely.
_FULLY_HOOKED_PASSES = 24
# Those hooks read every gradient, so a large model gets fewer such passes: until its weights add up to this.
_FULLY_HOOKED_WEIGHTS = 150_000_000
_MOST_BIRTHS = 8


def all_finite(tensors: Iterable[Any]) -> bool:
    """Expects torch function overrides to be switched off."""
    with private.without_dispatch():
        for tensor in tensors:
            if tensor is not None and is_readable(tensor):
                tensor = tensor.detach() if tensor.requires_grad else tensor
                total = (tensor.sum() if tensor.dim() else tensor).item()
                # The sum is the quick test, but may overflow by itself.
                if total - total != 0 and not tensor.isfinite().all():
                    return False
    return True


def are_finite(leaves: Iterable[Leaf]) -> bool:
    for leaf in leaves:
        grad = getattr(leaf.tensor(), "grad", None)
        # Adding up a short vector in Python is quicker than one call through PyTorch's dispatcher.
        is_short = type(grad) is torch.Tensor and leaf.is_short_vector and grad.layout is torch.strided
        if not (is_short and grad is not None and math.isfinite(sum(grad.tolist()))) and not all_finite([grad]):
            return False
    return True


def _count_nonfinite(leaf: Leaf) -> int:
    with private.unobserved():
        values = values_of(leaf)
        return 0 if values is None else int((~values.isfinite()).sum())


@dataclass
class _Trace:
    """What the hooks of one pass saw."""

    probe: "Probe"
    walk: Walk
    # Set if `walk` covers only the newest nodes.
    roots: Any = None
    is_complete: bool = False
    hooked: set[Any] = field(default_factory=set)
    # The children to which each node handed a NaN or Inf.
    tainted: dict[Any, list[Any]] = field(default_factory=dict)
    births: dict[Any, Culprit] = field(default_factory=dict)
    origins: dict[Any, Culprit] = field(default_factory=dict)
    has_nan: bool = False

    def hook(self, nodes: Iterable[Any]) -> None:
        for node in nodes:
            if node not in self.hooked:
                self.hooked.add(node)
                self.walk.after(node, self._after_node)

    def _after_node(self, outgoing: Any, incoming: Any) -> None:
        if self.probe.guarded(all_finite, outgoing) is False:
            self.probe.guarded(self._record, outgoing, incoming)

    def _record(self, outgoing: Any, incoming: Any) -> None:
        node = private.current_node()
        if not self.is_complete:
            self.is_complete = True
            if self.roots is not None:
                whole = walk_graph(map(node_of, self.roots))
                self.walk.nodes, self.walk.accumulators = whole.nodes, whole.accumulators
                self.walk.sequences, self.roots = whole.sequences, None
            self.hook(self.walk.nodes)
        bad = [index for index, gradient in enumerate(outgoing) if not all_finite([gradient])]
        edges = node.next_functions
        self.tainted[node] = [edges[index][0] for index in bad if index < len(edges) and edges[index][0] is not None]
        with private.unobserved():
            is_undefined, values = undefined_in_forward(node)
            if is_undefined:
                self.origins[node] = Culprit(node.name(), None, values)
            if all_finite(incoming):
                gradient = outgoing[bad[0]].detach()
                self.births[node] = Culprit(node.name(), None, singular_inputs(node, gradient))
                self.has_nan |= bool(gradient.isnan().any())

    def downstream(self, node: Any) -> list[Any]:
        found, seen = [node], {node}
        for parent in found:
            fresh = [child for child in self.tainted.get(parent, ()) if child not in seen]
            seen.update(fresh)
            found += fresh
        return found


class Finiteness:
    def __init__(self, probe: "Probe") -> None:
        self._probe = probe
        self._passes = self._weights = 0
        # Gradients that are not applied yet, with how many bad elements each leaf had anyway.
        self._pending: list[tuple[NonFinite, dict[Leaf, int]]] = []
        # Once weights hold NaN, all that follows is a knock-on effect.
        self._ruined: list[Leaf] = []
        # When the last window ended: the step, and the trained leaves that held a NaN or Inf anyway.
        self._counted_step = 0
        self._bad_anyway: set[Leaf] = set()

    @property
    def is_pending(self) -> bool:
        return bool(self._pending)

    def glance(self, run: "Pass") -> None:
        """What a light pass can afford: hooks on the singular nodes near the loss, and a look at a few gradients."""
        if run.template is not None and not self._ruined and private.may_read_values():
            run.walk = walk_graph(map(node_of, run.roots), run.template.reach)
            trace = _Trace(self._probe, run.walk, run.roots)
            trace.hook(filter(is_singular, run.walk.nodes))
            run.endings.append(lambda _: self.after_glance(run, trace))

    def after_glance(self, run: "Pass", trace: _Trace | None) -> None:
        probe, backward = self._probe, run.backward
        if not (trace and trace.births):
            if self._ruined or not backward.accumulates or not run.template or are_finite(run.template.sentinels):
                return
            run.walk = walk_graph(map(node_of, run.roots))
        probe.history.inferred = probe.templates.infer(backward, run.walk)
        backward.reached = [probe.tensors.leaf_of(node.variable) for node in run.walk.accumulators]
        self._conclude(run, trace or _Trace(probe, run.walk))
        probe.listener.saw_news(is_shape=True)

    def _bad_weights(self) -> list[Leaf]:
        leaves = self._probe.history.held_leaves() if private.may_read_values() else []
        with private.without_dispatch():
            return [leaf for leaf in leaves if leaf.fed_clock and not all_finite([values_of(leaf)])]

    def count_bad_weights(self) -> None:
        self._counted_step, self._bad_anyway = self._probe.history.step, set(self._bad_weights())

    def catch_up(self) -> None:
        """Weights that were ruined in the light steps, unnoticed."""
        self.settle()
        leaves = [] if self._ruined else [leaf for leaf in self._bad_weights() if leaf not in self._bad_anyway]
        if leaves:
            self._ruined, history = leaves, self._probe.history
            self._probe.listener.observed(
                RuinedMeanwhile(leaves, self._counted_step, history.step, history.backwards[-1])
            )

    def inspect(self, run: "Pass") -> None:
        self._ruined = [leaf for leaf in self._ruined[:1] if _count_nonfinite(leaf)]
        if self._ruined:
            return
        self._passes += run.backward.outer is None
        trace = _Trace(self._probe, run.walk)
        roots = (root for root in run.roots if isinstance(root, torch.Tensor))
        is_early = self._passes <= _FULLY_HOOKED_PASSES and self._weights < _FULLY_HOOKED_WEIGHTS
        if is_early:
            self._weights += sum(node.variable.numel() for node in run.walk.accumulators)
        trace.is_complete = is_early or not all_finite(roots)
        if trace.is_complete or run.template is None or run.template.has_risky_nodes:
            trace.hook(run.walk.nodes if trace.is_complete else risky_nodes(run.walk))
        run.endings.append(lambda _: self._conclude(run, trace))

    def _conclude(self, run: "Pass", trace: _Trace) -> None:
        if not trace.births:
            sentinels = run.template.sentinels if run.template else []
            # One line may train several models, and another model's sentinels say nothing about this pass.
            are_ours = bool(sentinels) and all(leaf.fed_clock == run.backward.clock for leaf in sentinels)
            is_sound = not trace.tainted and (trace.is_complete or (are_ours and are_finite(sentinels)))
            if run.backward.accumulates and not is_sound:
                self.infer(run, [leaf for leaf in run.backward.reached if leaf.tensor() is not None])
            return
        makers = self._probe.history.inferred | makers_behind(run.backward.roots)
        for node, culprit in (*trace.births.items(), *trace.origins.items()):
            culprit.maker = makers.get(private.sequence_of(node))
        for node, birth in list(trace.births.items())[:_MOST_BIRTHS]:
            reached = trace.downstream(node)
            variables = [each.variable for each in reached if type(each) is private.ACCUMULATOR]
            origin = min((each for each in reached if each in trace.origins), key=private.sequence_of, default=None)
            found = NonFinite(run.backward, birth, trace.origins.get(origin), kind="NaN" if trace.has_nan else "Inf")
            self._await(found, [self._probe.tensors.leaf_of(variable) for variable in variables])

    def infer(self, run: "Pass", leaves: list[Leaf]) -> None:
        """With no hook on the guilty node, choose the likeliest of those that lead to the ruined gradients alone."""
        gradients = [getattr(leaf.tensor(), "grad", None) for leaf in leaves]
        if self._pending or self._ruined or all_finite(gradients):
            return
        bad = [leaf for leaf, gradient in zip(leaves, gradients, strict=True) if not all_finite([gradient])]
        walk, ruined = run.walk, {id(leaf.tensor()) for leaf in bad}
        sound = walk.leading_to(node for node in walk.accumulators if id(node.variable) not in ruined)
        above = walk.leading_to(node for node in walk.accumulators if id(node.variable) in ruined)
        order = LIKELY_NONFINITE

        def unlikeliness(node: Any) -> tuple[float, ...]:
            rank = order.index(name_of(node)) if name_of(node) in order else math.inf
            return stays_finite(node), node in sound, rank, -private.sequence_of(node)

        node = min((node for node in walk.nodes if node in above), key=unlikeliness, default=None)
        if node is not None:
            makers = self._probe.history.inferred | makers_behind(run.backward.roots)
            birth = Culprit(node.name(), makers.get(private.sequence_of(node)))
            self._await(NonFinite(run.backward, birth, None, is_inferred=True), bad)

    def _await(self, found: NonFinite, leaves: list[Leaf]) -> None:
        if leaves and len(self._pending) < _MOST_BIRTHS:
            self._pending.append((found, {leaf: _count_nonfinite(leaf) for leaf in leaves}))

    def settle(self) -> None:
        """A gradient was applied if its leaf has new bad elements: that holds for any optimizer, scaler or clipping."""
        pending, self._pending = self._pending, []
        for found, before in pending:
            found.leaves = [leaf for leaf, count in before.items() if _count_nonfinite(leaf) > count]
            if found.leaves:
                self._ruined = found.leaves
                self._probe.listener.observed(found)
            elif any(map(self._probe.threads.is_foreign, before)) or not are_finite(before):
                self._pending.append((found, before))
