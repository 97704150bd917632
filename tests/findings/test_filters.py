"""`select`, `ignore` and ignore comments."""

from unittest.mock import Mock

import pytest

from gradsan.findings.model import Event, Finding, Place
from gradsan.session.verdicts import Verdicts
from gradsan.settings import Settings


def is_silenced(finding, settings):
    return not Verdicts(settings, Mock()).report(finding)


@pytest.mark.parametrize(
    ("source", "silenced"),
    [
        ("h += x  # gradsan: ignore", True),
        ("h += x  #gradsan:ignore[mine]", True),
        ("h += x  # noqa  # gradsan: ignore[other, mine] it's deliberate", True),
        ("    f(a,\n  b), g(  # gradsan: ignore[mine]", True),
        ("h += x['#']  # gradsan: ignore", True),
        ("h += x  # gradsan: ignore[other]", False),
        ("h += x  # gradsan: ignore [mine-too]", False),
        ("h += x  # gradsan: ignore[other", False),
        ("h += x  # gradsan: ignored this", False),
        ("h += x['\\' # gradsan: ignore']", False),
        ('h += f("""\n# gradsan: ignore\n""")', False),
    ],
)
def test_comment_at_any_place(source, silenced):
    marked, bare = Place("a.py", 1, source=tuple(source.split("\n"))), Place("a.py", 9)
    assert is_silenced(Finding("mine", "error", "", marked), Settings()) == silenced
    assert is_silenced(Finding("mine", "error", "", bare, [Event(marked, "")]), Settings()) == silenced


@pytest.mark.parametrize(
    ("select", "ignore", "silenced"),
    [((), (), False), (("mine",), (), False), (("other",), (), True), (("mine",), ("mine",), True)],
)
def test_select_and_ignore(select, ignore, silenced):
    finding = Finding("mine", "error", "", Place("a.py", 1))
    assert is_silenced(finding, Settings(select=select, ignore=ignore)) == silenced
