"""Follows `torch.compile`: each graph as it is traced, and each time that it runs."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from gradsan.history.values import Stack
from gradsan.probe import private, private_compiler, sequences
from gradsan.probe.compiled.plan import Plan
from gradsan.probe.compiled.refusals import Refusals
from gradsan.probe.compiled.replays import Ran, Replays
from gradsan.probe.compiled.splice import Run, Splice
from gradsan.probe.compiled.tracing import Planner, Trace
from gradsan.probe.hooks.graph_breaks import GraphBreaks
from gradsan.probe.hooks.light import Light
from gradsan.probe.hooks.mode import Modes
from gradsan.probe.hooks.optimizers import Optimizers
from gradsan.probe.part import Part
from gradsan.probe.python.tracebacks import drop_own_frames
from gradsan.probe.record.failures import Failures
from gradsan.settings import Settings
from gradsan.torchfacts.nodes import INSIDE_COMPILED

_BREAKS = "what runs eagerly inside compiled regions"


class _PerThread(threading.local):
    trace: Trace | None = None
    # The graph at which the compiler met an error, and the node if it was in forward.
    refused: tuple[Planner | None, Any] = None, None


@dataclass(eq=False)
class Compiler(Part):
    subject = "compiled regions"
    # A graph outlasts the watch that saw it compiled, and goes on with the next.
    current: ClassVar["Compiler | None"] = None
    breaks: GraphBreaks
    failures: Failures
    light: Light
    modes: Modes
    optimizers: Optimizers
    refusals: Refusals
    replays: Replays
    settings: Settings
    splice: Splice
    _local: _PerThread = field(default_factory=_PerThread)

    def install(self) -> None:
        Compiler.current = self
        self.patches.on_undo(lambda: setattr(Compiler, "current", None))
        self.patches.when_imported(private_compiler.FRAMES, self.subject, self._step_out)
        self.patches.when_imported(private_compiler.CONVERTER, "the inside of compiled regions", self._follow_traces)

    def _step_out(self, frames: Any) -> None:
        """The compiler knows PyTorch's functions by identity, so it must always find them without our wrappers."""

        def enter() -> Callable[[], None]:
            if private.AFTER_COMPILING in private.missing:
                self.patches.undo()
            if self.patches.is_active and self.settings.eager and not private_compiler.runs_eagerly(frames):
                stance = private_compiler.force_eager(frames)
                self.patches.on_undo(lambda: private_compiler.set_stance(frames, stance))
            if not self.patches.is_active or private_compiler.runs_eagerly(frames):
                return lambda: None
            mode = self.modes.current
            steps_out = not self.guard.run(self.breaks.can_be_watched)
            if steps_out:
                mode.pause()
                self.outlet.unseen(_BREAKS)
            come_back = self.light.step_aside()
            self.patches.show_originals(True)

            def leave() -> None:
                come_back()
                self.patches.show_originals(False)
                if steps_out:
                    mode.resume()

            return leave

        try:
            self.patches.replace(*private_compiler.compiled_call_hooks(frames, enter))
        except private.Missing as api:
            self.guard.go_without(str(api), private.AFTER_COMPILING)
            self.patches.intercept(sys.modules["torch"], "compile", self._give_way)

    def _give_way(self, original: Any, args: Any, kwargs: Any) -> Any:
        """Stop watching, on a PyTorch where gradsan cannot stay out of compiled code."""
        self.patches.undo()
        return original(*args, **kwargs)

    def _follow_traces(self, converter: Any) -> None:
        tracer, utilities = sys.modules[private_compiler.TRACER], sys.modules[private_compiler.UTILITIES]
        translator = private.require(sys.modules[private_compiler.TRANSLATOR], "InstructionTranslatorBase")
        for owner, name, interceptor in (
            (private.require(tracer, "SubgraphTracer"), "create_node", self._create_node),
            (utilities, "run_node", self._run_node),
            (private.require(tracer, "OutputGraph"), "call_user_compiler", self._compile_graph),
            (translator, "mark_inconsistent_side_effects", _mark_unless_ours),
            # Last, since the others do nothing without it.
            (private.require(converter, "CatchErrorsWrapper"), "__call__", self._compile_frame),
        ):
            self.patches.intercept(owner, name, interceptor, is_known_to_compiler=False)
        self.breaks.install()

    def _compile_frame(self, original: Any, args: Any, kwargs: Any) -> Any:
        local, mode = self._local, self.modes.current
        outer, local.trace = local.trace, Trace(self.stacks)
        mode.pause()
        try:
            return original(*args, **kwargs)
        except Exception as error:
            if outer is None:
                self.guard.run(self._explain, error)
            raise
        finally:
            local.trace, local.refused = outer, (None, None)
            mode.resume()

    def _explain(self, error: BaseException) -> None:
        planner, node = self._local.refused
        if planner is not None:
            self.refusals.explain(error, planner, node, self.stacks.here())

    def _create_node(self, original: Any, args: Any, kwargs: Any) -> Any:
        node = original(*args, **kwargs)
        if self._local.trace is not None:
            self.guard.run(self._local.trace.made, args[0], node)
        return node

    def _run_node(self, original: Any, args: Any, kwargs: Any) -> Any:
        trace, (output, node, *arguments) = self._local.trace, args[:4]
        if trace is None:
            return original(*args, **kwargs)
        self.guard.run(trace.running, node, *arguments)
        try:
            result = original(*args, **kwargs)
        except RuntimeError:
            self._local.refused = self.guard.run(Planner, trace, output, node.graph), node
            raise
        self.guard.run(trace.ran, node, result)
        return result

    def _compile_graph(self, original: Any, args: Any, kwargs: Any) -> Any:
        trace, (output, module) = self._local.trace, args[:2]
        if private_compiler.is_exporting(output):
            return original(*args, **kwargs)
        planner = self.guard.run(self._plan, trace, output, module) if trace else None
        self._local.refused = planner, None
        compiled = original(*args, **kwargs)
        self._local.refused = None, None
        return _watched(compiled, planner.plan if planner else Plan())

    def _plan(self, trace: Trace, output: Any, module: Any) -> Planner:
        self.outlet.look_closer()
        self.outlet.unseen(INSIDE_COMPILED)
        planner = Planner(trace, output, module.graph)
        planner.prepare_replays(module.graph)
        if self.settings.check_functions and any(call.function for call in planner.plan.calls):
            self.outlet.unseen("the derivatives of Functions inside compiled regions (add --eager)")
        return planner

    def run_graph(self, compiled: Any, plan: Plan, args: Any) -> Any:
        optimizer, mode = plan.optimizer and plan.optimizer(), self.modes.current
        is_step = optimizer is not None and self.optimizers.begin_compiled(optimizer)
        started = self.guard.run(self._start, plan, args) if self.tier.is_close or plan.makes_nodes else None
        ran, run = started or (None, None)
        first = sequences.next_sequence()
        mode.pause()
        try:
            outputs = compiled(*args)
        except Exception as error:
            self.guard.run(self.failures.elsewhere, error, args)
            raise
        finally:
            mode.resume()
        if ran is not None:
            self.replays.after(ran)
        if run is not None and self.tier.is_close:
            self.guard.run(self._finish, run, ran, outputs or (), first)
        if is_step:
            self.optimizers.end(optimizer)
        return outputs

    def _start(self, plan: Plan, args: Any) -> tuple[Ran | None, Run | None]:
        if private.in_transform() or len(args) != len(plan.inputs) or self.threads.current.is_checking:
            return None, None
        # A checkpoint is recomputing it.
        if private.current_node() is not None and self.modes.current.pauses:
            return None, None
        stack = self._callers()
        with private.without_dispatch():
            ran = self.replays.before(plan, args, stack) if plan.makes_nodes else None
            return ran, self.splice.start(plan, stack, args) if self.tier.is_close else None

    def _finish(self, run: Run, ran: Ran | None, outputs: Any, first: int) -> None:
        last = sequences.next_sequence()
        # After a fault, a sensor wants the values of every call.
        inside = self.replays.results_of(ran) if ran is not None and self.tier.follow is not None else {}
        with private.without_dispatch():
            self.splice.finish(run, outputs, first, last, inside)

    def _callers(self) -> Stack:
        """The user's frames outside the function that the running graph was traced from."""
        frame: Any = sys._getframe()
        while frame is not None and private_compiler.original_code(frame.f_code) is frame.f_code:
            frame = frame.f_back
        return self.stacks.above(frame.f_back) if frame is not None else self.stacks.here()


def _mark_unless_ours(original: Any, args: Any, kwargs: Any) -> None:
    """Dynamo skips a frame that computes nothing, unless it asks whether it is being compiled, as our hooks do."""
    if not args[0].f_globals.get("__name__", "").startswith("gradsan.probe."):
        original(*args, **kwargs)


def _watched(compiled: Any, plan: Plan) -> Any:
    def run(*args: Any) -> Any:
        try:
            return compiled(*args) if Compiler.current is None else Compiler.current.run_graph(compiled, plan, args)
        except BaseException as error:
            drop_own_frames(error)
            raise

    return run
