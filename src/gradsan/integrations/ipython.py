"""`%load_ext gradsan` and the `%gradsan` magic."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

import gradsan
from gradsan.common.errors import InputError
from gradsan.findings.model import Finding
from gradsan.integrations.ipython_cells import follow_cells
from gradsan.render.summary import checked_words, found_words
from gradsan.render.terminal import finding_text

if TYPE_CHECKING:
    from gradsan.api import Watch


class _Extension:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._watch: Watch | None = None
        self._is_on = False
        self._shown: list[Finding] = []
        # Magics such as `%%capture` run a cell inside a cell.
        self._depth = 0
        self._steps = 0

    def install(self) -> None:
        shell = self._shell
        self._on()
        self._unfollow = follow_cells(shell)
        self._show_traceback, shell.showtraceback = shell.showtraceback, self._before_traceback
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)

        def magic(line: str) -> object:
            """`on` starts a new watch, `off` ends it, `report` lists its findings, and `health` draws its training."""
            actions = {"on": self._on, "off": self._off, "report": self._report, "health": self._health}
            action = actions.get(line.partition("#")[0].strip())
            if action is None:
                raise _usage_error(
                    f"use `%gradsan on`, `off`, `report` or `health`; it is {'on' if self._is_on else 'off'} now"
                )
            return action()

        shell.register_magic_function(magic, "line", "gradsan")

    def remove(self) -> None:
        shell = self._shell
        self._off()
        self._unfollow()
        if shell.showtraceback == self._before_traceback:
            shell.showtraceback = self._show_traceback
        shell.events.unregister("pre_run_cell", self._before_cell)
        shell.events.unregister("post_run_cell", self._after_cell)
        shell.magics_manager.magics["line"].pop("gradsan", None)

    def _on(self) -> None:
        if not self._is_on:
            try:
                self._watch = gradsan.watch().__enter__()
            except InputError as error:
                raise _usage_error(f"gradsan: {error}") from None
            self._is_on, self._shown, self._steps = True, [], 0

    def _off(self) -> None:
        if self._watch is not None and self._is_on:
            self._is_on = False
            self._watch.__exit__(None, None, None)
            self._show_news(self._watch)

    def _report(self) -> None:
        assert self._watch is not None
        if monitor := self._watch._watcher.monitor:
            monitor.probe.guard.run(monitor.finish)
        findings, coverage = self._watch.findings, self._watch._collected.coverage
        self._shown = findings
        for finding in findings:
            print(finding_text(finding), end="\n\n")
        print(f"gradsan: {found_words(findings)}; {checked_words(coverage)}")
        if coverage.unseen:
            print(f"gradsan: not seen: {'; '.join(coverage.unseen)}")

    def _health(self) -> object:
        return self._watch and self._watch.health

    def _before_traceback(self, *args: Any, **kwargs: Any) -> Any:
        """The error has ended the cell. `post_run_cell` would come too late to add to what is shown."""
        error = sys.exc_info()[1]
        if self._watch is not None and self._is_on and error is not None:
            self._watch._watcher.uncaught(error)
            notes = "\n".join(map(str, getattr(error, "__notes__", ())))
            self._shown += [finding for finding in self._watch.findings if finding_text(finding).rstrip() in notes]
        return self._show_traceback(*args, **kwargs)

    def _before_cell(self, _: object) -> None:
        self._depth += 1
        if self._depth == 1 and self._watch is not None and (monitor := self._watch._watcher.monitor):
            self._watch._watcher.verdicts.start_afresh()
            monitor.start_afresh()

    def _after_cell(self, _: object) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._depth or self._watch is None or (monitor := self._watch._watcher.monitor) is None:
            return
        self._watch._watcher.verdicts.survived()
        # A cell that trained is judged like a program that ended. Any other may be half of a step.
        if monitor.coverage.steps != self._steps:
            self._steps = monitor.coverage.steps
            monitor.probe.guard.run(monitor.conclude)
        self._show_news(self._watch)

    def _show_news(self, watch: "Watch") -> None:
        news = [finding for finding in watch.findings if finding.severity != "note" and finding not in self._shown]
        self._shown = watch.findings
        if news:
            sys.stdout.flush()
            print("\n\n".join(map(finding_text, news)), file=sys.stderr, flush=True)


def _usage_error(message: str) -> Exception:
    """IPython shows it without a traceback."""
    error: Exception = import_module("IPython.core.error").UsageError(message)
    return error


_loaded: dict[Any, _Extension] = {}


def load(shell: Any) -> None:
    if shell not in _loaded:
        extension = _Extension(shell)
        extension.install()
        _loaded[shell] = extension


def unload(shell: Any) -> None:
    if shell in _loaded:
        _loaded.pop(shell).remove()
