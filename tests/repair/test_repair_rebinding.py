"""The edit for `h = h.detach()` deletes the statement, wherever it is shown."""

import json

import pytest
from forked import write_program
from forked_fix import fix

PROGRAM = """
    import torch
    from torch import nn

    first, second, head = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 1)
    optimizer = torch.optim.SGD(nn.ModuleList([first, second, head]).parameters(), lr=0.1)
    for step in range(12):
        optimizer.zero_grad()
        h, k = first(torch.randn(4, 2)), second(torch.randn(4, 2))
        {cut}
        head(h + k).square().mean().backward()
        optimizer.step()
"""


def test_every_report_shows_a_deletion(project):
    project.write("train.py", PROGRAM.format(cut="h = h.detach()"))
    done = project.gradsan("run", "--html", "r.html", "--sarif", "r.sarif", "train.py")
    assert " - " in done.stderr and "h = h\n" not in done.stderr
    page = (project.folder / "r.html").read_text("utf-8")
    assert "h = h.detach()</del>" in page and "<ins" not in page
    [result] = json.loads((project.folder / "r.sarif").read_text())["runs"][0]["results"]
    [replacement] = result["fixes"][0]["artifactChanges"][0]["replacements"]
    assert replacement["insertedContent"]["text"] == ""


@pytest.mark.parametrize("cut", ["h = h.data", "h, k = h.detach(), k.detach()"])
def test_fix_checks_the_deletion(tmp_path, cut):
    outcome, _ = fix(write_program(tmp_path, PROGRAM.format(cut=cut)))
    assert [verdict.status for verdict in outcome.repairs] == ["checked"]
    assert [change.new for change in outcome.repairs[-1].remedy.changes] == [()]
