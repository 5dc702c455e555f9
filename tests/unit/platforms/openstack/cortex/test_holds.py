"""The first host of an answer is held until the server is seen."""

import pytest

from dunnage.engine.planners.offers import answer
from dunnage.engine.rules import Refused
from dunnage.engine.rules.failover import standby_nodes
from dunnage.platforms.openstack.cortex.request import read_request
from dunnage.platforms.openstack.cortex.translate import offer_of
from dunnage.runtime.admin.fleet_export import exported
from dunnage_schemas.codec import encode
from dunnage_schemas.inbound import MoveRequest, NodeRemoval, SyncFinish, SyncStart, WorkloadRemoval
from tests.support.audit import assert_counters_equal_a_recount
from tests.support.cortex import Region, group, host, hosts, request, server
from tests.support.fleets import policy


def used(region):
    assert_counters_equal_a_recount(region.state)
    return {name: cpus for name in region.state.nodes if (cpus := region.reserved(name))}


def test_next_request_sees_the_hold():
    region = Region(hosts("a b", cpu=4))
    assert [region.ask("a b", name, 3) for name in "xyz"] == ["a b", "b", ""]


@pytest.mark.parametrize(("kind", "firsts"), [("anti-affinity", "a b c "), ("affinity", "a a a a")])
def test_members_of_a_group_see_each_other_before_any_is_on_a_host(kind, firsts):
    region = Region(hosts("a b c"), policy(pipeline="spread"))
    answers = [region.ask("a b c", name, instance_group=group(kind, *"wxyz")) for name in "wxyz"]
    assert " ".join(one[:1] for one in answers) == firsts


@pytest.mark.parametrize("where", ["a", "b"])
def test_hold_settles_wherever_the_server_is_seen(where):
    region = Region(hosts("a b"))
    region.ask("a b", "x", 2)
    region.see(server("x", where, 2))
    region.wait(minutes=5)
    assert (used(region), region.held(), region.state.workloads["x"].state) == ({where: 2}, {}, "running")
    assert ("x" in region.state.explanations) == (where == "a")


def test_hold_expires_and_leaves_nothing():
    region = Region(host("a"), holdFor="30s")
    region.ask("a")
    region.wait(seconds=29)
    assert region.held() == {"new": "a"}
    region.wait(seconds=1)
    assert (used(region), region.state.workloads, region.state.explanations) == ({}, {}, {})


@pytest.mark.parametrize("event", [WorkloadRemoval(name="new"), NodeRemoval(name="a")])
def test_hold_goes_with_its_server_or_host(event):
    region = Region(host("a"))
    region.ask("a")
    region.see(event)
    assert region.state.workloads == {}


def test_hold_outlasts_a_listing_that_lacks_the_server_and_a_report_without_a_host():
    region = Region(host("a"))
    region.ask("a")
    region.see(SyncStart(), SyncFinish(workloads=frozenset()), server("new", None))
    assert (region.held(), region.schedule()) == ({"new": "a"}, [])


def test_reported_workload_has_its_own_constraints_when_its_hold_has_run_out():
    region = Region(host("a"), host("b", labels={"rack": "2"}), server("x", None, selector={"rack": "2"}))
    assert (region.ask("a", "x", ignore_hosts=["b"]), used(region)) == ("a", {"a": 1})
    region.wait(minutes=1)
    region.schedule()
    assert region.where() == {"x": "b"}


def test_retry_replaces_the_hold_and_is_not_in_its_own_way():
    region = Region(hosts("a b", cpu=4))
    assert [region.ask("a b", "x", 4) for _ in range(3)] == ["a b"] * 3
    assert used(region) == {"a": 4}
    assert (region.ask("b", "x", 4), used(region)) == ("b", {"b": 4})
    assert (region.ask("b", "x", 5), used(region)) == ("", {})


def test_retry_of_a_server_that_is_seen_already_adds_nothing():
    region = Region(hosts("a b"), server("x", "b"), server("y", "a", 8))
    assert (region.ask("a b", "x"), used(region)) == ("b a", {"a": 8, "b": 1})


def test_multiple_boot_holds_one_flavor_for_each_server_and_none_for_the_call_for_alternates():
    region, members = Region(hosts("a b c d")), {"num_instances": 3}
    for name, taken in zip("xyzz", ("", "a", "ab", "abc"), strict=True):
        offered = " ".join(one for one in "abcd" if one not in taken)
        members["instance_group"] = group("anti-affinity", *"xyz", hosts=list(taken))
        assert region.ask(offered, name, 2, **members) == offered
    assert used(region) == {"a": 2, "b": 2, "c": 2}


def test_ledger_refuses_a_hold_on_room_that_another_replica_took():
    region = Region(hosts("a b", cpu=4))
    offer = offer_of(read_request(encode(request("a b", "x", 3))), region.state, region.settings, "")
    late = answer(region.state, offer, region.now).proposal
    region.ask("a b", "y", 3)
    with pytest.raises(Refused, match="a is short of cpu"):
        region.accept(late)


def test_our_own_scheduler_keeps_off_held_room():
    region = Region(hosts("a b", cpu=4))
    region.ask("a b", "x", 3)
    region.see(server("pending", None, 3))
    region.schedule()
    assert region.where() == {"x": "a", "pending": "b"}


def test_migration_by_nova_charges_both_hosts_until_the_server_arrives():
    region = Region(hosts("a b c"), server("x", "a", 2))
    assert region.ask("a b c", "x", 2, hints={"_nova_check_type": "live_migrate"}) == "b c"
    region.see(server("x", "a", 2, migrating=True))
    region.wait(minutes=10)
    assert used(region) == {"a": 2, "b": 2}
    region.see(server("x", "c", 2))
    assert (used(region), region.held()) == ({"c": 2}, {})


def test_migration_that_is_rolled_back_frees_the_held_host():
    region = Region(hosts("a b"), server("x", "a", 2))
    region.ask("b", "x", 2, ignore_hosts=["a"])
    region.wait(minutes=1)
    assert (used(region), region.where()) == ({"a": 2}, {"x": "a"})


def test_move_of_ours_has_its_room_already():
    region = Region(hosts("a b", cpu=2), server("x", "a", 2, migratable=True))
    region.see(MoveRequest(workload="x", to="b"))
    assert (region.ask("b", "x", 2, ignore_hosts=["a"]), used(region)) == ("b", {"a": 2, "b": 2})


def test_move_of_ours_is_vetoed_if_nova_knows_of_a_member_on_its_destination():
    region = Region(hosts("a b"), server("x", "a", migratable=True))
    region.see(MoveRequest(workload="x", to="b"))
    for taken, order in [(["a"], "b"), (["a", "b"], "")]:
        members = group("anti-affinity", "x", "unseen", hosts=taken)
        assert region.peek("b", "x", ignore_hosts=["a"], instance_group=members) == order


def test_resize_in_place_holds_only_the_growth():
    region = Region(host("a", 4), server("x", "a", 3))
    assert (region.ask("a", "x", 4, hints={"_nova_check_type": "resize"}), used(region)) == ("a", {"a": 4})
    region.see(server("x", "a", 4))
    assert (used(region), region.held()) == ({"a": 4}, {})


def test_export_leaves_holds_out():
    region = Region(hosts("a b"), server("x", "a"), server("waiting", None))
    for name in ("new", "waiting", "x"):
        region.ask("b", name, ignore_hosts=["a"])
    assert len(region.held()) == 3
    assert {one.name: one.node for one in exported(region.state).workloads} == {"x": "a", "waiting": None}


def test_an_evacuation_by_someone_else_gets_the_failover_room_that_a_new_server_does_not():
    region = Region(hosts("a b", cpu=4), policy(failover=[{"topologyKey": "@name"}]))
    region.see(server("s", "a", 4, protected=True))
    evacuation = {"vcpus": 4, "hints": {"_nova_check_type": "evacuate"}}
    assert region.ask("b", "new", **evacuation) == ""
    region.see(host("0-other", 4), host("a", 4, fenced=True))
    assert region.ask("0-other b", "s", **evacuation) == "b 0-other"
    assert region.held() == {"s/hold": "b"}


@pytest.mark.parametrize(("down", "key"), [("a1", "@name"), ("a1 a2", "rack")])
def test_an_evacuation_gets_the_standby_for_the_domain_that_has_failed(down, key):
    def racked(name, **fields):
        return host(name, labels={"rack": name[0]}, **fields)

    keys = [{"topologyKey": "@name"}, {"topologyKey": "rack"}]
    region = Region(racked("a1"), racked("a2"), policy(failover=keys), server("s", "a1", protected=True))
    region.see([racked(name) for name in ("b1", "b2")])
    region.wait(minutes=1)
    standbys = standby_nodes(region.state, "s")
    assert standbys["@name"] == "a2"
    region.see([racked(name, ready=False) for name in down.split()])
    assert region.ask("a2 b1 b2", "s", ignore_hosts=["a1"]).split()[0] == standbys[key]


@pytest.mark.parametrize("hints", [{}, {"_nova_check_type": "resize"}])
def test_a_cold_move_of_ours_is_answered_with_its_reserved_host(hints):
    region = Region(hosts("a b c", cpu=1), server("s", "a", stopped=True), MoveRequest(workload="s", to="c"))
    assert region.ask("b c", "s", hints=hints, ignore_hosts=["a"]) == "c b"
    assert "for a cold migration" in region.logged("offer.answered")[0].decision.reason
