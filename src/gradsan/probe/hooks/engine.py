"""Intercepts each backward pass at the entry to the autograd engine."""

import sys
import threading
from dataclasses import dataclass, field
from typing import Any

import torch

from gradsan.history.values import FROM_GRADIENT, Backward, Stack
from gradsan.probe import private, sequences
from gradsan.probe.compiled.reach import really_reached
from gradsan.probe.compiled.splice import Splice
from gradsan.probe.graph.templates import Templates
from gradsan.probe.graph.walk import Pass, Walk, node_of, walk_whole
from gradsan.probe.hooks.engine_threads import EngineThreads
from gradsan.probe.hooks.light import Light
from gradsan.probe.hooks.mode import Modes
from gradsan.probe.listener import Listener, Requests
from gradsan.probe.part import Part
from gradsan.probe.record.failures import Failures
from gradsan.probe.sequences import numbering
from gradsan.probe.state.tensors import tensors_in
from gradsan.torchfacts.operators import AUTOGRAD_GRAD

_MOST_SHAPES = 10_000
# Freeing so many nodes without a joint takes about 150 kB of stack.
_MOST_TOUCHED = 500
_NO_WALK = Walk()


@dataclass(eq=False)
class Engine(Part):
    subject = "backward passes"
    engine_threads: EngineThreads
    failures: Failures
    light: Light
    listener: Listener
    modes: Modes
    requests: Requests
    splice: Splice
    templates: Templates
    _thread: int = 0
    # The stack and real sequence number of the last pass.
    _previous: tuple[Stack, int] = (), 0
    # A pass's shape is its stack, that of the pass before, the number of nodes made since, and `retain_graph`.
    _shapes: set[object] = field(default_factory=set)
    # For each call of backward, how many nodes light passes have touched since its graph was last walked whole.
    _touched: dict[Stack, int] = field(default_factory=dict)

    def install(self) -> None:
        self.patches.intercept(torch.autograd, private.ENGINE_ENTRY, self._run)
        self.patches.intercept(torch.Tensor, "backward", self._tensor_backward)

    def _tensor_backward(self, original: Any, args: Any, kwargs: Any) -> Any:
        mode = self.modes.current
        mode.pause()
        try:
            return original(*args, **kwargs)
        finally:
            mode.resume()

    def _run(self, original: Any, args: Any, kwargs: Any) -> Any:
        thread, passes = threading.get_ident(), self.threads.passes
        if self.threads.current.is_checking:
            return original(*args, **kwargs)
        if private.is_capturing():
            self.guard.run(self.listener.unseen, "the backward passes that a CUDA graph replays")
        real = private.real_sequence()
        if self.light.is_installed and thread == self._thread and not passes and not args[3]:
            stack = self.stacks.above(sys._getframe(2))
            shape = self._previous[0], stack, real - self._previous[1], bool(args[2])
            if shape in self.tier.routine and not private.in_transform():
                self.guard.run(self.sensors.routine_pass_starting, args[0])
                if shape in self.tier.routine:
                    return self._run_routine(original, args, kwargs, stack, real, thread)
        run = self.guard.run(self._begin, args, kwargs)
        if run is None:
            return original(*args, **kwargs)
        before, passes[thread] = passes.get(thread), run.backward
        if is_caller := before is None and not sequences.is_engine_thread():
            numbering.callers[thread] = real
        self.modes.current.pause()
        try:
            results = original(*args, **kwargs)
            if args[3] and is_caller:
                self.guard.run(self.engine_threads.number_gradients, run, args, results)
        except Exception as error:
            run.endings.clear()
            self.guard.run(self.engine_threads.number_inner_graph, run)
            self.guard.run(self.failures.in_backward, error, run.backward, args[0], args[4])
            raise
        finally:
            run.walk.release()
            if is_caller:
                # Another thread of the program's may be past this number already.
                is_kept = (self.tier.is_close or args[3]) and not self.threads.are_several
                numbering.end_pass(thread, private.real_sequence() if is_kept else None)
            self.modes.current.resume()
            if before is None:
                del passes[thread]
            else:
                passes[thread] = before
        self.guard.run(self._end, run, results)
        self.requests.act()
        return results

    def _run_routine(self, original: Any, args: Any, kwargs: Any, stack: Stack, real: int, thread: int) -> Any:
        """A light pass like many before it. Leaving out the general path saves a small model 3% of its time."""
        history, mode, passes = self.history, self.light.mode, self.threads.passes
        sequence = sequences.next_sequence()
        backward = Backward(stack, (), kwargs["accumulate_grad"], bool(args[2]), sequence, history.tick(), history.step)
        history.backwards.append(backward)
        self._previous, passes[thread], numbering.callers[thread] = (stack, real), backward, real
        mode.pauses += 1
        try:
            results = original(*args, **kwargs)
        except Exception as error:
            self.guard.run(self.failures.in_backward, error, backward, args[0], args[4])
            raise
        finally:
            del passes[thread]
            numbering.end_pass(thread, None)
            mode.resume()
        self.guard.run(self._announce_end, backward, args[0])
        if self.requests:
            self.requests.act()
        return results

    def _begin(self, args: Any, kwargs: Any) -> Pass | None:
        if private.in_transform():
            self.listener.unseen("torch.func transforms")
            return None
        roots, _, retains, _, inputs = args[:5]
        if private.TRACED_TENSORS.intersection([type(root).__name__ for root in roots]):
            return None
        history, count, stack = self.history, self.stacks.count, self.stacks.here()
        sequence, accumulates = sequences.next_sequence(), kwargs["accumulate_grad"]
        backward = Backward(stack, (), accumulates, bool(retains), sequence, history.tick(), history.step)
        backward.outer, run = self.threads.running_pass, Pass(backward, roots, _NO_WALK)
        if backward.outer is not None and sequences.is_engine_thread():
            stack = backward.stack = self.engine_threads.whole_stack(stack, backward.outer)
        shape = None if backward.outer else self._known_shape(backward, is_new_code=self.stacks.count != count)
        if self.tier.is_close:
            backward.roots = self.tensors.values_in(roots, stack)
            backward.inputs = self.tensors.values_in(inputs, stack) if inputs else ()
            self._inspect(run, inputs)
        elif private.may_read_values():
            self.sensors.light_pass_starting(run)
            if shape and not run.endings:
                self.tier.routine.add(shape)
            elif run.walk.nodes:
                self._keep_safe_to_free(run)
        history.backwards.append(backward)
        return run

    def _keep_safe_to_free(self, run: Pass) -> None:
        """A sensor has touched the newest nodes. If the graph grows those add up, and only a whole walk adds joints."""
        stack = run.backward.stack
        touched = self._touched[stack] = self._touched.get(stack, 0) + len(run.walk.nodes)
        if touched > _MOST_TOUCHED:
            del self._touched[stack]
            walk_whole(map(node_of, run.roots))

    def _known_shape(self, backward: Backward, *, is_new_code: bool) -> object:
        """The pass's shape, if a close step has seen it. A new one asks for close steps, and gives None."""
        if self._thread != threading.get_ident():
            self.threads.note_training()
            is_new_code, self._thread = True, threading.get_ident()
        (stack, before), real = self._previous, private.real_sequence()
        self._previous = backward.stack, real
        shape = stack, backward.stack, real - before, backward.retains
        if not is_new_code and shape in self._shapes:
            return shape
        is_close = self.tier.is_close or self.listener.look_closer(is_new_graph=not is_new_code)
        if is_close and len(self._shapes) < _MOST_SHAPES:
            self._shapes.add(shape)
        return None

    def _inspect(self, run: Pass, inputs: Any) -> None:
        backward, tier = run.backward, self.tier
        self.guard.run(self.engine_threads.number_inner_graph, run)
        walk = walk_whole(map(node_of, run.roots))
        tier.routine.clear()
        self._touched.pop(backward.stack, None)
        run.walk, backward.is_close = walk, True
        if backward.outer is None and walk.sequences[:1] >= [backward.sequence]:  # forward ran in another thread
            self.threads.are_several = True
        if not tier.has_seen_whole_step:
            self.guard.run(self.templates.infer, backward, walk)
        elif backward.outer is None:
            self.guard.run(self.templates.record, backward, walk)
        if backward.accumulates:
            wanted = set(map(id, inputs))
            variables = [node.variable for node in walk.accumulators]
            backward.reached = [self.tensors.leaf_of(v) for v in variables if not wanted or id(v) in wanted]
            if self.splice.has_run and tier.has_seen_whole_step:
                backward.reached = really_reached(backward.reached, backward.roots)
            self.threads.claim(backward.reached)
        if private.may_read_values():
            self.guard.run(self.engine_threads.expect, run)
            self.sensors.close_pass_starting(run)

    def _end(self, run: Pass, results: Any) -> None:
        backward, whole = run.backward, run.backward.outermost
        for tensor in tensors_in(results or ()) if self.tier.is_close and not backward.accumulates else ():
            if self.tensors.known(tensor) is None:
                value = self.tensors.note(tensor, AUTOGRAD_GRAD, backward.stack, backward.roots, backward.sequence)
                if not value.tracked:
                    FROM_GRADIENT.put(value, True)
        # Some refer back to the pass, and that cycle would keep its graph alive.
        while run.endings:
            self.guard.run(run.endings.pop(0))
        if whole is not backward:
            whole.reached = list(dict.fromkeys([*whole.reached, *backward.reached]))
        self._announce_end(backward, run.roots)

    def _announce_end(self, backward: Backward, roots: Any) -> None:
        self.sensors.pass_ended(backward, roots)
        self.listener.backward_ended(backward)
