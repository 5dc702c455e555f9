"""Reservations and failover room on real servers, through a change of ledger."""

from dunnage.runtime.metrics.health import check_health
from dunnage_schemas.facts import TABLES, Changes
from dunnage_schemas.inbound import NodeRemoval, ReservationRemoval
from tests.support.fleets import node, nodes, policy, reservation, workload
from tests.support.live import all_decided


def test_a_table_has_the_same_name_in_a_fact_as_in_redis():
    assert Changes.__struct_encode_fields__ == TABLES


async def warnings(live, state):
    return " ".join((await check_health(live.fleet, state)).warnings)


async def test_the_room_outlasts_its_ledger_and_its_loss_is_reported(live):
    stop = await live.start("ledger", "scheduler")
    await live.publish(nodes(3), policy(failover=[{"topologyKey": "@name"}]), workload("plain", 2, on="n1"))
    assert "no running workload is protected" in await warnings(live, await live.until(all_decided(1)))
    await live.publish(workload("db", 8, on="n1", protected=True), reservation(count=2, cpu=5))
    await live.until(lambda state: state.workloads["db"].standby and state.accounts.slots.on_node)
    await stop()

    await live.start("ledger", "scheduler")
    await live.publish(workload("other", 3, priority=9), workload("own", 5, project="shop"))
    state = await live.until(all_decided(4))
    assert (state.workloads["other"].node, state.workloads["own"].slot) == (None, "launch")
    (listed,) = await live.get("reservations")
    assert (listed["state"], listed["slots"], listed["workloads"]) == ("held", 2, 1)
    table = (await live.cli("get", "nodes")).stdout
    assert "FREE SLOTS" in table
    assert "FAILOVER" in table

    await live.publish(NodeRemoval(name=state.workloads["db"].standby[0].node))
    state = await live.until(lambda state: state.notes)
    assert "no room to restart db if n1 fails" in await warnings(live, state)
    await live.publish(node("n4"), node("n5"), ReservationRemoval(name="launch"))
    await live.until(lambda state: state.workloads["other"].node and not state.notes)
    await live.assert_redis_equals_the_log()
