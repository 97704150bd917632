"""Wires probe, history and rules together. A process has one monitor, shared by all its watchers."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from gradsan.findings.model import Coverage, Finding
from gradsan.history.events import Backward, StepEnded, Update
from gradsan.history.failures import Failure
from gradsan.history.log import History
from gradsan.probe.core import Probe
from gradsan.probe.python.tracebacks import chain_of, drop_detours
from gradsan.rules import catalog
from gradsan.rules.base import Context, Tracker
from gradsan.session.schedule import WINDOW, Schedule
from gradsan.session.verdicts import Token, Verdicts, token_of
from gradsan.settings import Settings
from gradsan.torchfacts.errors import ErrorKind

_COVERAGE_SECONDS = 1.0
_EARLY_PASSES = 20


class Subscriber(Protocol):
    verdicts: Verdicts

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
        self._context = Context(self.history, self.probe.names, self.probe.gradients, self._report, self._withdraw)
        self._kinds: dict[str, Callable[[Context], Tracker]] = {}
        self._trackers: dict[str, Tracker] = {}
        # The methods to call, by hook or by type of event.
        self._listeners: dict[object, list[tuple[str, Callable[..., None]]]] = {}
        for name, rule in catalog.RULES.items():
            if rule.tracker:
                self.follow(name, rule.tracker)
        self._explained: deque[Token] = deque(maxlen=32)
        self._covered_at = 0.0
        self._has_raised = False
        self._lock = threading.RLock()

    def follow(self, name: str, kind: Callable[[Context], Tracker]) -> None:
        """Add a tracker that belongs to no rule."""
        self._kinds[name] = kind
        self._trackers[name] = kind(self._context)
        self._listeners = {}

    def concerns(self, error: BaseException, *, in_backward: bool = False) -> bool:
        if not isinstance(error, Exception) or ErrorKind.OUTSIDE_AUTOGRAD.search(
            f"{type(error).__name__} {error.args[:1]}"
        ):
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
            findings = catalog.explain(failure, self._context, self.broke)
            for finding in findings:
                self._offer_confirmation(finding)
            for subscriber in self.subscribers:
                shown = subscriber.verdicts.raised(token, findings, map(token_of, list(chain_of(error))[1:]))
                subscriber.explained(error, shown)
            self.publish_coverage()

    def uncaught(self, error: BaseException, subscriber: Subscriber) -> None:
        """An exception has left the code that `subscriber` watches."""
        drop_detours(error)
        chain = list(chain_of(error))
        if not any(token_of(link) in self._explained for link in chain):
            for link in chain:
                self.probe.guarded(self.probe.failures.uncaught, link)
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
                self._tell("backward_ended", backward)
            if not self.probe.optimizers.any_made:
                self._end_step()
            if (
                self.coverage.backward_passes <= _EARLY_PASSES
                or time.monotonic() > self._covered_at + _COVERAGE_SECONDS
            ):
                self.publish_coverage()

    def updated(self, update: Update, *, is_step: bool) -> None:
        with self._lock:
            if self._has_raised:
                self._went_on()
            if is_step:
                self._end_step()

    def observed(self, event: object) -> None:
        with self._lock:
            self._tell("observed", event)

    def _tell(self, hook: str, *args: object) -> None:
        topic = type(args[0]) if hook == "observed" else hook
        if topic not in self._listeners:
            self._listeners[topic] = [
                (name, getattr(tracker, hook))
                for name, tracker in self._trackers.items()
                if (topic in tracker.events if hook == "observed" else hook in vars(type(tracker)))
            ]
        for name, listener in self._listeners[topic]:
            try:
                listener(*args)
            except RecursionError:
                pass
            except Exception as fault:
                self._trackers.pop(name, None)
                self._listeners = {}
                self.broke(f"the rule {name}", fault)

    def _offer_confirmation(self, finding: Finding) -> None:
        places = (finding.cause, *(event.place for event in finding.events))
        is_partial = any(place.inferred for place in places) or finding.severity == "error"
        if is_partial and not self.probe.has_seen_whole_step and finding.watch_steps is None:
            step = self.history.step
            finding.watch_steps = f"{max(step - WINDOW, 0)}:{step}"

    def saw_news(self, *, is_shape: bool = False) -> bool:
        with self._lock:
            opens = self._schedule.opens_for_shape if is_shape else self._schedule.opens_for_news
            if not self.probe.is_close and (self.probe.threads.are_several or opens(self.history.step)):
                self._resume(is_midway=True)
            return self.probe.is_close

    def _resume(self, *, is_midway: bool) -> None:
        self._tell("resumed")
        self.probe.watch_closely(is_midway=is_midway)

    def _report(self, finding: Finding) -> None:
        self._offer_confirmation(finding)
        for subscriber in self.subscribers:
            if subscriber.verdicts.report(finding):
                subscriber.established(finding)

    def _withdraw(self, finding: Finding) -> None:
        for subscriber in self.subscribers:
            subscriber.verdicts.withdraw(finding)

    def _went_on(self) -> None:
        self._has_raised = False
        for subscriber in self.subscribers:
            if subscriber.verdicts.has_unsettled:
                subscriber.verdicts.survived()

    def _end_step(self) -> None:
        history, probe = self.history, self.probe
        is_suspicious = False
        if probe.is_close:
            self._tell("observed", StepEnded(history.step, history.page))
            if not probe.settings.every_step:
                is_suspicious = probe.overwrites.is_suspicious or any(t.is_suspicious for t in self._trackers.values())
        history.step += 1
        if probe.is_close:
            history.turn_page()
            probe.overwrites.forget()
        if not (probe.threads.are_several or self._schedule.is_close(history.step, is_suspicious=is_suspicious)):
            if not probe.light.is_installed:
                probe.watch_lightly()
        elif not probe.is_close:
            self._resume(is_midway=False)
        self.coverage.steps += 1
        for subscriber in self.subscribers:
            subscriber.stepped(self.coverage.steps)

    def unseen(self, what: str) -> None:
        if what not in self.coverage.unseen:
            self.coverage.unseen.append(what)

    def broke(self, part: str, fault: Exception) -> None:
        if os.environ.get("GRADSAN_STRICT") == "1":
            raise fault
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
            self._schedule.start_afresh(self.history.step)
            if not self.probe.is_close and self._schedule.is_close(self.history.step):
                self._resume(is_midway=False)

    def conclude(self) -> None:
        """Report what the evidence so far supports."""
        self.probe.guarded(self.probe.finiteness.settle)
        if not self.probe.is_close:
            self.probe.guarded(self.probe.gradients.catch_up)
            self.probe.guarded(self.probe.finiteness.catch_up)
        with self._lock:
            self._tell("finish")

    def finish(self) -> None:
        self.conclude()
        with self._lock:
            if not any(subscriber.verdicts.has_alarms for subscriber in self.subscribers):
                self._tell("remark")
        self.publish_coverage()

    def after_fork(self) -> None:
        """The parent reports what happened so far, and may have held the lock."""
        self.coverage = Coverage()
        self._trackers = {name: self._kinds[name](self._context) for name in self._trackers}
        self._listeners = {}
        self._lock = threading.RLock()
