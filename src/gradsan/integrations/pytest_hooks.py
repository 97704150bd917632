"""Watches each test from its set-up to the end of its body, and fails it for what is found."""

from collections.abc import Generator
from dataclasses import replace
from typing import TYPE_CHECKING

import pytest

# Before the tests are collected: a file that changes after this import is not quoted.
import gradsan.source.files  # noqa: F401
from gradsan.common import debug
from gradsan.common.errors import InputError
from gradsan.config import check_rules, load_config
from gradsan.render.terminal import finding_text
from gradsan.settings import Settings

if TYPE_CHECKING:
    from gradsan.api import Watch

WATCH = pytest.StashKey["Watch"]()
_EXPLANATION = pytest.StashKey[str]()


def settings_of(config: pytest.Config) -> Settings:
    try:
        debug.start()
        return replace(load_config(config.rootpath).settings(), steps=None, every_step=True)
    except InputError as error:
        raise pytest.UsageError(f"gradsan: {error}") from None


def watch_for(item: pytest.Item, settings: Settings) -> "Watch":
    expected, ignored = _marked(item, "expect"), _marked(item, "ignore")
    # What a test expects is checked, even if the project turns it off.
    select = settings.select + expected if settings.select else ()
    ignore = tuple(rule for rule in settings.ignore + ignored if rule not in expected)

    import torch  # noqa: F401  Under `gradsan run`, this import loads the watcher.

    from gradsan.api import Watch

    # `pytest.raises(match=...)` also searches an exception's notes.
    return Watch(replace(settings, select=select, ignore=ignore), annotates=False)


def _marked(item: pytest.Item, keyword: str) -> tuple[str, ...]:
    """The rules that the markers of a test, its class and its module give for `keyword`."""
    rules: list[str] = []
    try:
        for marker in item.iter_markers("gradsan"):
            if marker.args or not marker.kwargs.keys() <= {"expect", "ignore"}:
                raise InputError('it takes only `expect="rule"` and `ignore="rule"`')
            given = marker.kwargs.get(keyword, ())
            names = given if isinstance(given, list | tuple | set | frozenset) else [given]
            if not all(isinstance(name, str) for name in names):
                raise InputError(f"`{keyword}` must be a rule's name or a list of them, not {given!r}")
            rules += names
        check_rules(rules)
    except InputError as error:
        raise pytest.fail.Exception(f"@pytest.mark.gradsan: {error}", pytrace=False) from None
    return tuple(dict.fromkeys(rules))


class Hooks:
    def __init__(self, config: pytest.Config) -> None:
        self._settings = settings_of(config)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        try:
            item.stash[WATCH] = watch_for(item, self._settings).__enter__()
        except pytest.fail.Exception:
            # The other plugins tear down what they set up, so they must run all the same.
            yield
            raise
        try:
            return (yield)
        except BaseException as error:
            item.stash[_EXPLANATION] = _end(item, error)
            raise

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        try:
            yield
        except BaseException as error:
            item.stash[_EXPLANATION] = _end(item, error)
            raise
        # A `unittest.TestCase` hands its failure to pytest instead of raising it.
        if failures := getattr(item, "_excinfo", None):
            item.stash[_EXPLANATION] = _end(item, failures[0].value)
        elif complaint := _end(item, None, has_passed=True):
            pytest.fail(complaint, pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None]:
        # Under `--setup-only` there was no call.
        _end(item, None)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        explanation, item.stash[_EXPLANATION] = item.stash.get(_EXPLANATION, ""), ""
        if explanation and report.failed:
            if add_section := getattr(report.longrepr, "addsection", None):
                add_section("gradsan", explanation)
            else:
                report.sections.append(("gradsan", explanation))
        return report


def _end(item: pytest.Item, error: BaseException | None, *, has_passed: bool = False) -> str:
    """Stop watching. Returns what is to be said against the test, if anything."""
    watch = item.stash.get(WATCH, None)
    if watch is None:
        return ""
    del item.stash[WATCH]
    watch.__exit__(type(error) if error else None, error, None)
    # A test that fails anyway gets every hint.
    expected = _marked(item, "expect") if has_passed else ()
    shown = [f for f in watch.findings if f.rule not in expected and (f.severity != "note" or not has_passed)]
    found = {finding.rule for finding in watch.findings} | watch._watcher.rules_raised
    missing = [f"gradsan: expected {rule}, which was not found" for rule in expected if rule not in found]
    return "\n\n".join([*map(finding_text, shown), *missing])
