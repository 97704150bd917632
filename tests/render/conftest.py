"""Real browsers for the pages. A test that takes `visit` runs in each engine that is on PATH."""

import shutil

import pytest

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
# For each engine: its programs, and how to launch one. A stock Firefox speaks only WebDriver BiDi.
ENGINES = {
    "chromium": (["chromium", "chromium-browser", "google-chrome"], {"args": QUIET}),
    "firefox": (
        ["firefox-esr", "firefox"],
        {"channel": "moz-firefox", "firefox_user_prefs": {"network.dns.disabled": True}},
    ),
}


@pytest.fixture(scope="module", params=ENGINES)
def browser(request):
    from playwright.sync_api import Error, sync_playwright

    names, options = ENGINES[request.param]
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip(f"{request.param} is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright[request.param].launch(executable_path=path, **options)
        try:
            browser.new_page().close()
        except Error as error:
            if "unknown command" not in error.message:
                raise
            pytest.skip(f"this Playwright needs a newer {request.param}; install playwright<1.65")
        yield browser


@pytest.fixture
def visit(browser, tmp_path):
    """Every test also checks that the page asked for nothing and logged no error."""
    tab, path, requests, errors = browser.new_page(), tmp_path / "page.html", [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("pageerror", lambda error: errors.append(error))
    tab.on("console", lambda message: message.type == "error" and errors.append(message.text))

    def visit(content):
        path.write_text(content, "utf-8") if isinstance(content, str) else content.save(path)
        tab.goto(path.as_uri())
        return tab

    yield visit
    tab.close()
    # Firefox reports the page's own icon, which is a data URL, and not the page.
    assert ([url for url in requests if url not in (path.as_uri(), "data:,")], errors) == ([], [])
