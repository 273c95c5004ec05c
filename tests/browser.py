"""Fixtures for Chromium, which skip without it. A test that takes `tab` runs at desktop and phone sizes."""

import shutil

import pytest

SIZES = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 375, "height": 667}}


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as launched:
        yield launched


@pytest.fixture(params=SIZES)
def tab(browser, request):
    """A page that lists the URLs it `requested`. A script error, a dialog or a policy violation fails the test."""
    with browser.new_context(viewport=SIZES[request.param]) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(20_000)
        page.requested = []
        page.on("request", lambda sent: page.requested.append(sent.url))
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog), dialog.dismiss()))
        page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
        yield page
        assert not faults


def fits_its_width(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
