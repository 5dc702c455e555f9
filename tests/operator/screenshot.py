"""Remakes docs/dashboard.png from the demo: `python -m tests.operator.screenshot`."""

import asyncio
import os
import subprocess
from pathlib import Path

from dunnage.cli.servers import free_port
from tests.support.browser import dashboard
from tests.support.live import DUNNAGE, eventually, http_get

PICTURE = Path(__file__).parents[2] / "docs/dashboard.png"


async def take(port):
    await eventually(lambda: http_get(port, "/readyz")[0] == 200)
    async with dashboard(f"http://127.0.0.1:{port}/") as page:
        # The second spike, with the pool's first growth and its moves behind it.
        await page.locator("#pools", has_text="going to").wait_for()
        await page.locator("#moves li").nth(5).wait_for(timeout=300_000)
        await page.locator("#waiting li").nth(3).wait_for(state="detached", timeout=300_000)
        await page.locator("#waiting li", has_text="0 of").nth(3).wait_for(timeout=300_000)
        await page.locator("#detail li", has_text="running").get_by_role("button").first.click()
        await page.locator(".scores").wait_for()
        await page.screenshot(path=PICTURE)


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
