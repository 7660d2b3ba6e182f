"""Headless Chromium, which fails any test in which the page logs an error or calls another origin."""

import shutil
from dataclasses import dataclass, field

import pytest

from tests.chat.fakes import PATIENCE

# The browser has no traffic of its own, and could not look up a name for it.
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="package")
def playwright():
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=1000 * PATIENCE)
    return api


@pytest.fixture(scope="module")
def browser(playwright):
    """It ends with its module, since asyncio.run cannot be called while Playwright's loop is on this thread."""
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not path:
        pytest.skip("needs Chromium or Chrome on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=[*OFFLINE, "--disable-gpu"])


@pytest.fixture
def expect(playwright):
    return playwright.expect


@dataclass
class Tab:
    page: object
    origin: str = ""
    urls: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    tolerated: tuple[str, ...] = ()  # parts of the console errors that a test causes on purpose

    def __call__(self, selector):
        return self.page.locator(selector)

    def open(self, origin):
        self.origin = origin
        return self.page.goto(f"{origin}/")

    def say(self, text):
        self("#send:enabled").wait_for()
        self("#message").fill(text)
        self("#message").press("Enter")


@pytest.fixture
def tab(browser):
    with browser.new_context() as context:
        context.set_default_timeout(1000 * PATIENCE)
        tab = Tab(context.new_page())
        context.on("request", lambda request: tab.urls.append(request.url))
        tab.page.on("pageerror", lambda error: tab.errors.append(str(error)))
        tab.page.on("console", lambda line: line.type in ("error", "warning") and tab.errors.append(line.text))
        yield tab
    assert [url for url in tab.urls if not url.startswith((f"{tab.origin}/", "data:"))] == []
    assert [error for error in tab.errors if not any(part in error for part in tab.tolerated)] == []
