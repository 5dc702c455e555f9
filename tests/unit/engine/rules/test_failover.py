import pytest

from dunnage.engine.planners.offers import Offer, answer
from dunnage.engine.rules import Refused, failover
from dunnage_schemas.inbound import DrainRequest, WorkloadRemoval
from dunnage_schemas.proposals import Claim, Resize
from dunnage_schemas.quantities import Duration
from tests.support.fleets import Fleet, anti, node, nodes, policy, pool, vm, workload
from tests.support.set_aside import covering, protected, standby


def racks(*names, cpu=10):
    return [node(name, cpu, labels={"rack": name[0]}) for name in names]


def running(fleet, prefix=""):
    return sum(bool(on) for name, on in fleet.where().items() if name.startswith(prefix))


def test_domains_share_the_room_and_newcomers_get_the_rest():
    pairs = [protected(f"p{host}{half}", 8, f"n{host}") for host in (1, 2, 3) for half in "ab"]
    fleet = Fleet(covering(), nodes(3, cpu=32), pairs, [workload(f"new{number}", 4) for number in range(12)])
    fleet.schedule()
    assert running(fleet, "new") == 6
    assert "3 full but for failover room" in fleet.state.workloads["new11"].reason


@pytest.mark.parametrize(("key", "most"), [("@name", 15), ("rack", 10)])
def test_protected_workloads_fill_all_but_one_domain(key, most):
    waiting = [protected(f"p{number}", 2) for number in range(20)]
    fleet = Fleet(covering(key), racks("a1", "a2", "b1", "b2"), waiting)
    fleet.schedule()
    assert (running(fleet), failover.uncovered(fleet.state)) == (most, {})


def test_a_protected_workload_waits_if_it_could_not_restart():
    fleet = Fleet(covering("rack"), racks("a1", "a2"), protected("p", 2))
    fleet.schedule()
    assert (
        "2 in a domain whose failure would leave it no room to restart" in fleet.state.workloads["p"].reason
    )
    fleet.see(racks("b1"))
    fleet.schedule()
    assert (fleet.where("p"), standby(fleet, "p", "rack")) == ("a1", "b1")


def test_without_the_policy_nothing_is_kept():
    fleet = Fleet(covering(), nodes(2), protected("p", 6, "n1"))
    assert fleet.reserved("n2") == 6
    fleet.see(policy())
    assert (fleet.reserved("n2"), fleet.state.workloads["p"].standby) == (0, ())


def test_lost_cover_is_noted_and_has_the_first_claim_on_room():
    fleet = Fleet(covering(), nodes(2), protected("p", 6, "n1"))
    fleet.see(workload("intruder", 6, on="n2"), workload("waiting", 6))
    assert failover.uncovered(fleet.state) == {("@name", "n1"): ["p"]}
    (note,) = fleet.state.notes.values()
    assert note.text == "failover cover is lost: there is no room to restart p if n1 fails"
    assert fleet.state.overloaded_resources(fleet.state.nodes["n2"]) == []
    fleet.see(WorkloadRemoval(name="intruder"))
    fleet.schedule()
    assert (standby(fleet, "p"), fleet.where("waiting"), fleet.state.notes) == ("n2", None, {})


@pytest.mark.parametrize(
    "change",
    [
        DrainRequest(node="n2"),
        node("n2", ready=False, labels={"ssd": "yes"}),
        node("n2"),
        workload("sibling", 1, on="n2", group=anti()),
    ],
    ids=["drained", "dead", "relabelled", "clash"],
)
def test_a_standby_leaves_a_node_that_no_longer_suits_it(change):
    needy = protected("p", 6, "n1", selector={"ssd": "yes"}, group=anti())
    fleet = Fleet(covering(), nodes(3, labels={"ssd": "yes"}), needy)
    assert standby(fleet, "p") == "n2"
    fleet.see(change)
    assert standby(fleet, "p") == "n3"


APART = {"labels": {"app": "db"}, "peerAffinity": [
    {"apart": True, "topologyKey": "@name", "peers": {"labels": [{"key": "app", "values": ["db"]}]}}
]}  # fmt: skip


@pytest.mark.parametrize("rule", [{"group": anti()}, {"ports": [{"number": 80}]}, APART], ids=str)
def test_workloads_that_keep_apart_leave_one_node_to_restart_on(rule):
    fleet = Fleet(covering(), nodes(4), [protected(f"p{number}", 1, **rule) for number in range(4)])
    fleet.see(workload("plain", 1, **rule))
    fleet.schedule()
    assert (running(fleet, "p"), fleet.where("plain")) == (3, None)


def test_an_affinity_group_restarts_together():
    pair = [protected(name, 4, "n1", group={"name": "g", "policy": "affinity"}) for name in "ab"]
    fleet = Fleet(covering(), nodes(3), pair, workload("x", 5, on="n2"), workload("y", 1, on="n3"))
    assert (standby(fleet, "a"), standby(fleet, "b")) == ("n3", "n3")


def test_a_grant_moves_the_standby_or_stops_at_its_room():
    def wishing(cpu):
        return protected("p", cpu, "n1", reserved={"cpu": 2}, step={"cpu": 1})

    fleet = Fleet(covering(), nodes(3), wishing(2), workload("x", 7, on="n2"), workload("y", 4, on="n3"))
    assert standby(fleet, "p") == "n2"
    fleet.see(wishing(5))
    fleet.schedule()
    assert (fleet.state.workloads["p"].reserved["cpu"], standby(fleet, "p")) == (5000, "n3")
    fleet.see(protected("p", 9, "n1", reserved={"cpu": 5}, step={"cpu": 1}))
    fleet.schedule()
    assert (fleet.state.workloads["p"].reserved["cpu"], standby(fleet, "p")) == (6000, "n3")


def test_consolidation_and_scale_down_keep_the_cover():
    small = [protected(f"p{number}", 2, f"n{number}") for number in range(1, 5)]
    fleet = Fleet(covering(consolidate=True), nodes(4, pool="general"), pool(), small)
    for _ in range(12):
        fleet.cycle(minutes=30)
        assert failover.uncovered(fleet.state) == {}
    assert (fleet.size(), fleet.cycle(minutes=30)) == (2, [])


def test_the_ledger_removes_no_node_that_failover_needs():
    fleet = Fleet(covering(), nodes(2, pool="general"), pool(), protected("p", 6, "n1"))
    with pytest.raises(Refused, match="its room is needed for failover"):
        fleet.accept(Resize(pool="general", size=2, remove=("n2",), reason=""))


def test_an_operators_drain_may_use_the_room_but_only_as_a_last_resort():
    fleet = Fleet(covering(), nodes(4), protected("p", 6, "n1"), vm("a", 8, "n4"), workload("x", 1, on="n2"))
    fleet.see(DrainRequest(node="n4"))
    fleet.cycle()
    assert (fleet.where("a"), standby(fleet, "p")) == ("n3", "n2")
    fleet.see(DrainRequest(node="n3"))
    fleet.cycle()
    assert (fleet.where("a"), standby(fleet, "p")) == ("n2", None)


def test_another_scheduler_is_offered_only_what_keeps_the_cover():
    def offered(wish, **claim):
        weights = dict.fromkeys(fleet.state.nodes, 0.0)
        asked = Claim(workload=wish, **claim)
        given = answer(
            fleet.state, Offer(claim=asked, purpose="", weights=weights, hold_for=Duration(60)), fleet.now
        )
        fleet.accept(given.proposal)
        return given.nodes

    fleet = Fleet(covering(), nodes(2))
    assert offered(protected("p", 6)) == ["n1", "n2"]
    assert (offered(workload("x", 6)), offered(protected("q", 6))) == ([], [])
    fleet.see(protected("p", 6, "n1"))
    assert (standby(fleet, "p"), offered(workload("x", 6), urgent=True)) == ("n2", ["n2"])


def test_a_pool_grows_once_for_lost_cover():
    fleet = Fleet(
        covering(), nodes(3, pool="general"), pool(), [protected(f"p{n}", 8, f"n{n}") for n in (1, 2, 3)]
    )
    fleet.scale()
    assert (fleet.size(), fleet.scale().actions) == (4, [])
    for _ in range(3):
        fleet.cycle(minutes=30)
    assert (fleet.size(), failover.uncovered(fleet.state)) == (4, {})


@pytest.mark.parametrize(("most", "size", "placed"), [(10, 4, 3), (3, 3, 2), (1, 0, 0)])
def test_a_pool_grows_for_protected_workloads_only_with_their_cover(most, size, placed):
    fleet = Fleet(covering(), pool(max=most), [protected(f"p{number}", 8) for number in range(3)])
    fleet.scale()
    assert (fleet.size(), fleet.scale().actions) == (size, [])
    for _ in range(4):
        fleet.cycle(minutes=30)
    assert (fleet.size(), running(fleet)) == (size, placed)


def test_no_pool_grows_in_the_domain_that_would_fail():
    template = {"capacity": {"cpu": 10}, "labels": {"rack": "a"}}
    fleet = Fleet(covering("rack"), racks("a1"), pool(template=template), protected("p", 8, "a1"))
    fleet.see(protected("q", 8))
    plan = fleet.scale()
    assert (plan.actions, sorted(name for _, name in plan.obstacles)) == ([], ["p", "q"])
