"""A tenant may use what is idle up to its max, and gets its guarantee back."""

from collections import Counter

import pytest
from msgspec import ValidationError

from dunnage.engine.planners import Plan
from dunnage.engine.planners.dry_run import plan_fleet
from dunnage.engine.planners.scheduler import Scheduler
from dunnage.engine.planners.scheduler.ladder import Ladder
from dunnage.engine.rules import Refused
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.inbound import DrainRequest, QuotaRemoval, SyncFinish, SyncStart, WorkloadRemoval
from dunnage_schemas.model import CRITICAL
from tests.support.fleets import START, Fleet, gang, node, nodes, policy, pool, quota, vm, workload


def jobs(project, count, cpu=2, **fields):
    return [workload(f"{project}{number}", cpu, project=project, **fields) for number in range(count)]


def settled(*events):
    fleet = Fleet(*events)
    for _ in range(4):
        fleet.cycle()
    return fleet


def running(fleet):
    return Counter(record.project for record in fleet.state.workloads.values() if record.node)


def owed(cpu, *names, **fields):
    return [quota(name, guaranteed={"cpu": cpu}, **fields) for name in names]


@pytest.mark.parametrize("change", [WorkloadRemoval(name="a0"), quota("a"), QuotaRemoval(name="a")])
def test_a_workload_over_the_max_waits_until_there_is_quota(change):
    fleet = settled(pool(), nodes(1), quota("a", max={"cpu": 4}), jobs("a", 3))
    assert fleet.state.workloads["a2"].reason == "its quota a would go over its max of 4 cpu"
    fleet.see(change)
    fleet.schedule()
    assert (fleet.where("a2"), fleet.size()) == ("n1", 0)


def test_a_pool_grows_only_for_what_is_within_the_max():
    assert settled(pool(), quota("a", max={"cpu": 30}), jobs("a", 9, 10)).size() == 3


def test_the_ledger_checks_the_max_whoever_planned():
    fleet = Fleet(nodes(1), jobs("a", 3))
    plan = Scheduler().plan(fleet.state, fleet.now)
    fleet.see(quota("a", max={"cpu": 4}))
    with pytest.raises(Refused, match="quota"):
        fleet.accept(plan.actions)
    assert running(fleet) == {"a": 2}


def test_a_quota_over_several_projects_limits_them_beside_their_own():
    wide = quota("z", projects=["a", "b"], max={"cpu": 6})
    assert running(settled(nodes(1), wide, quota("a", max={"cpu": 2}), jobs("a", 3), jobs("b", 3))) == {
        "a": 1,
        "b": 2,
    }


def test_a_grant_stops_at_the_max():
    growing = workload("w", 8, on="n1", project="a", step={"cpu": 1}, reserved={"cpu": 1})
    assert settled(nodes(1), quota("a", max={"cpu": 5}), growing).reserved("n1") == 5


@pytest.mark.parametrize("lineage", [None, "w"])
def test_a_tenant_at_its_max_can_still_be_moved(lineage):
    fleet = Fleet(nodes(2), quota("a", max={"cpu": 2}), vm("w", 2, "n1", project="a", lineage=lineage))
    fleet.see(DrainRequest(node="n1"), jobs("a", 1))
    fleet.drain()
    fleet.start_moves()
    fleet.replace_movers() if lineage else fleet.finish_moves()
    fleet.schedule()
    assert [(name == "a0", host) for name, host in fleet.where().items() if host] == [(False, "n2")]


def test_the_reason_follows_what_stops_a_workload():
    fleet = settled(nodes(1), quota("a", max={"cpu": 2}), jobs("a", 2), workload("rest", 8))
    fleet.see(quota("a", max={"cpu": 9}))
    fleet.schedule()
    assert "short of cpu" in fleet.state.workloads["a1"].reason


@pytest.mark.parametrize(("weight", "shares"), [(1, {"a": 6, "b": 6}), (2, {"a": 4, "b": 8})])
def test_tenants_take_turns_by_weight(weight, shares):
    tenants = quota("a"), quota("b", weight=weight)
    assert running(settled(node("n1", 24), *tenants, jobs("a", 200), jobs("b", 200))) == shares


def test_guaranteed_work_goes_before_a_borrowers_priority():
    fleet = settled(node("n1", 8), owed(4, "a", "b"), jobs("a", 4, priority=9), jobs("b", 4))
    assert running(fleet) == {"a": 2, "b": 2}


def test_a_guarantee_is_reclaimed_from_a_borrower_that_then_has_less_than_its_own():
    claims = jobs("b", 1, 4, preempts=True), jobs("c", 1, 4, preempts=True)
    fleet = settled(
        node("n1", 12), owed(4, *"abc"), jobs("a", 2, 6, on="n1", preempts=True, priority=9), *claims
    )
    assert (running(fleet), len(fleet.logged("workload.evicted"))) == ({"b": 1, "c": 1}, 2)


@pytest.mark.parametrize("guarantee", [0, 10])
def test_quotas_that_have_settled_evict_no_more(guarantee):
    tenants = jobs("a", 5, 4, on="n1", preempts=True), jobs("b", 5, 4, preempts=True)
    fleet = settled(node("n1", 21), owed(guarantee, "a", "b"), *tenants)
    for _ in range(100):
        fleet.cycle()
    assert (running(fleet), len(fleet.logged("workload.evicted"))) == ({"a": 3, "b": 2}, 2)


@pytest.mark.parametrize(("priority", "left"), [(1000, 3), (CRITICAL, 0)])
def test_only_a_critical_priority_takes_guaranteed_room(priority, left):
    fleet = settled(
        nodes(1), owed(5, "a"), jobs("a", 5, on="n1"), jobs("b", 5, priority=priority, preempts=True)
    )
    assert running(fleet)["a"] == left


def test_a_guarantee_of_gpus_is_not_lost_by_borrowing_cores():
    tenants = [quota(name, guaranteed={"cpu": 2, "gpu": 2}) for name in "ab"]
    fleet = settled(
        nodes(1, gpu=2), tenants, jobs("a", 2, gpu=1, on="n1"), jobs("b", 1, gpu=1, preempts=True)
    )
    assert running(fleet) == {"a": 2}


def test_a_project_without_a_quota_yields_to_a_guarantee_but_not_to_a_share():
    fleet = settled(nodes(1), owed(4, "a"), jobs("free", 5, on="n1"), jobs("a", 5, preempts=True))
    assert running(fleet) == {"a": 2, "free": 3}


def test_a_project_without_a_quota_keeps_what_has_a_higher_priority():
    fleet = settled(nodes(1), owed(4, "a"), jobs("free", 5, on="n1", priority=1), jobs("a", 2, preempts=True))
    assert running(fleet) == {"free": 5}


def test_priority_within_a_tenant_does_not_undo_its_guarantee_for_ever():
    tenants = quota("ml", guaranteed={"gpu": 2}), quota("web")
    waiting = (
        workload("etl", 10, project="ml", priority=5, preempts=True),
        jobs("ml", 1, gpu=1, preempts=True),
    )
    fleet = settled(
        nodes(1, gpu=2), *tenants, jobs("web", 1, 10, on="n1", priority=9, preempts=True), *waiting
    )
    assert (fleet.where("ml0"), len(fleet.logged("workload.evicted"))) == ("n1", 1)


def test_one_borrowed_core_does_not_cost_a_tenant_its_guaranteed_gpus():
    tenants = [quota(name, guaranteed={"cpu": 10, "gpu": 2}) for name in "ab"]
    running_now = jobs("a", 1, 10, gpu=2, on="n1"), workload("extra", on="n2", project="a")
    fleet = settled(node("n1", gpu=2), node("n2"), tenants, *running_now, jobs("b", 1, gpu=1, preempts=True))
    assert not fleet.logged("workload.evicted")


def test_what_is_borrowed_goes_before_a_victim_that_would_undercut_the_guarantee():
    small = [workload(f"small{number}", 1, on="n1", project="a") for number in range(2)]
    tenants = owed(8, "a"), owed(2, "b")
    fleet = settled(nodes(1), *tenants, jobs("a", 1, 8, on="n1"), small, jobs("b", 1, preempts=True))
    assert sorted(fact.workload for fact in fleet.logged("workload.evicted")) == ["small0", "small1"]


def test_a_workload_that_no_pool_can_help_uses_up_no_quota():
    fleet = settled(pool(), quota("a", max={"cpu": 20}), workload("huge", 20, project="a"), jobs("a", 1, 10))
    assert (fleet.where("a0"), fleet.size()) == ("general-1", 1)


def test_a_plan_does_not_both_place_and_evict_a_workload():
    waiting = workload("huge", 11, project="a"), *jobs("b", 1, 8), *jobs("a", 1, 4, preempts=True)
    tenants = *owed(4, "a"), quota("b")
    outcome = plan_fleet(FleetFile(nodes=tuple(nodes(1)), quotas=tenants, workloads=waiting), START)
    assert ([each.workload for each in outcome.placements], outcome.evictions) == (["a0"], [])
    assert sorted(each.workload for each in outcome.unschedulable) == ["b0", "huge"]
    assert not settled(nodes(1), *tenants, *waiting).logged("workload.evicted")


def test_a_tenant_at_its_max_makes_room_among_its_own():
    fleet = Fleet(nodes(2), quota("a", max={"cpu": 4}), jobs("a", 2, on="n1"), workload("other", on="n1"))
    fleet.see(workload("urgent", 2, project="a", priority=9, preempts=True))
    fleet.schedule()
    assert fleet.where("urgent") is None
    assert fleet.end_victims() == ["a1"]
    fleet.schedule()
    assert fleet.where("urgent")


def test_a_gang_reclaims_its_guarantee_as_a_whole():
    fleet = settled(
        nodes(1), owed(4, "a", "b"), jobs("a", 5, on="n1"), gang("g", 2, 2, project="b", preempts=True)
    )
    assert running(fleet) == {"a": 3, "b": 2}


def test_a_listing_removes_only_the_platforms_quotas():
    fleet = Fleet(
        quota("ours"), quota("theirs", source="ElasticQuota"), SyncStart(), SyncFinish(quotas=frozenset())
    )
    assert list(fleet.state.quotas) == ["ours"]


def test_a_guarantee_above_the_max_is_an_error():
    with pytest.raises(ValidationError, match="more cpu is guaranteed than its max allows"):
        quota("a", guaranteed={"cpu": 2}, max={"cpu": 1})


def test_kept_room_does_not_go_round_among_tenants():
    waiting = (
        workload("large", 8, project="a"),
        workload("middle", 6, project="b"),
        workload("small", 4, project="a"),
    )
    fleet = Fleet(
        policy(queue={"holdAfter": "1m"}), nodes(1), quota("a"), quota("b"), workload("full", 10, on="n1")
    )
    fleet.see(*waiting)
    fleet.wait(minutes=1)
    for _ in range(5):
        fleet.carry_out(fleet.scheduler.plan(fleet.state, fleet.now))
    assert fleet.scheduler.plan(fleet.state, fleet.now).actions == []
    assert len(fleet.state.reservations) == 1


def test_nothing_is_reclaimed_for_a_workload_that_its_own_tenant_would_then_evict():
    lent = workload("lent", 10, on="n1", project="b", priority=9)
    owed = workload("owed", 4, project="a", preempts=True)
    larger = workload("larger", 10, project="a", priority=5, preempts=True)
    fleet = Fleet(nodes(1), quota("a", guaranteed={"cpu": 4}), quota("b"), lent, owed, larger)
    fleet.schedule()
    _, _, evict, *_ = Ladder(fleet.state, Plan(), fleet.now).rungs(fleet.state.workloads["owed"])
    assert (fleet.end_victims(), evict.reason.startswith("larger would evict it")) == ([], True)
    fleet.see(WorkloadRemoval(name="larger"))
    fleet.schedule()
    assert fleet.end_victims() == ["lent"]
