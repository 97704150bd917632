"""The page's main interactions in WebKit. Playwright drives only its own build of that, so this uses WebDriver."""

import os
import shutil
import subprocess

import pytest
from sample_reports import busy_report

from gradsan.findings.graph import Edge, GraphData, GraphNode
from gradsan.render.html import page

pytestmark = pytest.mark.slow

CSS = "css selector"


@pytest.fixture
def display():
    """WebKitGTK has no headless mode."""
    if not (shutil.which("WebKitWebDriver") and shutil.which("Xvfb")):
        pytest.skip("WebKitWebDriver or Xvfb is not on PATH")
    with subprocess.Popen(["Xvfb", "-displayfd", "1", "-nolisten", "tcp"], stdout=subprocess.PIPE, text=True) as server:
        yield f":{server.stdout.readline().strip()}"
        server.terminate()


@pytest.fixture
def webkit(display):
    from selenium import webdriver

    service = webdriver.WebKitGTKService(shutil.which("WebKitWebDriver"), env={**os.environ, "DISPLAY": display})
    with webdriver.WebKitGTK(service=service) as driver:
        driver.implicitly_wait(30)
        yield driver


def test_keys_pointer_graph_and_a_narrow_screen(webkit, tmp_path):
    from selenium.webdriver import ActionChains, Keys

    report = busy_report()
    report.findings[0].graph = GraphData([GraphNode("First"), GraphNode("Second", fault="here")], [Edge(0, 1)])
    (tmp_path / "page.html").write_text(page(report), "utf-8")
    webkit.get((tmp_path / "page.html").as_uri())

    def find(selector):
        return webkit.find_element(CSS, selector)

    ActionChains(webkit).click(find(".facts summary")).send_keys(Keys.TAB, Keys.ENTER).perform()
    assert len(webkit.find_elements(CSS, ".facts details[open]")) == 2
    find("nav a").click()
    assert "graph-leak" in find(":target h2").text
    assert find(":target").value_of_css_property("outline-style") == "solid"
    assert "Second" in find(".box.broken").get_property("textContent")

    # Its window cannot be as narrow as a phone.
    (tmp_path / "phone.html").write_text('<iframe src="page.html" width="390" height="700"></iframe>')
    webkit.get((tmp_path / "phone.html").as_uri())
    webkit.switch_to.frame(0)
    assert find("nav .file").rect["width"] > 200
    assert webkit.execute_script("return document.documentElement.scrollWidth <= innerWidth")
