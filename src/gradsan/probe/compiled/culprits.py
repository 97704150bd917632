"""Finds the call inside a compiled region at which a NaN or Inf began."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import torch

from gradsan.history.evidence import Birth, Culprit, NonFinite
from gradsan.history.values import COMPILED_REGION, Value
from gradsan.probe.compiled.replays import Ran, Replayed, Replays
from gradsan.probe.graph.outlines import Outline
from gradsan.probe.graph.walk import node_of, walk_graph
from gradsan.probe.guard import Guard
from gradsan.probe.read.taints import LiveTrace
from gradsan.probe.state.quota import Quota
from gradsan.probe.state.tensors import Tensors
from gradsan.torchfacts.nodes import COMPILED

BirthFinder = Callable[[Culprit], Birth | None]


@dataclass(eq=False)
class RegionCulprits:
    guard: Guard
    replays: Replays
    tensors: Tensors
    _quota: Quota = field(default_factory=Quota)

    def refine(self, found: NonFinite, first: int, reached: Iterable[int], birth_behind: BirthFinder) -> NonFinite:
        """`first` is the number of the node of `found.first`, and `reached` those of the nodes that the NaN came to."""
        own = self.replays.run_of(first)
        origin = found.origin.maker.first if found.origin and found.origin.maker else None
        at_origin = None if origin is None else self.replays.run_of(origin)
        runs = dict.fromkeys(filter(None, map(self.replays.run_of, sorted(reached))))
        # Behind a finite loss, a region that only passes the NaN on has had no part in it.
        runs_to_try = [ran for ran in runs if ran is own or found.is_inferred or not found.is_loss_finite]
        for ran in runs_to_try:
            if origin is not None and at_origin is None and origin < ran.first and ran is not own:
                break
            inside = self._look_inside(ran, found, ran is own or found.is_inferred, birth_behind)
            if inside is not None and (ran is own or inside.origin is not None or found.is_inferred):
                return inside if own is None or ran is own else replace(inside, first=inside.origin or inside.first)
        if (unproved := at_origin or (own if found.origin is None else None)) is not None:
            return replace(found, first=self._region(unproved), origin=None, birth=None, is_inferred=True)
        return found if own is None else replace(found, first=self._region(own))

    def _region(self, ran: Ran) -> Culprit:
        return Culprit(COMPILED, self.tensors.unlisted(torch.empty(0, device="meta"), COMPILED_REGION, ran.stack, ()))

    def _look_inside(self, ran: Ran, found: NonFinite, is_first: bool, birth_behind: BirthFinder) -> NonFinite | None:
        # Under a scaler, overflows are routine, and an eager run of a large model takes much memory.
        is_routine = found.is_loss_finite and ran.plan.has_float16
        if is_routine or not self._quota.grants(found.backward.stack, found.backward.step):
            return None
        with self.replays.replaying(ran) as replayed:
            if replayed is None:
                return None
            inside = self._trace(replayed, self.replays.makers(ran, replayed), found, is_first)
            if inside is None or found.is_loss_finite:
                return inside
            return replace(inside, birth=birth_behind(inside.origin or inside.first))

    def _trace(
        self, replayed: Replayed, makers: dict[int, Value], found: NonFinite, is_first: bool
    ) -> NonFinite | None:
        outputs = [each for each in replayed.outputs if each.requires_grad]
        walk = walk_graph(map(node_of, outputs))
        outline, trace = Outline(walk, self.tensors), LiveTrace(self.guard, walk, is_complete=True)
        trace.hook(walk.nodes)
        # The real gradients are gone. Any finite ones meet the same poles, and a NaN output gets a NaN back.
        incoming = [torch.rand_like(each) + (0 if is_first else 0 * each.detach()) for each in outputs]
        try:
            torch.autograd.grad(outputs, replayed.leaves, incoming, allow_unused=True)
        except RuntimeError:
            return None
        finally:
            walk.release()
        taints, stubs = trace.taints, outline.stubs
        first, reached = found.first, list(stubs.values())
        if is_first:
            arriving = (key for key in taints.firsts if any(stub.leaf for stub in taints.downstream(stubs[key])))
            if (key := next(arriving, None)) is None:
                return None
            first = Culprit(stubs[key].name, makers.get(stubs[key].sequence), taints.firsts[key])
            reached = taints.downstream(stubs[key])
        origin = taints.origin_among(reached, makers, found.is_loss_finite)
        if (origin or first).maker is None:
            return None
        kind = ("NaN" if taints.has_nan else "Inf") if is_first else found.kind
        return replace(found, first=first, origin=origin, kind=kind, is_inferred=False)
