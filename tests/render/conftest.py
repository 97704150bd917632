"""A real browser for the pages."""

import shutil

import pytest

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def visit(browser, tmp_path):
    """Every test also checks that the page asked for nothing and logged no error."""
    tab, path, requests, errors = browser.new_page(), tmp_path / "page.html", [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("pageerror", errors.append)
    tab.on("console", lambda message: message.type == "error" and errors.append(message.text))

    def visit(content):
        path.write_text(content, "utf-8") if isinstance(content, str) else content.save(path)
        tab.goto(path.as_uri())
        return tab

    yield visit
    tab.close()
    assert (requests, errors) == ([path.as_uri()], [])
