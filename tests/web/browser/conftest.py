import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.serving import TIMEOUT_S

CONSOLE_ERROR_PATTERN = re.compile(r"Content Security Policy|Error: <\w+> attribute")
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")  # not "session": Playwright runs an event loop in this thread
def browser():
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=1000 * TIMEOUT_S / 2)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)


@pytest.fixture
def visit(browser):
    """Returns a function that opens a server's link in a new page and navigates to `view`.

    A script error or a request to another origin fails the test.
    """
    errors, requests, servers, pages = [], [], [], []

    def open_page(running_server, view=None):
        servers.append(running_server)
        pages.append(page := browser.new_page(viewport={"width": 1366, "height": 768}))
        page.set_default_timeout(1000 * TIMEOUT_S / 2)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: CONSOLE_ERROR_PATTERN.search(line.text) and errors.append(line.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(running_server.link)
        expect(page).to_have_url(f"{running_server.url}#/locate")
        if view:
            page.goto(f"{running_server.url}#/{view}")
        return page

    open_page.requests = requests
    yield open_page
    for page in pages:
        page.close()
    assert not errors
    for url in requests:
        assert any(url.removeprefix("blob:").startswith(running_server.url) for running_server in servers)
        assert not any(running_server.token in url for running_server in servers)
