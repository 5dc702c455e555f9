"""Held removals as operators and watchers meet them."""

import json

from dunnage.workers import watcher
from dunnage_schemas.inbound import SyncFinish, SyncStart
from tests.support.fleets import nodes, workload

EMPTY = [SyncStart(), SyncFinish(workloads=frozenset())]
WORKLOADS = [workload(f"w{number}", 0.1, on="n1") for number in range(60)]


async def test_held_removals_survive_a_restart_and_show_until_an_operator_confirms_them(live):
    stop = await live.start("ledger")
    await live.publish(nodes(11), WORKLOADS, EMPTY)
    await stop()
    await live.start("ledger", "autoscaler")
    await live.until(lambda state: "autoscaler/obstacle/fleet/removals" in state.notes)
    health = json.loads((await live.cli("status", "-o", "json", status=1)).stdout)
    assert any("`dunnage confirm`" in problem for problem in health["problems"])
    assert "Confirmed 60 held removals" in (await live.cli("confirm")).stdout
    await live.until(lambda state: not (state.workloads or state.notes or state.braked))
    await live.assert_redis_equals_the_log()


async def test_the_watcher_lists_its_platform_again_while_removals_are_held(live, monkeypatch):
    monkeypatch.setattr(watcher, "_LIST_AGAIN_SECONDS", 0.2)
    live.configure(platform="simulated")
    await live.start("ledger", "watcher")
    await live.until(lambda state: state.revision and not state.undecidable)
    await live.publish(nodes(11), WORKLOADS)
    before = len(await live.facts())
    await live.publish(EMPTY)
    assert "removals are held" in "".join(
        getattr(fact, "reason", "") for fact in (await live.facts())[before:]
    )
    await live.until(lambda state: not state.braked)
