"""docs/first-run.md shows what the commands print."""

import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "first-run.md").read_text()


@pytest.mark.slow
def test_the_walk_through(project):
    project.write("train.py", re.search(r"(?s)```python\n(.*?)```", PAGE)[1])
    sessions = re.findall(r"(?s)```console\n\$ gradsan (.*?)\n(.*?)```", PAGE)
    assert len(sessions) == 3
    for command, shown in sessions:
        done = project.gradsan(*command.split())
        assert shown in done.stdout + done.stderr
