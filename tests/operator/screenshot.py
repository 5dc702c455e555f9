"""Remakes docs/dashboard.png from the demo: `python -m tests.operator.screenshot`."""

import asyncio
import os
import subprocess
from pathlib import Path

from dunnage.cli.local.servers import free_port
from tests.support.browser import dashboard
from tests.support.live import DUNNAGE, eventually, http_get

PICTURE = Path(__file__).parents[2] / "docs/dashboard.png"


async def is_telling(page):
    """The pool has grown, a node is to be avoided, a workload waits, and a full decision is open."""

    async def count(selector):
        return await page.locator(selector).count()

    if not (await count(".scores thead th") == 3 and await count(".funnel tbody tr") > 1):
        await page.keyboard.press("Escape")
        newest = page.locator("#detail li", has_text="running").get_by_role("button").first
        await newest.dispatch_event("click")
        await page.locator("#back").wait_for()
        return False
    avoided = await page.locator("#groups td:nth-child(5)").all_text_contents()
    return len(avoided) > 1 and "1" in avoided and await count("#waiting li") and await count("#moves li") > 5


async def take(port):
    await eventually(lambda: http_get(port, "/readyz")[0] == 200)
    async with dashboard(f"http://127.0.0.1:{port}/") as page, asyncio.timeout(600):
        while not await is_telling(page):
            await asyncio.sleep(0.3)
        await page.locator("#detail").blur()
        await page.screenshot(path=PICTURE, full_page=True)


def main():
    port = free_port()
    addresses = {
        "DUNNAGE_HTTP": f"127.0.0.1:{port}",
        "DUNNAGE_NATS_URL": f"nats://127.0.0.1:{free_port()}",
        "DUNNAGE_REDIS_URL": f"redis://127.0.0.1:{free_port()}",
    }
    with subprocess.Popen([*DUNNAGE, "demo"], env=os.environ | addresses, stdout=subprocess.DEVNULL) as demo:
        try:
            asyncio.run(take(port))
        finally:
            demo.terminate()


if __name__ == "__main__":
    main()
