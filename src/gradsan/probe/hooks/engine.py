"""Stands at the entry to the autograd engine."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from gradsan.history.events import Backward
from gradsan.history.stacks import Stack
from gradsan.probe import private
from gradsan.probe.graph.templates import Template
from gradsan.probe.graph.walk import Walk, node_of, walk_graph
from gradsan.probe.sensors.nonfinite import are_finite
from gradsan.probe.sensors.stale_graphs import find_stale_copies
from gradsan.probe.state.tensors import tensors_in
from gradsan.torchfacts.operators import AUTOGRAD_GRAD

if TYPE_CHECKING:
    from gradsan.probe.core import Probe

# The compiler differentiates stand-ins for tensors while it traces.
_TRACED = frozenset({"FakeTensor", "FunctionalTensor"})
_MOST_SHAPES = 10_000


# Stands in a light pass, which hooks nothing unless it makes a walk of its own.
_NO_WALK = Walk()


@dataclass(slots=True)
class Pass:
    """A backward pass while it runs."""

    backward: Backward
    roots: Any
    walk: Walk
    template: Template | None = None
    # What to do if it ends well.
    endings: list[Callable[["Pass"], None]] = field(default_factory=list)


class Engine:
    def __init__(self, probe: "Probe") -> None:
        self._probe = probe
        # By thread. A nested pass may run on the engine's own thread, so they are not thread-local.
        self._running: dict[int, Backward] = {}
        self._met_deep_graph = False
        self._thread = 0
        # The place and sequence number of the last pass, and what has been seen to follow what.
        self._previous: tuple[Stack, int] = (), 0
        self._shapes: set[object] = set()
        self._routine: set[object] = set()

    def install(self) -> None:
        self._probe.patches.intercept(torch.autograd, private.ENGINE_ENTRY, self._run)
        self._probe.patches.intercept(torch.Tensor, "backward", self._tensor_backward)

    @property
    def running(self) -> Backward | None:
        """The pass that the caller is part of."""
        if private.current_node() is None:
            return self._running.get(threading.get_ident()) if private.NODE_CHECKS in private.missing else None
        return self._running.get(threading.get_ident()) or next(iter(self._running.copy().values()), None)

    def _tensor_backward(self, original: Any, args: Any, kwargs: Any) -> Any:
        mode = self._probe.mode
        mode.pause()
        try:
            return original(*args, **kwargs)
        finally:
            mode.resume()

    def _run(self, original: Any, args: Any, kwargs: Any) -> Any:
        probe, thread = self._probe, threading.get_ident()
        if probe.light.is_installed and thread == self._thread and not self._running:
            stack, sequence = probe.stacks.above(sys._getframe(2)), private.next_sequence()
            shape = self._previous[0], stack, sequence - self._previous[1], bool(args[2])
            if shape in self._routine and not (probe.finiteness.is_pending or private.in_transform()):
                return self._run_routine(original, args, kwargs, stack, sequence, thread)
        run = probe.guarded(self._begin, args, kwargs)
        if run is None:
            return original(*args, **kwargs)
        before = self._running.get(thread)
        self._running[thread] = run.backward
        probe.mode.pause()
        try:
            results = original(*args, **kwargs)
        except Exception as error:
            run.endings.clear()
            probe.guarded(probe.failures.in_backward, error, run.backward, args[0], args[4])
            raise
        finally:
            run.walk.release()
            probe.mode.resume()
            if before is None:
                del self._running[thread]
            else:
                self._running[thread] = before
        probe.guarded(self._end, run, results)
        probe.act_on_requests()
        return results

    def _run_routine(self, original: Any, args: Any, kwargs: Any, stack: Stack, sequence: int, thread: int) -> Any:
        """A light pass like many before it. Leaving out the general path saves a small model 3% of its time."""
        probe, history, light = self._probe, self._probe.history, self._probe.light
        backward = Backward(stack, (), kwargs["accumulate_grad"], bool(args[2]), sequence, history.tick(), history.step)
        history.backwards.append(backward)
        self._previous, self._running[thread] = (stack, sequence), backward
        light.mode.pauses += 1
        try:
            results = original(*args, **kwargs)
        except Exception as error:
            probe.guarded(probe.failures.in_backward, error, backward, args[0], args[4])
            raise
        finally:
            del self._running[thread]
            light.mode.resume()
        probe.guarded(self._end_routine, backward, args[0])
        if probe.requests:
            probe.act_on_requests()
        return results

    def _end_routine(self, backward: Backward, roots: Any) -> None:
        template = self._probe.templates.settled[backward.stack]
        if not are_finite(template.sentinels):
            self._probe.finiteness.after_glance(Pass(backward, roots, _NO_WALK, template), None)
        self._probe.listener.backward_ended(backward)

    def _begin(self, args: Any, kwargs: Any) -> Pass | None:
        probe, history = self._probe, self._probe.history
        if probe.functions.is_checking:
            return None
        if private.in_transform():
            probe.listener.unseen("torch.func transforms")
            return None
        roots, _, retains, _, inputs = args[:5]
        if any(type(root).__name__ in _TRACED for root in roots):
            return None
        count = probe.stacks.count
        stack = probe.stacks.here()
        backward = Backward(
            stack, (), kwargs["accumulate_grad"], bool(retains), private.next_sequence(), history.tick(), history.step
        )
        backward.outer = self.running
        run = Pass(backward, roots, _NO_WALK)
        if probe.finiteness.is_pending:
            probe.guarded(probe.finiteness.settle)
        if backward.outer is None:
            self._compare_with_earlier(backward, is_new_code=probe.stacks.count != count)
        if not probe.is_close:
            if backward.outer is None and not probe.threads.are_several:
                run.template = probe.templates.settled.get(stack)
            if run.template is not None and run.template.reach and not self._met_deep_graph:
                probe.guarded(probe.finiteness.glance, run)
        else:
            backward.roots = probe.tensors.values_in(roots, stack)
            backward.inputs = probe.tensors.values_in(inputs, stack)
            self._inspect(run, inputs)
        history.backwards.append(backward)
        return run

    def _compare_with_earlier(self, backward: Backward, *, is_new_code: bool) -> None:
        probe, thread = self._probe, threading.get_ident()
        if self._thread != thread:
            probe.threads.note_training()
            is_new_code, self._thread = True, thread
        place, sequence = self._previous
        self._previous = backward.stack, backward.sequence
        shape = place, backward.stack, backward.sequence - sequence, backward.retains
        if not is_new_code and shape in self._shapes:
            template = probe.templates.settled.get(backward.stack)
            needs_care = probe.settings.check_functions or self._met_deep_graph or probe.threads.are_several
            if template is not None and not (template.reach or needs_care):
                self._routine.add(shape)
            return
        if (probe.is_close or probe.listener.saw_news(is_shape=not is_new_code)) and len(self._shapes) < _MOST_SHAPES:
            self._shapes.add(shape)

    def _inspect(self, run: Pass, inputs: Any) -> None:
        probe, backward = self._probe, run.backward
        # Later graphs may build on one that was cut off, and the touched depth would add up.
        walk = Walk(is_cut_off=True) if self._met_deep_graph else walk_graph(map(node_of, run.roots))
        if walk.is_cut_off:
            self._met_deep_graph = True
            probe.listener.unseen("graphs more than 10,000 nodes deep, and those after them")
            return
        run.walk, backward.is_close = walk, True
        self._routine.clear()
        if backward.outer is None and walk.sequences[:1] >= [backward.sequence]:  # forward ran in another thread
            probe.threads.are_several = True
        if not probe.has_seen_whole_step:
            probe.history.inferred = probe.guarded(probe.templates.infer, backward, walk) or {}
        elif backward.outer is None:
            run.template = probe.guarded(probe.templates.record, backward, walk)
        if backward.accumulates:
            wanted = {id(tensor) for tensor in inputs}
            variables = [node.variable for node in walk.accumulators]
            backward.reached = [probe.tensors.leaf_of(v) for v in variables if not wanted or id(v) in wanted]
            probe.threads.claim(backward.reached)
        if private.may_read_values():
            for part in (probe.gradients, probe.overwrites, probe.attributes, probe.finiteness, probe.checkpoints):
                probe.guarded(part.inspect, run)
            probe.guarded(find_stale_copies, probe, run)

    def _end(self, run: Pass, results: Any) -> None:
        probe, backward = self._probe, run.backward
        if probe.is_close and not backward.accumulates:
            for tensor in tensors_in(results or ()):
                if probe.tensors.known(tensor) is None:
                    value = probe.tensors.note(tensor, AUTOGRAD_GRAD, backward.stack, backward.roots, backward.sequence)
                    if not value.tracked:
                        value.mark().is_gradient = True
        if not backward.is_close and run.template is not None and not run.endings and not self._met_deep_graph:
            probe.finiteness.after_glance(run, None)
        # Some refer back to the pass, and that cycle would keep its graph alive.
        while run.endings:
            probe.guarded(run.endings.pop(0), run)
        if backward.outer is None and probe.settings.check_functions:
            probe.guarded(probe.functions.run_checks)
        probe.listener.backward_ended(backward)
