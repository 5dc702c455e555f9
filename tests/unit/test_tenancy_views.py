"""What lists, `explain`, `export` and the gauges show of quotas, gangs and evictions."""

from pathlib import Path

import pytest
from prometheus_client.samples import Sample

from dunnage.cli.commands import get, read
from dunnage.cli.output.narration import _event_text
from dunnage.engine.planners.dry_run import load, plan_fleet
from dunnage.runtime.admin import views
from dunnage.runtime.admin.fleet_export import exported
from dunnage.runtime.metrics.gauges import MOST_NAMED, of_fleet
from dunnage_schemas.model import Budget
from tests.support.fleets import Fleet, gang, nodes, quota, workload
from tests.support.metrics import Samples


@pytest.fixture
def fleet(monkeypatch):
    """The gang `g` of tenant `a` reclaims a node from `b`, whose victim has yet to end."""
    quotas = [quota("a", guaranteed={"cpu": 20}), quota("b", guaranteed={"cpu": 10}, max={"cpu": 20})]
    running = [workload("old", 10, on="n1", project="b"), workload("new", 10, on="n2", project="b")]
    made = Fleet(nodes(3), quotas, running, Budget(name="web", allowed=1))
    made.see(workload("extra", 5, project="b", budgets=["web"], runtime="1h"))
    made.schedule()
    made.see(gang("g", 2, 10, project="a", preempts=True))
    made.schedule()
    for command in get, read:
        monkeypatch.setattr(command, "current_state", lambda *_: made.state)
    # This fleet has no log in which to look up a workload that is gone.
    monkeypatch.setattr(read, "with_log", lambda *_: [])
    monkeypatch.setattr(views, "now", lambda: made.now)
    return made


def rows(done):
    return [" ".join(line.split()) for line in done.out.splitlines()]


def gauges(fleet):
    samples = of_fleet(fleet.state, fleet.now)
    return Samples(Sample(gauge.name, labels, value) for gauge, value, labels in samples)


def test_quota_shows_what_it_uses_borrows_and_waits_for(fleet, cli):
    assert rows(cli("get", "quotas")) == [
        "NAME PROJECTS WEIGHT GUARANTEED MAX USED BORROWED WAITING",
        "a a 1 20 cpu - 0 cpu 0 cpu 20 cpu",
        "b b 1 10 cpu 20 cpu 20 cpu 10 cpu 5 cpu",
    ]
    fields = gauges(fleet).by("field", "dunnage_quota_resources", quota="b")
    assert fields == {"guaranteed": 10, "max": 20, "used": 20, "borrowed": 10, "waiting": 5}


def test_only_so_many_quotas_get_series():
    found = gauges(Fleet([quota(f"q{number}") for number in range(MOST_NAMED["quotas"] + 3)]))
    assert len(found.by("quota", "dunnage_quota_waiting_workloads")) == MOST_NAMED["quotas"]
    assert found.by("kind", "dunnage_omitted")["quotas"] == 3


def test_gang_goes_from_waiting_to_being_evicted(fleet, cli):
    def stage():
        (shown,) = cli("get", "gangs", "-o", "json").json
        assert gauges(fleet).by("state", "dunnage_gangs")[shown["state"]] == 1
        return shown["state"], shown["started"], shown.get("reason")

    assert stage()[:2] == ("waiting", 0)
    assert "new is evicted" in stage()[2]
    fleet.end_victims()
    fleet.schedule()
    assert stage() == ("starting", 2, None)
    fleet.confirm()
    assert stage() == ("running", 2, None)
    fleet.see(workload("critical", 10, priority=2_000_000_000, preempts=True))
    fleet.see(workload("old", 10, on="n1", project="b", preemptible=False))
    fleet.schedule()
    assert stage() == ("evicting", 0, "critical has a higher priority and takes its place")


def test_room_that_is_being_freed_overbooks_no_node(fleet, cli):
    shown = cli("get", "nodes", "-o", "json").json[1]
    assert (shown["reserved"], shown["freeing"], shown["overBudget"]) == ({"cpu": 10}, {"cpu": 10}, False)
    found = gauges(fleet)
    assert found.by("bound", "dunnage_nodes_over")["limit"] == 0
    cpu = found.by("field", "dunnage_fleet_resources", resource="cpu")
    assert (cpu["total"], cpu["reserved"]) == (30, 20)
    assert found.by("state", "dunnage_victims") == {"ending": 1, "overdue": 0}


def test_explain_gives_every_rung_and_changes_nothing(fleet, cli):
    before = {name: dict(table) for name, table in fleet.state.tables.items()}
    taken = {rung["name"]: rung["taken"] for rung in cli("explain", "g0", "-o", "json").json["ladder"]}
    assert taken == {"wait": True, "move": False, "evict": True, "grow": False, "hold": False}
    assert "evict no it does not ask to preempt" in rows(cli("explain", "extra"))
    assert before == fleet.state.tables


@pytest.mark.parametrize("requeue", [False, True])
def test_victim_is_told_who_took_its_place_before_and_after_it_ends(fleet, cli, requeue):
    taker = cli("explain", "new", "-o", "json").json["eviction"]["for"]
    assert f"{taker} is owed borrowed room" in cli("explain", "new").out
    fleet.end_victims(requeue=requeue)
    fleet.schedule()
    assert f"{taker} is owed borrowed room" in cli("explain", "new").out
    assert cli("explain", "new", "-o", "json").json["state"] == ("unschedulable" if requeue else "evicted")


def test_export_keeps_the_new_objects_and_leaves_an_eviction_to_be_decided_again(fleet):
    file = exported(fleet.state)
    assert (len(file.quotas), len(file.budgets)) == (2, 1)
    assert exported(load(file, fleet.now)) == file
    assert [victim.workload for victim in plan_fleet(file, fleet.now).evictions] == ["new"]
    fleet.see(file.reports())
    assert fleet.state.workloads["new"].ending


def test_events_put_the_new_facts_in_words(fleet):
    told = {fact.TYPE: _event_text(fact) for fact in fleet.facts}
    assert told["quota.updated"] == "b is guaranteed 10 cpu, and may have at most 20 cpu"
    assert told["budget.updated"] == "web allows 1 eviction"
    assert told["workload.evicted"].startswith("new from n2, since g")
    assert "is kept for it" in told["room.reserved"]


def test_plan_lists_and_counts_the_evictions_of_the_example(cli):
    shown = rows(cli("plan", Path(__file__).parents[2] / "examples" / "tenants.yaml"))
    assert "sweep n1 train-0 train-0 is owed borrowed room and takes its place" in shown
    assert "2 placed, 1 unschedulable, 0 grants, 0 moves, 1 eviction," in "\n".join(shown)
