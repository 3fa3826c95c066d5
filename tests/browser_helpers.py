"""Fixtures that open a page in headless Chromium."""

import re
import shutil
from functools import cache

import pytest

# Headless Chromium has no graphics card, and must not call home.
FLAGS = ["--enable-unsafe-swiftshader", "--disable-background-networking", "--disable-quic"]
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def launch():
    playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    with playwright.sync_playwright() as driver:
        names = "chromium", "chromium-browser", "google-chrome", driver.chromium.executable_path
        if not (program := next(filter(None, map(shutil.which, names)), None)):
            pytest.skip("Chromium is not installed")
        yield cache(
            lambda *more: driver.chromium.launch(executable_path=program, args=[*FLAGS, *more])
        )


@pytest.fixture
def open_page(launch):
    """Afterwards, checks that the page raised no error and asked no one else for anything."""
    pages, faults = [], []

    def open_page(where, flags=(), **device):
        address = where if isinstance(where, str) else where.as_uri()
        page = launch(*flags).new_page(**{"viewport": {"width": 1200, "height": 1000}, **device})
        pages.append(page)
        own = ("file:", "data:", "blob:", re.split("[?#]", address)[0])
        page.on(
            "console", lambda m: m.type == "error" and "400" not in m.text and faults.append(m.text)
        )
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.route(
            lambda url: not url.startswith(own), lambda r: (faults.append(r.request.url), r.abort())
        )
        page.goto(address)
        page.frames[-1].locator("body[data-ready]").wait_for(timeout=90_000)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert faults == []
