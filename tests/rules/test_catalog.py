"""Each rule's page is true, and docs/rules.md says the same."""

import importlib
import re
import textwrap
from pathlib import Path

import pytest
from forked import run_example, write_program
from rules_page import manual

from gradsan.rules.catalog import RULES


@pytest.mark.parametrize("name", RULES)
def test_the_faulty_example_triggers_the_rule(name, tmp_path):
    outcome = run_example(
        RULES[name], write_program(tmp_path, textwrap.dedent(RULES[name].faulty)), check_functions=True
    )
    assert [finding.rule for finding in outcome.alarms] == [name], outcome.stderr


@pytest.mark.parametrize("name", RULES)
def test_the_repaired_example_is_clean(name, tmp_path):
    outcome = run_example(
        RULES[name], write_program(tmp_path, textwrap.dedent(RULES[name].repaired)), check_functions=True
    )
    assert (outcome.status, outcome.findings) == (0, []), outcome.stderr


def test_the_manual_is_current():
    stored = Path(__file__).parents[2] / "docs" / "rules.md"
    assert stored.read_text() == manual(), "run `make docs`"


def test_each_recipe_that_a_page_points_to_exists():
    names = set(re.findall(r"`gradsan\.recipes\.(\w+)`", manual()))
    assert len(names) == 5
    assert all(hasattr(importlib.import_module("gradsan.recipes"), name) for name in names)
