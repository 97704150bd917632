"""The page, in a browser."""

import json
import subprocess
import sys

import pytest

from gradsan.findings.storage import read_report
from gradsan.render.html import page

pytestmark = pytest.mark.slow


def test_minimal_report_needs_no_torch_and_follows_the_colour_scheme(visit, tmp_path):
    finding = {"rule": "graph-freed", "severity": "error", "message": "twice", "cause": {"file": "a.py", "line": 13}}
    path = tmp_path / "report.json"
    path.write_text(json.dumps({"format": 1, "findings": [finding]}))
    program = "import sys, gradsan.render.html; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
    tab = visit(page(read_report(path)))
    assert tab.inner_text("h2") == "error[graph-freed] twice"
    assert tab.inner_text("article .place") == "a.py:13"
    for scheme, colour in {"light": "rgb(246, 248, 250)", "dark": "rgb(13, 17, 23)"}.items():
        tab.emulate_media(color_scheme=scheme)
        assert tab.evaluate("getComputedStyle(document.body).backgroundColor") == colour
