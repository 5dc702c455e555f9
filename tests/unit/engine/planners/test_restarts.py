"""Where the workloads of lost nodes restart, and who fits nowhere."""

from random import Random

import pytest
from msgspec.structs import replace

from dunnage.engine.model.claims import unassigned
from dunnage.engine.model.shape import shape_of
from dunnage.engine.planners.restarts import plan_restarts, who_is_stranded
from dunnage.engine.planners.restarts.survey import Survey
from dunnage.engine.rules.reservations import with_devices
from dunnage_schemas.inbound import MoveRequest
from tests.support.fleets import (
    Fleet,
    anti,
    gang,
    node,
    nodes,
    policy,
    quota,
    vm,
    volume,
    volume_claim,
    workload,
)

LOST = node("lost", 1000, "1Ti", 16, labels={"zone": "a"})
PAIR = {"name": "pair", "policy": "affinity"}
WEB = {"labels": [{"key": "app", "values": ["web"]}]}


def restarts(*events):
    return planned(Fleet(LOST, *events).state)


def planned(state):
    before = {table: dict(records) for table, records in state.tables.items()}
    plan = plan_restarts(state, ["lost"])
    displaced, stranded, _ = who_is_stranded(Survey(state), ["lost"])
    assert displaced == sorted([*plan.destinations, *plan.stranded])
    assert len(stranded) == len(plan.stranded)
    assert {table: dict(records) for table, records in state.tables.items()} == before
    return plan


def lost(*sizes, **fields):
    return [workload(f"w{number}", size, on="lost", **fields) for number, size in enumerate(sizes)]


def test_higher_priorities_go_first_and_then_large_ones():
    plan = restarts(nodes(2, cpu=12), lost(4, 4, 8, 6), workload("vip", 1, on="lost", priority=5))
    assert (list(plan.destinations), plan.stranded) == (["vip", "w2", "w3", "w0", "w1"], {})


def test_a_layout_is_found_that_largest_first_misses():
    assert restarts(nodes(2), lost(5, 4, 4, 3, 2, 2)).stranded == {}


@pytest.mark.parametrize("seed", range(3))
def test_thirty_workloads_fill_eight_nodes_to_within_a_few_percent(seed):
    chance, sizes = Random(seed), []
    for _ in range(8):
        parts = [chance.randint(18, 30) for _ in range(chance.choice([2, 3, 3]))]
        sizes += [*parts, 98 - sum(parts)]
    assert restarts(nodes(8, cpu=100), lost(*sizes)).stranded == {}


def test_the_lowest_priority_is_stranded_and_told_why():
    plan = restarts(nodes(1), lost(3, 3, 3), workload("vip", 7, on="lost", priority=1))
    assert list(plan.destinations) == ["vip", "w0"]
    assert plan.stranded["w1"] == "0 of 1 nodes fit: 1 short of cpu; the nearest, n1, lacks 3 cpu"


def test_daemons_and_ending_workloads_are_not_displaced():
    plan = restarts(
        workload("agent", on="lost", daemon=True), workload("old", on="lost", ending=True), lost(1)
    )
    assert (plan.destinations, plan.stranded) == ({}, {"w0": "no other node is left"})


def test_a_workload_that_must_not_be_restarted_takes_no_room():
    state = Fleet(
        LOST, nodes(1), lost(8), workload("pet", 9, on="lost", noRestart="its disks are local")
    ).state
    plan = plan_restarts(state, ["lost"])
    assert (plan.destinations, plan.stranded) == ({"w0": "n1"}, {"pet": "its disks are local"})


def test_the_weighers_choose_the_destination():
    liked = [{"anyOf": [[{"key": "@name", "values": ["n3"]}]], "weight": 50}]
    assert restarts(nodes(3), lost(1, nodeAffinity=liked)).destinations == {"w0": "n3"}


def test_a_full_quota_holds_nobody_back():
    assert restarts(nodes(1), quota("a", max={"cpu": 8}), lost(4, 4, project="a")).stranded == {}


def test_a_tenants_fence_holds():
    fenced = policy(fences=[{"name": "listed-projects", "params": {"label": "tenants"}}])
    hosts = [node("n1", labels={"tenants": "a"}), node("n2", 4, labels={"tenants": "b"})]
    assert len(restarts(fenced, hosts, lost(4, 4, project="b")).stranded) == 1


def test_an_affinity_group_restarts_together_or_not_at_all():
    assert set(restarts(nodes(20), node("big", 12), lost(6, 6, group=PAIR)).destinations.values()) == {"big"}
    assert restarts(nodes(2), lost(6, 6, group=PAIR)).stranded == dict.fromkeys(
        ["w0", "w1"], "there is no room for 2 members of its affinity group pair together"
    )


def test_a_gang_finds_the_domain_that_holds_its_minimum():
    racks = [node(name, labels={"rack": name[0]}) for name in ("a1", "b1", "b2")]
    assert sorted(restarts(racks, gang("g", 2, 8, key="rack", on="lost")).destinations.values()) == [
        "b1",
        "b2",
    ]
    assert len(restarts(racks, gang("g", 3, 8, key="rack", on="lost")).stranded) == 3
    assert len(restarts(racks, gang("g", 3, 8, least=2, key="rack", on="lost")).stranded) == 1


def test_a_workload_waits_for_the_peer_that_it_has_affinity_to():
    cache = workload("cache", 5, on="lost", peerAffinity=[{"peers": WEB}])
    plan = restarts(node("n1", 2), node("n2", 6), cache, lost(1, labels={"app": "web"}))
    assert list(plan.destinations.items()) == [("w0", "n2"), ("cache", "n2")]


@pytest.mark.parametrize(("honours_taints", "stranded"), [(False, 1), (True, 0)])
def test_a_lost_zone_still_counts_for_a_spread_that_ignores_taints(honours_taints, stranded):
    rule = {"peers": WEB, "topologyKey": "zone", "toleratedOnly": honours_taints}
    plan = restarts(nodes(1, labels={"zone": "b"}), lost(1, 1, labels={"app": "web"}, spread=[rule]))
    assert len(plan.stranded) == stranded


def test_a_claim_ties_a_workload_to_where_its_volume_can_be_used():
    hosts = [node("n1", labels={"zone": "b"}), node("n2", labels={"zone": "a"})]
    volumes = [volume("local", on="lost"), volume("zonal", on={"zone": "a"}), volume("spare")]
    users = [
        workload(name, on="lost", volumeClaims=[volume_claim(name, volume=name)])
        for name in ("local", "zonal")
    ]
    plan = restarts(hosts, volumes, users)
    assert plan.destinations == {"zonal": "n2"}
    assert plan.stranded == {"local": "0 of 2 nodes fit: 2 out of reach of its claim local"}


def test_a_moving_workload_takes_the_room_that_its_move_has_reserved():
    fleet = Fleet(LOST, nodes(2), vm("leaving", 8, "lost"), vm("coming", 8, "n1"))
    fleet.see(MoveRequest(workload="leaving", to="n2"), MoveRequest(workload="coming", to="lost"))
    assert len(fleet.state.active_moves()) == 2
    assert planned(fleet.state).destinations == {"leaving": "n2"}


def test_a_shared_part_is_charged_once():
    sharers = lost(6, 6, shared={"base": {"cpu": 5}})
    assert restarts(nodes(1), sharers, workload("plain", 3, on="lost", priority=1)).stranded == {}
    assert len(restarts(nodes(1), sharers, workload("plain", 4, on="lost", priority=1)).stranded) == 1


def random_fleet(chance):
    extras = [
        {},
        {},
        {"group": anti()},
        {"selector": {"zone": "b"}},
        {"ports": [{"number": 80}]},
        {"gpu": 0.4},
        {"gpu": 0.6},
        {"labels": {"app": "web"}},
        {"labels": {"app": "web"}, "spread": [{"peers": WEB, "topologyKey": "zone"}]},
        {"peerAffinity": [{"peers": WEB, "apart": True}]},
        {"peerAffinity": [{"peers": WEB, "topologyKey": "zone"}]},
        {"shared": {"base": {"cpu": 2}}},
    ]
    hosts = [
        node(f"n{n}", chance.randint(5, 10), chance.randint(5, 10), 1, labels={"zone": chance.choice("ab")})
        for n in range(chance.randint(2, 3))
    ]
    workloads = [
        workload(f"w{n}", chance.randint(2, 5), chance.randint(1, 5), on=on, **chance.choice(extras))
        for n, on in enumerate(["n0", *["lost"] * 5])
    ]
    return Fleet(LOST, hosts, workloads).state


def restart(state, record, host):
    if state.pipeline.refusal(shape_of(record), host):
        return False
    state.put("workloads", record.name, with_devices(state, replace(unassigned(record), node=host)))
    return True


def most_that_restart(state, left, seen):
    """Tries every order and every node."""
    here = frozenset((name, each.node, str(each.devices)) for name, each in state.workloads.items())
    if here not in seen:
        seen[here] = 0
        for record, host in (
            (record, host) for record in left for host in sorted(state.nodes.keys() - {"lost"})
        ):
            with state.speculation():
                if seen[here] < len(left) and restart(state, record, host):
                    others = [other for other in left if other is not record]
                    seen[here] = max(seen[here], 1 + most_that_restart(state, others, seen))
    return seen[here]


@pytest.mark.parametrize("seed", range(12))
def test_as_many_restart_as_brute_force_finds_and_each_passes_the_filters_in_turn(seed):
    state = random_fleet(Random(seed))
    plan, displaced = planned(state), {each.name: each for each in state.residents("lost")}
    for name in displaced:
        state.put("workloads", name, None)
    assert len(plan.destinations) == most_that_restart(state, list(displaced.values()), {})
    assert all(restart(state, displaced[name], host) for name, host in plan.destinations.items())
