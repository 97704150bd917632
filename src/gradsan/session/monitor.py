"""Wires probe, history and rules together. A process has one monitor, shared by all its watchers."""

import sys
import threading
import time
from collections import deque
from operator import methodcaller
from typing import Any, Protocol

import torch

from gradsan.common import debug
from gradsan.findings.health_log import Sample
from gradsan.findings.model import Coverage, Finding
from gradsan.findings.traces import Trace
from gradsan.history.events import StepEnded, Update
from gradsan.history.failures import Failure
from gradsan.history.log import History
from gradsan.history.values import Backward
from gradsan.probe import private_distributed
from gradsan.probe.core import SENSOR_PACKAGE, Probe
from gradsan.probe.python.tracebacks import chain_of, drop_detours
from gradsan.probe.read.leaves import LiveLeaves
from gradsan.probe.record.failures import Failures
from gradsan.probe.state.names import Names
from gradsan.probe.state.threads import Threads
from gradsan.rules import catalog
from gradsan.rules.base import Context, Rule
from gradsan.rules.detectors import Detectors
from gradsan.session.schedule import WINDOW, Schedule
from gradsan.session.verdicts import Token, Verdicts, key_of, token_of
from gradsan.settings import Settings
from gradsan.torchfacts.errors import ErrorKind

_COVERAGE_SECONDS = 1.0
_EARLY_PASSES = 20


class Subscriber(Protocol):
    verdicts: Verdicts
    # Whether its traces reach someone who can compare them with other ranks'.
    is_supervised: bool

    def shared(self, trace: Trace) -> None: ...

    def measured(self, sample: Sample) -> None: ...

    def explained(self, error: BaseException, findings: list[Finding]) -> None: ...

    def established(self, finding: Finding) -> None: ...

    def stepped(self, steps: int) -> None: ...


class Monitor:
    def __init__(self, settings: Settings) -> None:
        self.subscribers: list[Subscriber] = []
        self.history = History()
        self.probe = Probe(self.history, self, settings)
        self.coverage = Coverage()
        self._schedule = Schedule(settings)
        self._is_sampling = not settings.every_step
        self._threads, self._tier = self.probe.part(Threads), self.probe.tier
        names, live = self.probe.part(Names), self.probe.part(LiveLeaves)
        self._context = Context(self.history, names, live, self._report, self._withdraw, self._share)
        self.detectors = Detectors(self._context, self.broke)
        self._needed: set[str] = set()
        self._explained: deque[Token] = deque(maxlen=32)
        self._covered_at = 0.0
        self._has_raised = False
        self._lock = threading.RLock()

    def subscribe(self, subscriber: Subscriber, settings: Settings) -> None:
        """Start the detectors and sensors that it needs and that do not run yet."""
        self.subscribers.append(subscriber)
        for rule in catalog.needed_for(settings):
            if rule.name not in self._needed and (subscriber.is_supervised or not rule.between_ranks):
                self._needed.add(rule.name)
                if not rule.between_ranks or private_distributed.has_peers():
                    self._start(rule)
                elif private_distributed.groups_module() is not None:
                    self.probe.guard.install("ranks", self._start_with_group, rule)
        if settings.health:
            self.probe.add_sensors("gradients", "health")
        debug.log(f"watching {sys.orig_argv} with PyTorch {torch.__version__}, {settings}")

    def _start(self, rule: Rule) -> None:
        if rule.detector:
            self.detectors.add(rule.name, rule.detector)
        self.probe.add_sensors(*rule.sensors)

    def _start_with_group(self, rule: Rule) -> None:
        """A process without peers pays nothing for the rule."""

        def regroup(original: Any, args: Any, kwargs: Any) -> None:
            original(*args, **kwargs)
            if args and args[0] is not None and args[0].size() > 1:
                self.probe.guard.run(self._start, rule)

        self.probe.patches.intercept(private_distributed.groups_module(), private_distributed.GROUP_CHANGE, regroup)

    def _share(self, trace: Trace) -> None:
        for subscriber in self.subscribers:
            subscriber.shared(trace)

    def measured(self, sample: Sample) -> None:
        with self._lock:
            for subscriber in self.subscribers:
                subscriber.measured(sample)

    def concerns(self, error: BaseException, *, in_backward: bool = False) -> bool:
        said = f"{type(error).__name__} {error.args[:1]}"
        if not isinstance(error, Exception) or ErrorKind.OUTSIDE_AUTOGRAD.search(said) or ErrorKind.SIGNAL.search(said):
            return False
        return in_backward or (bool(error.args) and catalog.is_autograd_error(error.args[0]))

    def failed(self, error: BaseException, failure: Failure) -> None:
        with self._lock:
            token = token_of(error)
            self._explained.append(token)
            self._has_raised = True
            if failure.backward is not None:
                self.coverage.backward_passes += 1
                self.coverage.checked_closely += failure.backward.is_close
            findings = catalog.explain(failure, self._context, self._needed, self.broke)
            debug.log(f"{failure.type_name} {[kind.name for kind in failure.kinds]} is {list(map(key_of, findings))}")
            for finding in findings:
                self._offer_confirmation(finding)
            for subscriber in self.subscribers:
                shown = subscriber.verdicts.raised(token, findings, map(token_of, list(chain_of(error))[1:]))
                subscriber.explained(error, shown)
            self.publish_coverage()

    def uncaught(self, error: BaseException, subscriber: Subscriber) -> None:
        """An exception has left the code that `subscriber` watches."""
        drop_detours(error)
        self.history.has_crashed = True
        chain = list(chain_of(error))
        if not any(token_of(link) in self._explained for link in chain):
            for link in chain:
                self.probe.guard.run(self.probe.part(Failures).uncaught, link)
        subscriber.verdicts.fatal(map(token_of, chain))
        subscriber.verdicts.survived()

    def backward_ended(self, backward: Backward) -> None:
        if backward.outer is not None:
            return
        with self._lock:
            self.coverage.backward_passes += 1
            self.coverage.checked_closely += backward.is_close
            if self._has_raised:
                self._went_on()
            if backward.is_close:
                self.detectors.feed(backward)
            if not self.history.optimizers:
                self._end_step()
            is_early = self.coverage.backward_passes <= _EARLY_PASSES
            if is_early or time.monotonic() > self._covered_at + _COVERAGE_SECONDS:
                self.publish_coverage()

    def updated(self, update: Update, *, is_step: bool) -> None:
        with self._lock:
            if self._has_raised:
                self._went_on()
            if update.groups:
                self.detectors.feed(update)
            if is_step:
                self._end_step()

    def emit(self, *records: object) -> None:
        with self._lock:
            for record in records:
                self.detectors.feed(record)

    def _offer_confirmation(self, finding: Finding) -> None:
        places = (finding.cause, *(event.place for event in finding.events))
        is_partial = any(place.inferred for place in places) or finding.severity == "error"
        if is_partial and not self._tier.has_seen_whole_step and finding.watch_steps is None:
            step = self.history.step
            finding.watch_steps = f"{max(step - WINDOW, 0)}:{step}"

    def look_closer(self, *, is_new_graph: bool = False, is_new_signature: bool = False) -> bool:
        with self._lock:
            news = "graph" if is_new_graph else "signature" if is_new_signature else None
            if not self._tier.is_close and (self._threads.are_several or self._schedule.opens(self.history.step, news)):
                self._resume(is_midway=True)
            return self._tier.is_close

    def _resume(self, *, is_midway: bool) -> None:
        self.detectors.tell_all(methodcaller("resumed"))
        self.probe.watch_closely(is_midway=is_midway)

    def _report(self, finding: Finding) -> None:
        self._offer_confirmation(finding)
        self.probe.sensors.verdict_changed()
        for subscriber in self.subscribers:
            if subscriber.verdicts.report(finding):
                subscriber.established(finding)

    def _withdraw(self, finding: Finding) -> None:
        self.probe.sensors.verdict_changed()
        for subscriber in self.subscribers:
            subscriber.verdicts.withdraw(finding)

    def _went_on(self) -> None:
        self._has_raised = False
        for subscriber in self.subscribers:
            if subscriber.verdicts.has_unsettled:
                subscriber.verdicts.survived()

    def _end_step(self) -> None:
        history, probe, was_close = self.history, self.probe, self._tier.is_close
        is_suspicious = False
        if was_close:
            self.detectors.feed(StepEnded(history.step, history.calls_of_step()))
            is_suspicious = self._is_sampling and (probe.sensors.is_suspicious or self.detectors.need_close_step())
        history.step += 1
        if was_close:
            history.turn_page()
            probe.sensors.step_ended()
            self._schedule.count_records(history.step, history.tick())
        if not (self._threads.are_several or self._schedule.is_close(history.step, is_suspicious=is_suspicious)):
            if not probe.light.is_installed:
                probe.watch_lightly()
        elif not was_close:
            self._resume(is_midway=False)
        self.coverage.steps += 1
        for subscriber in self.subscribers:
            subscriber.stepped(self.coverage.steps)

    def unseen(self, what: str) -> None:
        if what not in self.coverage.unseen:
            debug.log(f"not seen: {what}")
            self.coverage.unseen.append(what)

    def broke(self, part: str, fault: Exception, module: str = "") -> None:
        debug.swallow(part, fault)
        for rule in catalog.RULES.values():
            # Half of a sensor's evidence could make a correct program look guilty.
            if module.removeprefix(SENSOR_PACKAGE) in rule.sensors:
                self.detectors.remove(rule.name)
                self.unseen(f"the rule {rule.name} (it needs a part that was switched off)")
        what = f"{part} (switched off by an internal error)"
        if what not in self.coverage.unseen:
            self.unseen(what)
            reason = " ".join(f"{type(fault).__name__}: {fault}".split())[:200]
            print(f"gradsan: switched off one part, {part}, after an internal error ({reason})", file=sys.stderr)

    def publish_coverage(self) -> None:
        self._covered_at = time.monotonic()
        for subscriber in self.subscribers:
            subscriber.verdicts.cover(self.coverage)

    def start_afresh(self) -> None:
        """A notebook cell begins, and is watched like the start of a program."""
        with self._lock:
            self._explained.clear()
            self.history.has_crashed = False
            self._schedule.start_afresh(self.history.step)
            if not self._tier.is_close and self._schedule.is_close(self.history.step):
                self._resume(is_midway=False)

    def conclude(self) -> None:
        """Report what the evidence so far supports."""
        self.probe.guard.run(self.probe.sensors.weights_updated if self._tier.is_close else self.probe.sensors.catch_up)
        self.probe.guard.run(self.probe.sensors.concluding)
        with self._lock:
            self.detectors.finish()

    def finish(self) -> None:
        self.conclude()
        with self._lock:
            if not any(subscriber.verdicts.has_alarms for subscriber in self.subscribers):
                self.detectors.tell_all(methodcaller("remark"))
        self.publish_coverage()

    def after_fork(self) -> None:
        """Start anew in a forked child. The parent reports what happened so far, and may have held the lock."""
        self.coverage = Coverage()
        self.detectors.start_again()
        self._lock = threading.RLock()
