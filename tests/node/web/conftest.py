"""Fixtures that open the pages in headless Chromium."""

import shutil
from contextlib import ExitStack

import pytest

from tests.support.nodes import run_nodes
from tests.support.waiting import DEFAULT_TIMEOUT_SECONDS

_TIMEOUT_MILLISECONDS = 1000 * DEFAULT_TIMEOUT_SECONDS
_CHROMIUM_ARGUMENTS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    if not (chromium_path := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        playwright.expect.set_options(timeout=_TIMEOUT_MILLISECONDS)
        yield driver.chromium.launch(executable_path=chromium_path, args=_CHROMIUM_ARGUMENTS)


@pytest.fixture(scope="module")
def isolated_nodes(browser, tmp_path_factory):
    """Nodes that no other test module shares, because a report includes all of a node's state."""
    with run_nodes(tmp_path_factory.mktemp("pages")) as running:
        yield running


@pytest.fixture
def open_page(browser):
    """A function that opens a URL in a new browser context.

    A script error or a Content-Security-Policy violation fails the test.
    """
    errors = []

    def open_url(url):
        page = contexts.enter_context(browser.new_context()).new_page()
        page.set_default_timeout(_TIMEOUT_MILLISECONDS)
        page.on("pageerror", lambda error: errors.append(error))
        page.on(
            "console",
            lambda message: "Security Policy" in message.text and errors.append(message.text),
        )
        page.goto(url)
        return page

    with ExitStack() as contexts:
        yield open_url
    assert not errors
