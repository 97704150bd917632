"""The page, in a browser."""

import json
import subprocess
import sys
from functools import cache

import pytest
from projects import Project
from sample_reports import busy_report

from gradsan.findings.model import Place, Silenced
from gradsan.findings.report import Crash
from gradsan.findings.runs import Checks, Run
from gradsan.findings.storage import read_report
from gradsan.render.html import page

pytestmark = pytest.mark.slow

GREEN, RED = "rgb(26, 127, 55)", "rgb(198, 40, 40)"
SHAPE_ERROR = "layer(torch.ones(2, 5))"


def test_minimal_report_needs_no_torch(visit, tmp_path):
    finding = {"rule": "graph-freed", "severity": "error", "message": "twice", "cause": {"file": "a.py", "line": 13}}
    path = tmp_path / "report.json"
    path.write_text(json.dumps({"format": 1, "findings": [finding]}))
    program = "import sys, gradsan.render.html; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
    tab = visit(page(read_report(path)))
    assert tab.inner_text("h2") == "error[graph-freed] twice"
    assert tab.inner_text("article .place") == "a.py:13"
    assert tab.inner_text(".account") == "The report does not record how the program ended."


def test_the_page_follows_the_colour_scheme(visit, browser):
    if browser.browser_type.name != "chromium":
        pytest.skip("Playwright cannot set the colour scheme of a stock Firefox")
    tab = visit(page(busy_report()))
    for scheme, colour in {"light": "rgb(246, 248, 250)", "dark": "rgb(13, 17, 23)"}.items():
        tab.emulate_media(color_scheme=scheme)
        assert style(tab, "body", "backgroundColor") == colour


def style(tab, selector, name):
    return tab.locator(selector).evaluate(f"element => getComputedStyle(element).{name}")


def point_at(tab, selector):
    """Move the pointer there and click, as a hand would."""
    target = tab.locator(selector)
    target.scroll_into_view_if_needed()
    box = target.bounding_box()
    tab.mouse.move(box["x"] + 10, box["y"] + box["height"] / 2, steps=4)
    tab.mouse.down()
    tab.mouse.up()


TRAINS = """\
import sys, torch
layer = torch.nn.Linear(4, 1)
for step in range(3):
    h = layer(torch.ones(2, 4)).exp()
    h.data.mul_(2)  # gradsan: ignore[hidden-write]
    h.sum().backward()
"""


@pytest.fixture(scope="module")
def page_of(tmp_path_factory):
    """The page of a real run that ends in that line, rendered from its stored report. Each is run once."""

    @cache
    def page_of(ending):
        project = Project(tmp_path_factory.mktemp("run"))
        project.write("train.py", TRAINS + ending)
        project.run("--ignore", "graph-leak", "train.py")
        project.gradsan("report", "--html", "report.html", "report.json")
        return (project.folder / "report.html").read_text()

    return page_of


@pytest.mark.parametrize(
    ("ending", "headline", "colour"),
    [
        ("", "No findings", GREEN),
        ("sys.exit(3)", "The program failed with exit status 3", RED),
        (SHAPE_ERROR, "The program failed with RuntimeError", RED),
    ],
)
def test_the_top_says_what_ran_and_how_it_ended(visit, page_of, ending, headline, colour):
    tab = visit(page_of(ending))
    assert (tab.inner_text("h1"), style(tab, "h1", "color")) == (headline, colour)
    assert tab.title() == f"train.py · {headline} · gradsan"
    assert tab.inner_text(".command code").endswith(" train.py")
    assert tab.locator("header").bounding_box()["height"] < (300 if ending == SHAPE_ERROR else 180)


def test_a_crash_shows_its_message_and_the_users_line(visit, page_of):
    tab = visit(page_of(SHAPE_ERROR))
    assert tab.inner_text(".crash > p >> nth=0").startswith("RuntimeError: mat1 and mat2 shapes cannot be multiplied")
    assert (tab.inner_text(".crash .place"), tab.inner_text(".crash mark")) == ("train.py:7:1", SHAPE_ERROR)


def test_the_facts_unfold_by_key_and_by_pointer(visit, page_of):
    tab = visit(page_of(""))
    assert "the first 48 steps" not in tab.inner_text("header")
    for key, words in (("Enter", "the first 48 steps"), ("Space", "On: saved-tensor-modified, graph-freed")):
        tab.keyboard.press("Tab")
        tab.keyboard.press(key)
        assert words in tab.inner_text("header")
    assert "graph-leak; 1 finding silenced" in tab.inner_text("header")
    point_at(tab, "summary:has-text('Ignored')")
    assert "train.py:5 silences hidden-write" in tab.inner_text("header")


def test_a_link_marks_its_card_and_works_on_the_next_runs_page(visit):
    tab = visit(page(busy_report()))
    assert tab.locator(":target").count() == 0
    point_at(tab, "nav a:has-text('not-optimized')")
    assert "not-optimized" in tab.inner_text(":target h2")
    assert (style(tab, ":target", "outlineStyle"), style(tab, "article >> nth=0", "outlineStyle")) == ("solid", "none")
    # An excerpt that scrolls is a tab stop too.
    for _ in range(12):
        tab.keyboard.press("Tab")
        if tab.locator("article:last-of-type .link:focus").count():
            break
    tab.keyboard.press("Enter")
    assert "stale-gradient" in tab.inner_text("article:last-of-type:target h2")

    link, later = tab.evaluate("location.href"), busy_report(line=70)
    del later.findings[0]
    tab.goto("about:blank")
    visit(page(later)).goto(link)
    assert "stale-gradient" in tab.inner_text(":target h2")
    assert 0 <= tab.locator(":target").bounding_box()["y"] < tab.viewport_size["height"]


def test_known_findings_are_marked_and_a_missing_graph_is_explained(visit):
    tab = visit(page(busy_report()))
    for part in ("nav", "article"):
        assert tab.locator(f"{part} .tag").all_inner_texts() == ["new", "in the baseline", "in the baseline"]
    assert "1 new, 2 known from main.json" in tab.inner_text("header")
    assert "Not seen compiled regions" in tab.inner_text("header")
    assert tab.locator(".no-graph:visible", has_text="No graph: none is drawn for this kind of fault").count() == 3


@pytest.mark.parametrize("width", [390, 920])
def test_a_narrow_screen_keeps_names_readable_and_does_not_scroll_sideways(visit, width):
    tab = visit(page(busy_report()))
    tab.set_viewport_size({"width": width, "height": 800})
    for index in range(tab.locator("summary").count()):
        point_at(tab, f"summary >> nth={index}")
    assert "the last line" in tab.inner_text("header")
    for name in tab.locator("nav .file").all():
        assert name.bounding_box()["width"] > 200
        assert name.bounding_box()["height"] < 45
    assert tab.evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth") == 0


def test_markup_in_what_the_top_shows_stays_text(visit):
    text, report = "</title><img src=x onerror=alert(1)>.py", busy_report()
    report.command, report.baselines, report.hidden_rules = [text], [text], [text]
    report.runs = [Run([text], checks=Checks([text + "2"], [text], {text: text}))] * 2
    report.coverage.unseen, report.coverage.silenced = [text], [Silenced(text, text, text, 1)]
    report.processes[0].crash = Crash(text, False, f"{text}\n\udc80", Place(text, 1, function=text, source=(text,)))
    tab = visit(page(report))
    assert (tab.locator("img").count(), tab.inner_text(".crash mark")) == (0, text)
    assert text in tab.title()
