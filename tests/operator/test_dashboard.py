"""The dashboard in headless Chromium. Every page must also stay on its server and log no error."""

import asyncio
import re
from urllib.parse import urlencode

import pytest
from playwright.async_api import expect

from dunnage.cli.local.servers import free_port
from dunnage_schemas.inbound import DrainRequest, MoveFinish, MoveRequest, NodeRemoval
from tests.support.api import served
from tests.support.browser import dashboard
from tests.support.fleets import node, nodes, policy, pool, reservation, vm, workload
from tests.support.live import EXAMPLES, all_decided, eventually
from tests.support.set_aside import covering, protected

MARKUP = "<img src=x onerror=alert(1)>\"'</script>"
PATH = "../a/b?c=d&e=%41#f+g"
# The page's short timers wait until the browser has changed the address, and run before `hashchange` does.
TIMERS_AT_THE_WORST_MOMENT = """{
  const waiting = new Map(), [set, clear] = [setTimeout, clearTimeout];
  window.setTimeout = (task, ms) => {
    const id = set(ms === 200 ? () => {} : task, ms);
    if (ms === 200) waiting.set(id, task);
    return id;
  };
  window.clearTimeout = (id) => waiting.delete(id) || clear(id);
  addEventListener("popstate", () => waiting.forEach((task, id) => waiting.delete(id) && task()));
}"""


def figure(page, title):
    return page.locator("#figures .card", has=page.get_by_text(title, exact=True)).locator(".value")


async def tab_to(page, locator):
    """Each stop on the way must show that it has the focus."""
    for _ in range(80):
        await page.keyboard.press("Tab")
        assert await page.evaluate(
            "() => document.activeElement === document.body"
            " || getComputedStyle(document.activeElement).outlineStyle !== 'none'"
        )
        if await locator.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"Tab does not reach {locator}")


async def header_is_complete(page):
    """Until then the page may move under the mouse."""
    await expect(page.locator("#health")).to_be_visible()
    await expect(page.locator("#time")).to_be_visible()


async def give_token(page, text):
    await expect(page.locator("#token")).to_be_focused()
    await page.locator("#token").fill(text)
    await page.keyboard.press("Enter")


async def held(page, address):
    """Keeps the next such request from being answered, and gives a way to wait for it."""
    routes = []

    async def hold_first(route):
        if routes:
            await route.fallback()
        else:
            routes.append(route)

    # A route with `times=1` is removed just as the page sends its next request, which can then be lost.
    await page.route(address, hold_first)
    return lambda: eventually(lambda: routes and routes[0])


async def test_it_shows_each_part_of_a_fleet_and_follows_it_by_keyboard_alone(live):
    workers = ("ledger", "scheduler", "descheduler", "packleft", "autoscaler", "api")
    async with served(live, *workers, modes={"packleft": "act", "autoscaler": "act"}) as api:
        zoned = [node(f"n{n}", labels={"zone": zone}) for n, zone in enumerate("aab", 1)]
        await live.publish(policy(watermark=0.7, packLeft={"fullPercent": 80, "numAvoid": 1}), zoned)
        await live.publish(
            vm("hot", 5, "n1"), vm("warm", 4, "n1"), vm("roamer", 1, "n2"), workload("small", 2)
        )
        await live.publish(workload("big", 99), pool(min=2), MoveRequest(workload="roamer", to="n3"))
        (move,) = (await live.state()).moves
        await live.publish(MoveFinish(id=move, outcome="succeeded"))
        async with dashboard(api.base_url) as page:
            press = page.keyboard.press
            await expect(page.locator("#health")).to_contain_text("Healthy")
            await expect(page.locator("#workers tr", has_text="ledger")).to_contain_text("actleading0")
            await expect(page.locator("#waiting")).to_contain_text("0 of 3 nodes fit")
            await expect(page.locator("#notes")).to_contain_text("would move")
            await expect(
                page.get_by_role("img", name="Moves over time: 1 succeeded, 0 failed")
            ).to_be_visible()
            # The time with no nodes shows only while it is longer than the chart's first step.
            sizes = re.compile("Size of general over time: (0 to )?2 nodes")
            await expect(page.get_by_role("img", name=sizes)).to_be_visible()

            await tab_to(page, page.locator("#by"))
            await press("ArrowDown")
            await expect(page.locator("#groups tbody th")).to_have_text(["a", "b"])
            await tab_to(page, page.locator("#map"))
            await expect(page.locator("#spoken")).to_contain_text("n1 · a · 90% reserved")
            await expect(page.locator("#readout")).to_have_text("n1 · a · 90% reserved · pack-left Use")
            await press("ArrowRight")
            await expect(page.locator("#spoken")).to_contain_text("n2 · a")
            await press("PageDown")
            await press("Enter")
            await expect(page.locator("#detail h2")).to_have_text("n3")
            await expect(page.locator("#detail")).to_contain_text("roamer")
            await press("Escape")
            await expect(page.locator("#map")).to_be_focused()

            await press("/")
            await page.keyboard.type("SMA")
            await expect(page.locator("#detail button")).to_have_text(["small"])
            await press("Tab")
            await press("Enter")
            decision = (await live.state()).explanations["small"]
            await expect(page.locator(".funnel tbody tr")).to_have_text(["all nodes3", "capacity\u221212"])
            total = await page.locator(".scores tr").last.locator(".score").first.text_content()
            assert float(total) == pytest.approx(decision.winner.score, abs=1e-4)

            await tab_to(page, big := page.locator("#waiting").get_by_role("button", name="big"))
            await live.publish(workload("bigger", 200, priority=1, selector={"zone": "c"}))
            await expect(figure(page, "Waiting")).to_have_text("2")
            await expect(page.locator("#waiting li")).to_have_count(2)
            await expect(big.last).to_be_focused()
            await press("Enter")
            await expect(page.locator("#detail")).to_contain_text(re.compile("Nearest miss.* lacks cpu"))


async def test_the_slider_shows_the_fleet_as_it_was(live):
    async with served(live) as api, dashboard(api.base_url) as page:
        await expect(page.locator("#readout")).to_have_text("The fleet has no nodes.")
        await live.until(lambda state: state.revision)
        await live.publish(nodes(3))
        await expect(figure(page, "Nodes")).to_have_text("3")
        await page.get_by_role("button", name="Freeze").click()
        await expect(page.locator("#shown")).to_contain_text("As at")
        frozen = await eventually(lambda: "at=" in page.url and page.url)
        await live.publish(NodeRemoval(name="n1"), DrainRequest(node="n2"))

        await page.locator("#slider").press("Home")
        await expect(page.locator("#shown")).to_contain_text(re.compile("As at .*, revision 1$"))
        await expect(figure(page, "Nodes")).to_have_text("0")
        await expect(page.locator("#reach")).to_contain_text("The log reaches back to")
        await page.locator("#slider").press("End")
        await expect(page.locator("#shown")).to_contain_text("Live")
        await expect(page.locator("#figures")).to_contain_text("Nodes21 closed")
        await eventually(lambda: "at=" not in page.url)
        await page.goto(frozen)
        await expect(figure(page, "Nodes")).to_have_text("3")


async def test_hostile_names_stay_text_in_the_page_and_in_addresses(live):
    async with served(live, "ledger", "scheduler", "api") as api:
        labels = {MARKUP: MARKUP, "__proto__": PATH}
        await live.publish(pool(MARKUP), node(MARKUP, pool=MARKUP, labels=labels), node("constructor", 1))
        await live.publish(workload(PATH, 5), workload(MARKUP, 99), workload("\u202egnp.exe"))
        await live.until(all_decided(3))
        async with dashboard(f"{api.base_url}/#{urlencode({'workload': PATH, 'at': MARKUP})}") as page:
            await expect(page.locator("#detail h2")).to_have_text(PATH)
            await page.locator("#detail").get_by_role("button", name=MARKUP).first.click()
            await expect(page.locator("#detail h2")).to_have_text(MARKUP)
            await expect(page.locator("#detail")).to_contain_text(f"__proto__={PATH}")
            await page.locator("#by").select_option(f"label:{MARKUP}")
            await expect(page.locator("#groups tbody th")).to_have_text([MARKUP, f"No {MARKUP}"])
            await page.locator("#waiting").get_by_role("button", name=MARKUP).click()
            await eventually(lambda: "workload=%3Cimg" in page.url)
            await page.reload()
            await expect(page.locator("#detail .line").first).to_have_text(f"{MARKUP}unschedulable")
            await expect(page.locator("#pools strong")).to_have_text(MARKUP)
            await page.keyboard.press("Escape")
            await expect(page.locator("#detail li").first).to_contain_text("\\u202egnp.exe")
            assert await page.locator("main img, main script").count() == 0
        assert "default-src 'none'" in (await api.get("/")).headers["Content-Security-Policy"]


async def test_a_token_is_asked_for_and_is_in_no_address_and_fleets_can_be_switched(live, tmp_path):
    (token := tmp_path / "token").write_text("first-secret")
    async with (
        served(live, api={"tokenFile": str(token)}, fleets={f"{live.name}-b": {}}) as api,
        dashboard(api.base_url, outages=True, color_scheme="dark") as page,
    ):
        await live.publish(nodes(2))
        await give_token(page, "no-secret")
        await expect(page.locator("#refused")).to_have_text("That is not the token.")
        await give_token(page, "first-secret")
        await expect(figure(page, "Nodes")).to_have_text("2")
        await page.reload()
        await page.get_by_label("Fleet", exact=True).select_option(f"{live.name}-b")
        await expect(figure(page, "Nodes")).to_have_text("0")

        token.write_text("second-secret")
        await expect(page.locator("main")).to_be_hidden()
        await give_token(page, "second-secret")
        await expect(page.locator("main")).to_be_visible()
        assert "secret" not in repr([page.url, page.addresses, await page.context.cookies()])

        await expect(page.locator("html")).to_have_css("color-scheme", "dark")
        await page.get_by_role("button", name="Dark colours").click()
        await expect(page.locator("html")).to_have_css("color-scheme", "light")


async def test_it_says_when_the_fleet_or_its_server_is_down_and_recovers(fragile):
    port = free_port()
    process = await fragile.spawn("run", "ledger", "api", port=port).ready()
    await fragile.publish(nodes(2))
    async with dashboard(f"http://127.0.0.1:{port}/", outages=True) as page:
        trouble = page.locator("#trouble")
        await expect(trouble).to_have_text("Not healthy: no scheduler is running.")
        fragile.servers.nats.kill()
        await expect(trouble).to_contain_text("Not live: not connected to NATS. What you see was read at")
        process.kill()
        await expect(trouble).to_contain_text("Not live: the server does not answer.")
        await expect(figure(page, "Nodes")).to_have_text("2")
        await asyncio.to_thread(fragile.servers.nats.start)
        await fragile.spawn("run", "all", port=port).ready()
        await expect(trouble).to_be_hidden()
        await expect(page.locator("#shown")).to_contain_text("Live")


async def test_ten_thousand_nodes_and_a_long_queue_come_small_and_in_pages(live):
    async with served(live) as api:
        await live.publish([node(f"n{n:05}", labels={"rack": f"r{n // 40:03}"}) for n in range(10_000)])
        await live.publish(workload("load", on="n00007"), [workload(f"w{n:03}") for n in range(60)])
        first = await api.get("/dashboard/data/view")
        again = await api.get("/dashboard/data/view", params={"layout": first.json()["map"]["layout"]})
        assert (len(first.content) < 150_000, len(again.content) < 60_000) == (True, True)
        async with dashboard(f"{api.base_url}/#by=label:rack") as page:
            await expect(figure(page, "Nodes")).to_have_text("10,000")
            await header_is_complete(page)
            await page.locator("#map").press("End")
            await expect(page.locator("#spoken")).to_contain_text("n09999 · 227 smaller groups")
            await page.locator("#map").click(position={"x": 6, "y": 25})
            await expect(page.locator("#detail h2")).to_have_text("n00007")
            for words in ("26–50 of 60", "51–60 of 60"):  # noqa: RUF001
                await page.get_by_role("button", name="Next page").click()
                await expect(page.locator("#waiting-pages")).to_contain_text(words)
            await expect(page.locator("#waiting li").last).to_contain_text("w059")
            assert await page.locator("*").count() < 1500


async def test_a_click_counts_though_its_list_changes_meanwhile(live):
    async with served(live) as api, dashboard(api.base_url) as page:
        await live.publish(workload("first"))
        await header_is_complete(page)
        await page.locator("#waiting").get_by_role("button", name="first").hover()
        await page.mouse.down()
        await live.publish(workload("second"))
        await expect(page.locator("#waiting li")).to_have_count(2)
        await page.mouse.up()
        await expect(page.locator("#detail h2")).to_have_text("first")


async def test_notes_without_links_can_be_scrolled_by_keyboard(live):
    async with served(live, "ledger", "autoscaler", "api") as api, dashboard(api.base_url) as page:
        await live.publish([pool(f"p{n}", min=1) for n in range(9)])
        await expect(page.locator("#notes li")).to_have_count(9)
        await tab_to(page, page.locator("#notes"))
        await page.keyboard.press("End")
        await expect(page.locator("#notes li").last).to_be_in_viewport()


async def test_the_map_follows_its_width_though_the_window_keeps_its_own(live):
    async with served(live) as api, dashboard(api.base_url) as page:
        await live.publish(nodes(3))
        await expect(figure(page, "Nodes")).to_have_text("3")
        # As a scroll bar does, of which a headless browser has none.
        await page.evaluate("document.body.style.paddingRight = '15px'")
        width = await page.locator("#map-frame").evaluate("frame => frame.clientWidth")
        await expect(page.locator("#map")).to_have_js_property("width", width)


async def test_freezing_keeps_what_is_shown_though_an_answer_was_slow(live):
    async with served(live) as api, dashboard(api.base_url) as page:
        await expect(figure(page, "Nodes")).to_have_text("0")
        slow = await (await held(page, "**/timeline?*"))()
        answer = await slow.fetch()
        await live.publish(nodes(3))
        await expect(figure(page, "Nodes")).to_have_text("3")
        await page.route("**/timeline?*", lambda _: None)
        # It took an hour to arrive.
        late = await answer.json()
        await slow.fulfill(
            json=late | {"start": late["start"] - 3600, "end": late["end"] - 3600, "whole": False}
        )
        await expect(page.locator("#moves-chart")).to_contain_text("reading the log")
        await page.get_by_role("button", name="Freeze").click()
        await expect(page.locator("#shown")).to_contain_text("As at")
        await expect(figure(page, "Nodes")).to_have_text("3")


async def test_a_view_that_never_comes_is_given_up_and_the_picture_is_dated(live):
    async with served(live) as api, dashboard(api.base_url, outages=True, timezone_id="UTC") as page:
        await page.clock.install(time="2030-01-01T08:00:00Z")
        await page.reload()
        await expect(page.locator("#shown")).to_contain_text("Live")
        lost = []
        await page.route("**/view?*", lambda route: lost.append(route))
        await page.locator("#find").fill("n")
        await eventually(lambda: lost)
        await live.publish(nodes(3))
        await page.clock.set_system_time("2030-01-01T09:00:00Z")
        await page.clock.fast_forward(61_000)
        await expect(page.locator("#trouble")).to_contain_text("Not live")
        await live.start("scheduler")
        await expect(page.locator("#workers")).to_contain_text("scheduleract")
        await expect(page.locator("#trouble")).to_contain_text("What you see was read at 08:")
        await page.unroute("**/view?*")
        await page.clock.fast_forward(61_000)
        await expect(figure(page, "Nodes")).to_have_text("3")


async def test_a_fleet_is_never_shown_with_the_pools_and_workers_of_another(live):
    other = f"{live.name}-b"
    async with served(live, fleets={other: {}}) as api, dashboard(api.base_url) as page:
        await live.publish(pool(), nodes(2))
        await expect(page.locator("#pools")).to_contain_text("general")
        await expect(page.locator("#workers")).to_contain_text("ledger")
        await page.route(re.compile(f"(timeline|status).fleet={other}"), lambda _: None)
        await page.get_by_label("Fleet", exact=True).select_option(other)
        await expect(figure(page, "Nodes")).to_have_text("0")
        await expect(page.locator("#pools, #moves-chart, #workers")).to_have_text(["", "", ""])


async def test_the_fleets_on_offer_follow_the_server(live):
    async with served(live) as api, dashboard(api.base_url) as page:
        await expect(page.locator("#fleet option")).to_have_text([live.name])
        await page.route("**/session?*", lambda route: route.fulfill(json={"fleets": [live.name, "added"]}))
        await expect(page.locator("#fleet option")).to_have_text([live.name, "added"])


async def test_a_late_refusal_of_the_old_token_does_not_lock_out_the_new_one(live, tmp_path):
    (token := tmp_path / "token").write_text("old")
    async with (
        served(live, api={"tokenFile": str(token)}) as api,
        dashboard(api.base_url, outages=True) as page,
    ):
        await give_token(page, "old")
        await expect(figure(page, "Nodes")).to_have_text("0")
        asked = await held(page, "**/view?*")
        await page.locator("#find").fill("n")
        late = await asked()
        await live.publish(nodes(2))
        token.write_text("new")
        await give_token(page, "new")
        await expect(page.locator("main")).to_be_visible()
        await late.fulfill(status=401, json={"error": "give the api's bearer token"})
        await expect(figure(page, "Nodes")).to_have_text("2")
        await expect(page.locator("#login")).to_be_hidden()


async def test_it_shows_quotas_and_gangs_and_why_each_waits_or_was_evicted(live):
    async with served(live, "ledger", "scheduler", "api") as api:
        await live.cli("apply", EXAMPLES / "tenants.yaml", "--wait")
        async with dashboard(api.base_url) as page:
            product = page.locator("#quotas li", has_text="product")
            await expect(product.locator("td")).to_have_text(["8", "16", "16", "8", "4"])
            await expect(page.locator("#gangs")).to_contain_text(
                "0 of 2 started, at least 2 needed in one rack"
            )
            await page.locator("#gangs").get_by_role("button", name="train-0").click()
            evict = page.locator("#detail li", has=page.get_by_text("evict", exact=True))
            await expect(evict).to_contain_text("takensweep is evicted")
            await page.locator("#find").fill("sweep")
            await page.locator("#detail").get_by_role("button", name="sweep").click()
            await expect(page.locator("#detail")).to_contain_text("It was evicted for train-")


async def test_it_shows_reservations_and_lost_cover(live):
    async with served(live, "ledger", "api") as api:
        await live.publish(
            nodes(2), reservation(cpu=2), reservation("huge", cpu=50), protected("db", 8, "n1")
        )
        await live.publish(covering())
        async with dashboard(api.base_url) as page:
            await expect(page.locator("#reservations .pill")).to_have_text(["unmet", "held"])
            await expect(page.locator("#reservations")).to_contain_text("1 of 1 slot of 2 cpu")
            await expect(page.locator("#cover")).to_contain_text("Every protected workload has room")
            await live.publish(vm("intruder", 8, "n2"))
            await expect(page.locator("#cover")).to_contain_text(
                "If it fails, 1 workload cannot restart; see db"
            )


async def test_it_answers_questions_about_capacity_and_names_stay_text(live):
    async with served(live) as api:
        hosts = [node("n1", labels={"rack": MARKUP}), node("n2", labels={"rack": "b"})]
        await live.publish(hosts, vm(MARKUP, 8, "n1"), vm("small", 3, "n2"))
        async with dashboard(api.base_url) as page:
            panel = page.locator("#capacity")
            await page.locator("#asked").fill("cpu=2")
            await page.keyboard.press("Enter")
            await expect(panel).to_contain_text("4 more of 2 cpu fit.")
            await page.locator("#fit-selector").fill("rack=b")
            await page.keyboard.press("Enter")
            await expect(panel.locator("tbody tr")).to_have_text(
                ["short of cpu13", "without the label rack=b10"]
            )

            await page.locator("#question").select_option("loseEach")
            await expect(page.locator("#fit-selector")).to_be_hidden()
            await page.locator("#asked").fill("rack")
            await page.get_by_role("button", name="Ask", exact=True).click()
            await expect(panel).to_contain_text(f"The worst is {MARKUP}, which strands 1 (8 cpu).")
            await expect(panel.locator("img")).to_have_count(0)
            await panel.get_by_role("button", name=MARKUP).click()
            await expect(page.locator("#detail h2")).to_have_text(MARKUP)


async def test_search_puts_the_exact_name_first_and_long_lists_have_pages(live):
    async with served(live) as api:
        webs = [workload(f"web-{number}", 0, on="n1") for number in range(1, 401)]
        await live.publish(nodes(1), workload("web", 0, on="n1"), webs)
        async with dashboard(api.base_url) as page:
            rows, pager = page.locator("#detail li button"), page.locator("#detail-pages")
            await page.locator("#find").fill(" WEB-1 ")
            await expect(pager).to_contain_text("1\u201325 of 111")
            await expect(rows.first).to_have_text("web-1")
            await pager.get_by_role("button", name="Next page").click()
            await expect(rows.first).to_have_text("web-114")
            await page.locator("#find").fill("n1")
            await page.locator("#detail").get_by_role("button", name="n1").click()
            await expect(pager).to_contain_text("1\u201325 of 401")
            await page.goto(f"{api.base_url}/#node=n1&detail=16")
            await expect(rows).to_have_text(["web-99"])


@pytest.mark.parametrize("timers", ["", TIMERS_AT_THE_WORST_MOMENT], ids=["on time", "at the worst moment"])
async def test_back_goes_one_step_in_the_page_and_in_the_browser(live, timers):
    async with served(live) as api:
        await live.publish(nodes(1), workload("a", on="n1"), workload("b", on="n1"))
        async with dashboard(api.base_url) as page:
            await page.evaluate(timers)
            title = page.locator("#detail h2")
            for name in "a", "n1", "b":
                await page.locator("#detail").get_by_role("button", name=name, exact=True).click()
                await expect(title).to_have_text(name)
            await page.locator("#back").click()
            await expect(title).to_have_text("n1")
            await page.go_back()
            await expect(title).to_have_text("a")
            await page.go_forward()
            await expect(title).to_have_text("n1")
            await page.keyboard.press("Escape")
            await expect(page.locator("#detail li button")).to_have_text(["b", "a"])


async def test_a_waiting_workloads_headline_gives_what_it_lacks_now(live):
    async with served(live, "ledger", "scheduler", "api") as api:
        await live.publish(nodes(1), workload("big", 12))
        await live.until(all_decided(1))
        async with dashboard(f"{api.base_url}/#workload=big") as page:
            await expect(page.locator("#detail .reason")).to_contain_text("lacks 2 cpu")
            await live.publish(workload("other", 5, on="n1"))
            await expect(page.locator("#detail .reason")).to_contain_text("lacks 7 cpu")


async def test_the_groups_table_fits_a_phone(live):
    async with served(live) as api:
        await live.publish(
            pool("a-pool-with-a-rather-long-name"), nodes(2, pool="a-pool-with-a-rather-long-name")
        )
        async with dashboard(api.base_url, viewport={"width": 360, "height": 740}) as page:
            await page.get_by_text("Groups as a table").click()
            await expect(page.locator("#groups td")).to_have_count(8)
            edges = await page.locator("#groups td").evaluate_all(
                "cells => cells.map(cell => cell.getBoundingClientRect().right)"
            )
            assert max(*edges, await page.evaluate("document.documentElement.scrollWidth")) <= 360
