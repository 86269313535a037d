"""Headless Chromium, kept from the network, and pages that must load without a complaint."""

import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

from gpuyard.sandbox.programs import ProgramsMissing

MARKUP = "<img src=x onerror=alert(1)><b id=planted>"
FITS_ITS_WINDOW = "document.documentElement.scrollWidth <= innerWidth"

_NAMES = "chromium", "chromium-browser", "google-chrome"
_OFFLINE = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"


def find_chromium():
    if found := next(filter(None, map(shutil.which, _NAMES)), None):
        return found
    raise ProgramsMissing(f"The tests of pages need one of {', '.join(_NAMES)} on PATH.")


@asynccontextmanager
async def open_browser(program):
    async with async_playwright() as playwright:
        flags = [*_OFFLINE, "--disable-gpu", "--disable-quic"]
        browser = await playwright.chromium.launch(executable_path=program, args=flags)
        yield browser
        await browser.close()


@asynccontextmanager
async def visiting(browser, url, width=1360, refusals=(), **options):
    """Open a page, and fail on any script error, breach of its policy, or request elsewhere.

    `refusals` are the HTTP statuses that the test expects.
    """
    page = await browser.new_page(viewport={"width": width, "height": 900}, **options)
    complaints = []

    def note(message):
        expected = "net::ERR_", *(f"status of {each}" for each in refusals)
        if message.type == "error" and not any(each in message.text for each in expected):
            complaints.append(message.text)

    page.on("console", note)
    page.on("pageerror", complaints.append)
    page.on("request", lambda it: it.url.startswith(url.split("#")[0]) or complaints.append(it.url))
    try:
        await page.goto(url)
        yield page
    finally:
        await page.close()
        assert complaints == []
