"""Headless Chromium that can reach only loopback, and a page that must stay there and log no error."""

import shutil
from contextlib import asynccontextmanager
from pathlib import Path

from playwright.async_api import async_playwright, expect

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE_MS = 40_000
expect.set_options(timeout=PATIENCE_MS)


@asynccontextmanager
async def browser_page(**options):
    program = shutil.which("chromium") or shutil.which(
        "chromium", path=Path(__file__).parents[2] / ".servers/bin"
    )
    assert program, "chromium is missing: run infra/setup/browser.sh"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=_FLAGS)
        try:
            page = await browser.new_page(**{"viewport": {"width": 1440, "height": 1150}} | options)
            page.set_default_timeout(PATIENCE_MS)
            yield page
        finally:
            await browser.close()


@asynccontextmanager
async def dashboard(url, *, outages=False, **options):
    """Its `addresses` are all that it has asked for. With `outages`, failed requests are no error."""
    errors = []

    def note(message):
        if message.type == "error" and not (outages and message.text.startswith("Failed to load resource")):
            errors.append(message.text)

    async with browser_page(**options) as page:
        page.addresses = []
        page.on("request", lambda request: page.addresses.append(request.url))
        page.on("console", note)
        page.on("pageerror", lambda error: errors.append(str(error)))
        await page.goto(str(url))
        yield page
        origin = "/".join(str(url).split("/")[:3])
        assert [one for one in page.addresses if not one.startswith(f"{origin}/")] == []
        assert errors == []
