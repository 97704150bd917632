"""Makes a pass that runs on a device's thread look like one that runs on the caller's."""

from dataclasses import dataclass
from threading import get_ident
from typing import Any

from gradsan.history.values import Backward, Stack
from gradsan.probe import private, sequences
from gradsan.probe.graph.stamps import stamp_gradients, stamp_inner_graph
from gradsan.probe.graph.walk import Pass, node_of, walk_whole
from gradsan.probe.hooks.mode import Modes
from gradsan.probe.sequences import numbering
from gradsan.probe.state.tensors import tensors_in


@dataclass(eq=False)
class EngineThreads:
    modes: Modes

    def expect(self, run: Pass) -> None:
        """Meet the thread that will run a close pass, before it makes any node."""
        if run.backward.outer is None and private.NODE_CHECKS not in private.missing:
            for node in run.walk.nodes.keys() & map(node_of, run.roots):
                run.walk.before(node, self._meet)

    def _meet(self, outgoing: Any, incoming: Any) -> None:
        if sequences.is_engine_thread():
            numbering.of_engine(get_ident(), private.real_sequence(), is_first=True)
            # The caller's mode is paused throughout a pass. This thread never runs anything else.
            mode = self.modes.current
            mode.pauses = mode.pauses or 1

    def whole_stack(self, stack: Stack, outer: Backward) -> Stack:
        """The engine's thread lacks the frames of the caller."""
        own = tuple(entry for entry in stack if entry.is_user)
        return own + tuple(entry for entry in outer.stack if entry not in own)

    def number_inner_graph(self, run: Pass) -> None:
        if run.backward.outer is not None and (lane := numbering.lane_of(get_ident())):
            stamp_inner_graph(map(node_of, run.roots), lane)

    def number_gradients(self, run: Pass, args: Any, results: Any) -> None:
        """After a pass with `create_graph=True`."""
        roots, given, inputs = list(map(node_of, run.roots)), list(tensors_in(args[1])), list(tensors_in(args[4]))
        # A CPU's nodes are made by the caller, even in a pass that also runs on a device.
        has_made_nodes = private.real_sequence() != numbering.callers[get_ident()]
        if has_made_nodes and all(tensor.is_cpu for tensor in tensors_in((run.roots, inputs))):
            return
        if run.backward.accumulates:
            leaves = [node.variable for node in (run.walk if run.walk.nodes else walk_whole(roots)).accumulators]
            results = [tensor.grad for tensor in (*leaves, *(each for each in inputs if each.retains_grad))]
        gradients = map(node_of, tensors_in(results or ()))
        stamp_gradients([*roots, *map(node_of, given)], gradients, numbering.gap_of(get_ident()))
