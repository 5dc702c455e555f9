"""A fleet's gauges: their values, and that nothing a user sends makes them many."""

from prometheus_client.samples import Sample

from dunnage.runtime.base.settings import NodeMetrics
from dunnage.runtime.metrics.gauges import MOST_NAMED, of_each_node, of_fleet
from dunnage_schemas.inbound import NodeRemoval, SyncStart, WorkloadRemoval
from tests.support.fleets import GI, Fleet, node, nodes, policy, pool, reservation, vm, workload
from tests.support.metrics import Samples


def gauges(fleet):
    return Samples(
        Sample(gauge.name, labels, value) for gauge, value, labels in of_fleet(fleet.state, fleet.now)
    )


def series(fleet):
    return sorted((one.name, sorted(one.labels.items())) for one in gauges(fleet))


def test_nodes_are_counted_by_state_and_fullness_and_their_resources_summed():
    fleet = Fleet(
        [node("full", memory="8Gi", gpu=2), node("half", overcommit={"cpu": 2}), node("over")],
        [node("off", ready=False), node("shut", cordoned=True), policy(watermark=0.9)],
        [
            workload("a", 10, "1Gi", 0.5, on="full"),
            workload("b", 10, on="half"),
            workload("c", 12, on="over"),
        ],
    )
    found = gauges(fleet)
    assert found.by("state", "dunnage_nodes") == {"open": 3, "draining": 0, "cordoned": 1, "not_ready": 1}
    bands = found.by("at_least", "dunnage_nodes_by_fullness")
    assert {band: count for band, count in bands.items() if count} == {"0.0": 2, "0.5": 1, "0.9": 2}
    assert found.by("bound", "dunnage_nodes_over") == {"limit": 1, "watermark": 2}
    amounts = {
        one: found.by("resource", "dunnage_fleet_resources", field=one) for one in ("total", "reserved")
    }
    assert amounts["total"] == {"cpu": 60, "memory": 8 * GI, "gpu": 2}
    assert amounts["reserved"] == {"cpu": 32, "memory": GI, "gpu": 0.5}


def test_waiting_counts_from_the_first_arrival_whatever_its_priority():
    fleet = Fleet(node("n"), workload("runs", on="n"), workload("fits"), workload("huge", 99))
    fleet.schedule()
    fleet.wait(seconds=60)
    fleet.see(workload("early"))
    fleet.wait(seconds=30)
    fleet.see(workload("urgent", priority=9), workload("theirs", foreign=True), SyncStart())
    found = gauges(fleet)
    counts = {"pending": 2, "unschedulable": 1, "foreign": 1, "placed": 1, "expected": 0, "running": 1}
    assert found.by("state", "dunnage_workloads") == counts
    assert found.by("state", "dunnage_oldest_wait_seconds") == {
        "pending": 30,
        "unschedulable": 90,
        "foreign": 0,
    }
    assert found.by("condition", "dunnage_fleet_condition") == {"syncing": 1, "stale": 0, "paused": 0}


def test_a_move_is_counted_until_it_ends_and_becomes_overdue():
    fleet = Fleet(nodes(2), vm("v", 3, "n1"), workload("w", 5, on="n1"), policy(watermark=0.7))
    fleet.deschedule()
    fleet.start_moves()
    assert gauges(fleet).by("state", "dunnage_moves") == {"planned": 0, "running": 1}
    overdue = [gauges(fleet).value("dunnage_moves_overdue")]
    for step in (lambda: fleet.wait(days=1), fleet.finish_moves):
        step()
        overdue.append(gauges(fleet).value("dunnage_moves_overdue"))
    assert overdue == [0, 1, 0]


def test_a_pool_shows_its_launches_and_is_blocked_when_they_do_not_come():
    fleet = Fleet(pool(), node("n", pool="general"), workload("a", 8, on="n"), workload("b", 8))
    fleet.schedule()
    fleet.scale()
    assert gauges(fleet).by("field", "dunnage_pool_nodes") == {"min": 0, "max": 10, "size": 2, "joined": 1}
    assert gauges(fleet).value("dunnage_pool_blocked", pool="general") == 0
    fleet.wait(minutes=16)
    fleet.scale()
    assert gauges(fleet).value("dunnage_pool_blocked", pool="general") == 1


def test_pack_left_states_come_with_their_mean_fullness():
    fleet = Fleet(nodes(4), workload("a", 9, on="n1"), workload("b", 10, on="n2"), workload("c", 2, on="n3"))
    fleet.see(policy(packLeft={}))
    fleet.pack_left()
    found = gauges(fleet)
    assert found.by("state", "dunnage_pack_left_nodes", group="fleet") == {"Use": 2, "Avoid": 1, "Deny": 1}
    assert found.by("state", "dunnage_pack_left_mean_fullness") == {"Use": 0.95, "Avoid": 0.2, "Deny": 0}


def test_series_grow_with_neither_nodes_nor_workloads_nor_churn():
    def arrivals(numbers):
        for number in numbers:
            yield node(f"n{number}", labels={f"key{number}": "text"}, pool=f"unknown{number}")
            yield workload(
                f"w{number}", requests={f"odd{number}": 1}, group={"name": f"g{number}", "policy": "affinity"}
            )

    fleet = Fleet(nodes(3), pool(), policy(packLeft={}))
    fleet.pack_left()
    before = series(fleet)
    fleet.see(list(arrivals(range(10, 60))))
    fleet.schedule()
    fleet.pack_left()
    assert series(fleet) == before
    fleet.see([[WorkloadRemoval(name=f"w{one}"), NodeRemoval(name=f"n{one}")] for one in range(10, 60)])
    fleet.pack_left()
    assert series(fleet) == before


def test_names_that_users_choose_get_series_only_up_to_a_limit():
    packed = {"name": "all", "schedulingMode": "PackLeft"}
    fleet = Fleet(
        [node(f"n{one}", capacity={"cpu": 1, "memory": 1, f"a{one}": 1}) for one in range(30)],
        [pool(f"p{one}") for one in range(130)],
        policy(assignmentGroups=[{"name": f"g{one}", "defaultAssignment": packed} for one in range(25)]),
    )
    fleet.pack_left()
    found = gauges(fleet)
    assert found.by("kind", "dunnage_omitted") == {
        "resources": 16,
        "pools": 30,
        "groups": 5,
        "quotas": 0,
        "reservations": 0,
        "dead_nodes": 0,
    }
    for kind in "resources", "pools", "groups":
        assert len({one.labels.get(kind[:-1]) for one in found} - {None}) == MOST_NAMED[kind]
    assert {"cpu", "memory"} <= found.by("resource", "dunnage_fleet_resources").keys()
    assert len(found) <= 750


def test_each_node_has_its_own_gauges_for_cpu_and_memory_alone():
    fleet = Fleet(node("n", capacity={"cpu": 4, "odd": 1}, labels={"site": "a"}), workload("w", 1.5, on="n"))
    samples = of_each_node(fleet.state, NodeMetrics(labels={"zone": "site"}))
    own = {"resource": "cpu", "node": "n", "zone": "a"}
    expected = {"total": 4, "reserved": 1.5, "migrating": 0}
    assert [(one.labels, one.value) for one in samples] == [
        (own | {"field": field}, value) for field, value in expected.items()
    ]


def test_a_dead_node_has_a_series_for_as_long_as_it_holds_workloads():
    fleet = Fleet(nodes(2, ready=False), workload("a", on="n1"), workload("agent", on="n2", daemon=True))
    assert gauges(fleet).by("node", "dunnage_dead_node_workloads") == {"n1": 1}
    fleet.see(node("n1"))
    assert not any(one.name == "dunnage_dead_node_workloads" for one in gauges(fleet))


def test_room_that_is_set_aside_is_counted_and_overloads_no_node():
    fleet = Fleet(nodes(2), policy(failover=[{"topologyKey": "@name"}]))
    fleet.see(workload("db", 4, on="n1", protected=True), reservation(count=2, cpu=3))
    fleet.see(reservation("vast", count=9, cpu=9))
    found = gauges(fleet)
    amounts = found.by("field", "dunnage_fleet_resources", resource="cpu")
    assert amounts == {"total": 20, "reserved": 14, "failover": 4, "free_slots": 6}
    assert found.by("reservation", "dunnage_reservation_slots", field="wanted") == {"launch": 2, "vast": 9}
    assert found.by("reservation", "dunnage_reservation_slots", field="held") == {"launch": 2, "vast": 0}
    assert found.by("key", "dunnage_failover_uncovered_workloads") == {"@name": 0}

    fleet.see(workload("squatter", 9, on="n2"))
    found = gauges(fleet)
    assert found.by("key", "dunnage_failover_uncovered_workloads") == {"@name": 1}
    assert found.by("key", "dunnage_failover_uncovered_domains") == {"@name": 1}
    assert found.value("dunnage_nodes_over", bound="limit") == 0
