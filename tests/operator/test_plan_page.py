"""The page of `plan -o html` in headless Chromium."""

import json

from playwright.async_api import expect

from tests.support.browser import browser_page

MARKUP = "<img src=x onerror=alert(1)>\"'</title></svg>"


async def test_it_pictures_the_saving_on_a_phone_loads_nothing_and_keeps_names_as_text(cli, tmp_path):
    names = [MARKUP, "n2", "n3", "n4"]
    nodes = [{"name": name, "capacity": {"cpu": 20}, "labels": {"dunnage/price": "5"}} for name in names]
    workloads = [
        {"name": f"on {name}", "node": name, "requests": {"cpu": cpu}, "migratable": True}
        for cpu, name in enumerate(names, 1)
    ]
    (fleet := tmp_path / "fleet.json").write_text(json.dumps({"nodes": nodes, "workloads": workloads}))
    (saved := tmp_path / "plan.html").write_text(cli("plan", fleet, "--consolidate", "-o", "html").out)
    async with browser_page(viewport={"width": 390, "height": 800}) as page:
        addresses = []
        page.on("request", lambda request: addresses.append(request.url))
        await page.goto(saved.as_uri())
        await expect(page.locator(".headline")).to_have_text(
            "The plan would free 3 of the 4 nodes in use, and lower the cost by 15.00 (75%)."
        )
        bars = await page.locator("figure", has_text="Nodes in use").locator("rect:not(.room)").all()
        before, after = [(await bar.bounding_box())["width"] for bar in bars]
        assert round(before / after) == 4
        await expect(page.get_by_role("img", name="Before: 4 in use").locator("g")).to_have_count(4)
        await page.get_by_text("Moves (3)").click()
        await expect(page.get_by_role("cell", name=f"on {MARKUP}", exact=True)).to_be_visible()
        assert await page.evaluate("document.documentElement.scrollWidth") == 390
        assert (await page.locator("img, script").count(), addresses) == (0, [saved.as_uri()])
