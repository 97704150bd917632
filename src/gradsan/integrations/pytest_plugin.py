"""`pytest --gradsan`. pytest loads this file in every run, so it imports nothing more until it is asked to."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from gradsan.api import Watch


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("gradsan").addoption(
        "--gradsan", action="store_true", help="watch autograd in each test, and fail those with an error or warning"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "gradsan(expect=..., ignore=...): under --gradsan, the rules that must be found, or are not checked"
    )
    if config.getoption("gradsan"):
        from gradsan.integrations.pytest_hooks import Hooks

        config.pluginmanager.register(Hooks(config), "gradsan-hooks")


@pytest.fixture
def gradsan_watch(request: pytest.FixtureRequest) -> Iterator["Watch"]:
    """The watch on this test. Its `findings` are what was found so far."""
    from gradsan.integrations.pytest_hooks import WATCH, settings_of, watch_for

    if WATCH in request.node.stash:
        yield request.node.stash[WATCH]
    else:
        # Without the flag the test may still look, but nothing is held against it.
        with watch_for(request.node, settings_of(request.config)) as watch:
            yield watch
