import pytest

from dunnage.engine.planners.descheduler import Descheduler
from dunnage.engine.planners.notes import note_changes
from dunnage.engine.rules import Refused
from dunnage_schemas.inbound import (
    CancelRequest,
    DrainRequest,
    MoveFinish,
    MoveRequest,
    MoveStart,
    NodeRemoval,
    PauseRequest,
    ResumeRequest,
    SyncStart,
    UndrainRequest,
    WorkloadRemoval,
)
from dunnage_schemas.model import Metric
from tests.support import audit
from tests.support.fleets import Fleet, anti, moved, node, nodes, policy, vm, workload


def steal(value, **about):
    return Metric(name="cpu_steal_pct", value=value, **about)


def moving():
    """A fleet in which `a` is planned to go from n1 to n2, and that move's id."""
    fleet = Fleet(nodes(2), vm("a", 4, "n1", group=anti()), MoveRequest(workload="a"))
    return fleet, fleet.state.workloads["a"].move


def charges(fleet):
    return fleet.reserved("n1"), fleet.reserved("n2")


def refusal(fleet, request):
    assert fleet.see(request) == ["request.refused"]
    return fleet.facts[-1].reason


def test_a_hot_node_sheds_its_oldest_until_enough_is_leaving():
    load = [
        vm(name, 2, "n1", createdAt=f"202{year}-01-01T00:00:00Z")
        for name, year in zip("abcde", "32145", strict=True)
    ]
    fleet = Fleet(policy(watermark=0.7), nodes(2), load)
    assert moved(fleet.deschedule()) == [("c", "n1", "n2"), ("b", "n1", "n2")]
    assert fleet.state.accounts["n1"].migrating == {"cpu": 4000}
    assert moved(fleet.deschedule()) == []


def test_what_the_platform_is_already_migrating_counts_as_leaving():
    fleet = Fleet(policy(watermark=0.7), nodes(2), vm("a", 4, "n1", migrating=True), vm("b", 5, "n1"))
    assert moved(fleet.deschedule()) == []


def test_no_move_when_the_only_feasible_node_is_the_source():
    load = [vm(name, 4, "n1", traits=["T"]) for name in "ab"]
    assert moved(Fleet(policy(watermark=0.5), node("n1", traits=["T"]), node("n2"), load).deschedule()) == []


def test_a_workload_too_big_for_any_watermark_stays_put_and_the_reason_is_reported():
    fleet = Fleet(policy(watermark=0.7), nodes(3), vm("big", 8, "n1"))
    assert [action for _ in range(100) for action in fleet.cycle()] == []
    obstacles = fleet.deschedule().obstacles
    assert "n1 is above its watermark for cpu, but it has no destination" in obstacles["workload", "big"]
    assert "1 where it is now, 2 that it would take above the watermark" in obstacles["workload", "big"]
    assert "no move was found" in obstacles["node", "n1"]


def test_ten_candidates_and_one_free_slot_give_one_move_which_observing_only_notes():
    load = [vm(f"w{number}", 1, "n1") for number in range(10)]
    fleet = Fleet(policy(watermark=0.5), nodes(2), workload("fixed", 4, on="n2"), load)
    before = dict(fleet.state.workloads)
    observed = Descheduler().plan(fleet.state, fleet.now)
    fleet.accept(note_changes(fleet.state, "descheduler", {}, observed.actions))
    assert (fleet.state.workloads, fleet.state.moves) == (before, {})
    assert (
        note_changes(fleet.state, "descheduler", {}, Descheduler().plan(fleet.state, fleet.now).actions) == []
    )
    assert [note.proposed for note in fleet.state.notes.values()] == fleet.deschedule().actions
    assert moved(observed) == [("w0", "n1", "n2")]


def test_two_anti_affine_workloads_never_both_reserve_one_empty_node():
    load = [[vm(f"db{n}", 4, f"n{n}", group=anti()), workload(f"fixed{n}", 5, on=f"n{n}")] for n in (1, 2)]
    fleet = Fleet(policy(watermark=0.8, moves={"perGroup": 2}), nodes(3), load)
    assert moved(fleet.deschedule()) == [("db1", "n1", "n3")]
    assert "anti-affinity" in refusal(fleet, MoveRequest(workload="db2", to="n3"))
    fleet.finish_moves()
    assert moved(fleet.deschedule()) == []
    audit.assert_no_double_booking(fleet.facts)


@pytest.mark.parametrize(
    ("event", "detail"),
    [
        (workload("b", on="n2", group=anti()), "n2 is at the limit of the anti-affinity group g"),
        (workload("b", 7, on="n2"), "n2 is short of cpu"),
        (node("n2", cordoned=True), "n2 is cordoned"),
        (NodeRemoval(name="n2"), "the node n2 was removed"),
        (workload("a", 4, on="n1"), "the workload is no longer migratable"),
        (PauseRequest(), "the fleet was paused"),
        (CancelRequest(workload="a"), "an operator cancelled it"),
    ],
)
def test_a_planned_move_is_cancelled_when_it_no_longer_holds(event, detail):
    fleet, move = moving()
    fleet.see(event, MoveStart(id=move))
    assert (fleet.state.moves[move].state, fleet.state.moves[move].detail) == ("cancelled", detail)
    assert (fleet.where("a"), fleet.state.accounts.of("n2").reservations) == ("n1", set())


def test_a_blocker_goes_first_and_every_step_fits():
    hot = [workload("fixed", 5, on="A"), vm("a", 5, "A", traits=["BIG"])]
    fleet = Fleet(
        policy(watermark=0.8),
        node("A", traits=["BIG"]),
        node("B", traits=["BIG"]),
        node("C"),
        hot,
        vm("b", 6, "B"),
    )
    assert moved(fleet.deschedule()) == [("b", "B", "C")]
    assert moved(fleet.deschedule()) == []
    fleet.finish_moves()
    assert moved(fleet.deschedule()) == [("a", "A", "B")]
    audit.assert_no_double_booking(fleet.facts)


def test_a_node_that_is_idle_but_fully_allocated_is_no_destination():
    idle = [
        workload("sleeper", 10, on="n2"),
        Metric(name="cpu_use_pct", value=5, node="n2"),
        steal(0, node="n2"),
    ]
    assert (
        moved(Fleet(policy(steal={}), nodes(2), idle, vm("a", 1, "n1"), steal(60, workload="a")).deschedule())
        == []
    )


@pytest.mark.parametrize(
    ("end", "node_after"),
    [
        (lambda move: MoveFinish(id=move, outcome="succeeded"), "n2"),
        (lambda move: vm("a", 4, "n2"), "n2"),
        (lambda move: MoveFinish(id=move, outcome="failed"), "n1"),
    ],
)
def test_both_nodes_are_charged_until_the_platform_confirms_the_end(end, node_after):
    fleet, move = moving()
    fleet.see(MoveStart(id=move))
    assert fleet.wait(minutes=31) == ["move.overran"]
    assert (fleet.wait(hours=48), charges(fleet)) == ([], (4, 4))
    fleet.see(end(move), end(move))
    assert (fleet.where("a"), fleet.reserved(node_after), sum(charges(fleet))) == (node_after, 4, 4)


def test_a_running_move_survives_a_pause_and_cannot_be_cancelled():
    fleet, move = moving()
    fleet.see(vm("a", 4, "n1", migrating=True), PauseRequest())
    assert fleet.state.moves[move].state == "running"
    assert "only the platform can end it" in refusal(fleet, CancelRequest(workload="a"))


def test_a_cancelled_move_that_took_place_anyway_is_believed():
    fleet, move = moving()
    fleet.see(CancelRequest(workload="a"), MoveFinish(id=move, outcome="succeeded"))
    assert charges(fleet) == (0, 4)


def test_a_move_reserves_devices_and_hands_them_over():
    fleet = Fleet(
        nodes(2, gpu=2), workload("x", gpu=0.6, on="n2"), vm("a", 1, "n1", gpu=0.6), MoveRequest(workload="a")
    )
    fleet.see(workload("late", gpu=0.6, selector={}), node("n1", gpu=2, cordoned=True))
    fleet.schedule()
    fleet.finish_moves()
    assert (fleet.state.workloads["a"].devices, fleet.where("late")) == ({"gpu": (1,)}, None)


def test_finished_moves_expire_after_a_day_or_go_with_their_workload():
    fleet, move = moving()
    fleet.finish_moves()
    fleet.wait(hours=23)
    assert move in fleet.state.moves
    fleet.wait(hours=2)
    fleet.see(MoveRequest(workload="a"))
    assert len(fleet.state.moves) == 1
    assert fleet.see(WorkloadRemoval(name="a")) == ["move.finished", "workload.removed"]
    assert (fleet.state.moves, charges(fleet)) == ({}, (0, 0))


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (MoveRequest(workload="ghost"), "no such workload"),
        (MoveRequest(workload="fixed"), "not migratable"),
        (MoveRequest(workload="a", to="n1"), "already on n1"),
        (MoveRequest(workload="a", to="n9"), "no node n9"),
        (MoveRequest(workload="a"), "no destination: 0 of 2 nodes fit: 1 short of cpu"),
        (CancelRequest(workload="a"), "no move under way"),
        (DrainRequest(node="n9"), "no such node"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused_with_its_cause(request_, cause):
    assert cause in refusal(Fleet(nodes(2), vm("a", 4, "n1"), workload("fixed", 8, on="n2")), request_)


@pytest.mark.parametrize(
    ("budget", "count"),
    [({"perFleet": 3}, 3), ({"perNode": 1}, 1), ({"perGroup": 2}, 2), ({"perFleet": 0}, 0)],
)
def test_budgets_bound_the_moves_under_way(budget, count):
    load = [vm(f"w{n}", 1, "n1", group={"name": "g", "policy": "soft-affinity"}) for n in range(10)]
    limits = {"perFleet": 9, "perNode": 9, "perGroup": 9} | budget
    fleet = Fleet(policy(watermark=0.5, moves=limits), nodes(3), load)
    assert [len(moved(fleet.deschedule())) for _ in range(2)] == [count, 0]


def test_the_ledger_holds_the_budget_against_two_planners():
    fleet = Fleet(policy(watermark=0.5, moves={"perFleet": 1}), nodes(3), vm("a", 3, "n1"), vm("b", 3, "n1"))
    plan = Descheduler().plan(fleet.state, fleet.now)
    fleet.see(MoveRequest(workload="b", to="n3"))
    with pytest.raises(Refused, match="budget"):
        fleet.accept(plan.actions)


def test_a_moved_workload_cools_down_and_never_returns_to_a_node_that_it_left():
    fleet = Fleet(policy(steal={}), nodes(3), vm("a", 1, "n1"))
    visited = []
    for _ in range(6):
        fleet.wait(minutes=6)
        fleet.see(steal(50, workload="a"))
        visited.append([to for _, _, to in moved(fleet.deschedule())])
        fleet.finish_moves()
    assert visited == [["n2"], [], ["n3"], [], [], []]


def test_the_cycle_breaker_drops_a_workload_whose_history_revisits_a_node():
    fleet = Fleet(policy(steal={}), nodes(3), vm("a", 1, "n1"))
    for to in ("n2", "n1"):
        fleet.see(MoveRequest(workload="a", to=to))
        fleet.finish_moves()
    fleet.wait(hours=1)
    fleet.see(steal(50, workload="a"))
    assert "moved in a cycle" in fleet.deschedule().obstacles["workload", "a"]


def test_after_a_failure_the_next_try_waits_and_goes_elsewhere():
    fleet = Fleet(policy(watermark=0.5), nodes(3), vm("a", 3, "n1"), workload("fixed", 3, on="n1"))
    assert moved(fleet.deschedule()) == [("a", "n1", "n2")]
    fleet.finish_moves("failed")
    assert moved(fleet.deschedule()) == []
    fleet.wait(minutes=11)
    assert moved(fleet.deschedule()) == [("a", "n1", "n3")]


@pytest.mark.parametrize(("value", "age", "count"), [(21, 4, 1), (20, 0, 0), (90, 6, 0)])
def test_steal_moves_a_workload_only_if_it_is_high_and_fresh(value, age, count):
    fleet = Fleet(policy(steal={}), nodes(2), vm("a", 1, "n1"), steal(value, workload="a"))
    fleet.wait(minutes=age)
    assert len(moved(fleet.deschedule())) == count


def test_one_sample_of_a_node_s_steal_moves_one_workload_and_not_to_a_contended_node():
    load = [vm(name, 1, "n1") for name in "abc"]
    fleet = Fleet(policy(steal={}), nodes(3), load, steal(40, node="n1"), steal(30, node="n2"))
    for _ in range(3):
        fleet.cycle()
    assert [(one.workload, one.to) for one in fleet.state.moves.values()] == [("a", "n3")]


@pytest.mark.parametrize(
    ("bad", "fields"),
    [
        ({"labels": {"zone": "b"}}, {"selector": {"zone": "a"}}),
        ({}, {"traits": ["T"]}),
        ({"taints": [{"key": "k", "effect": "NoExecute"}]}, {}),
    ],
)
def test_a_violated_constraint_is_mended_only_if_the_policy_asks(bad, fields):
    fleet = Fleet(
        node("bad", **bad), node("good", labels={"zone": "a"}, traits=["T"]), vm("a", 1, "bad", **fields)
    )
    assert moved(fleet.deschedule()) == []
    fleet.see(policy(fixViolations=True))
    assert moved(fleet.deschedule()) == [("a", "bad", "good")]


def test_broken_groups_are_mended_with_the_fewest_moves():
    together = {"name": "t", "policy": "affinity"}
    load = [vm(name, 1, "n1", group=anti()) for name in "ab"]
    load += [vm(name, 1, on, group=together) for name, on in zip("xyz", ("n2", "n3", "n3"), strict=True)]
    fleet = Fleet(policy(fixViolations=True), nodes(3), load)
    assert [(name, source) for name, source, _ in moved(fleet.deschedule())] == [("b", "n1"), ("x", "n2")]
    fleet.finish_moves()
    assert (fleet.where("x"), moved(fleet.deschedule())) == ("n3", [])


def test_always_migrate_keeps_a_workload_moving():
    fleet = Fleet(nodes(2), vm("a", 1, "n1", alwaysMigrate=True))
    assert [action.to for _ in range(4) for action in fleet.cycle()] == ["n2", "n1", "n2", "n1"]
    for _ in range(60):
        fleet.cycle()
    assert len(fleet.state.moves) == 50


def test_consolidation_empties_the_least_used_nodes_and_reopens_them():
    fleet = Fleet(policy(consolidate=True), nodes(3), vm("a", 2, "n1"), vm("b", 5, "n2"), vm("c", 3, "n3"))
    for _ in range(3):
        fleet.cycle()
    assert set(fleet.where().values()) == {"n2"}
    assert not any(one.drain for one in fleet.state.nodes.values())


@pytest.mark.parametrize("stays", [workload("b", 1, on="n1"), vm("b", 5, "n1")])
def test_consolidation_moves_nothing_off_a_node_that_it_cannot_empty(stays):
    fleet = Fleet(policy(consolidate=True), nodes(2), vm("a", 1, "n1"), stays, workload("c", 6, on="n2"))
    assert fleet.deschedule().actions == []


def test_consolidation_respects_the_watermark():
    assert (
        Fleet(policy(consolidate=True, watermark=0.7), nodes(2), vm("a", 4, "n1"), vm("b", 4, "n2"))
        .deschedule()
        .actions
        == []
    )


def test_a_drain_empties_what_it_can_names_the_rest_and_keeps_the_node_closed():
    load = [vm("a", 4, "n1"), workload("pinned", 1, on="n1")]
    fleet = Fleet(policy(watermark=0.1), nodes(2), load, DrainRequest(node="n1"))
    plan = fleet.drain()
    assert moved(plan) == [("a", "n1", "n2")]
    assert plan.obstacles == {
        ("workload", "pinned"): "pinned should move because n1 is being drained, but it is not migratable"
    }
    fleet.finish_moves()
    fleet.see(node("n1"), workload("new", 7))
    fleet.schedule()
    assert fleet.where("new") is None
    fleet.see(UndrainRequest(node="n1"))
    fleet.schedule()
    assert fleet.where("new") == "n1"


def test_a_drain_gives_up_on_a_workload_whose_moves_keep_failing():
    fleet = Fleet(nodes(2), vm("a", 4, "n1"), DrainRequest(node="n1"))
    for _ in range(3):
        assert moved(fleet.drain())
        fleet.finish_moves("failed")
    assert "its last 3 moves came to nothing" in fleet.drain().obstacles["workload", "a"]


def test_undrain_cancels_the_moves_that_have_not_started():
    fleet = Fleet(nodes(2), vm("a", 4, "n1"), DrainRequest(node="n1"))
    fleet.drain()
    assert fleet.see(UndrainRequest(node="n1")) == ["node.reopened", "move.finished"]


def test_a_pause_starts_no_move_but_still_places_until_resume():
    fleet = Fleet(policy(watermark=0.5), nodes(2), vm("a", 3, "n1"), vm("b", 3, "n1"))
    fleet.deschedule()
    fleet.see(PauseRequest(), workload("new"))
    assert [action.workload for action in fleet.cycle()] == ["new"]
    assert "paused" in refusal(fleet, MoveRequest(workload="a"))
    fleet.see(ResumeRequest())
    assert moved(fleet.deschedule()) == [("a", "n1", "n2")]


def test_neither_the_watermark_nor_a_sync_cancels_a_move_that_still_fits():
    fleet = Fleet(policy(watermark=0.8), nodes(2), vm("a", 5, "n1"), workload("fixed", 4, on="n1"))
    fleet.deschedule()
    (move,) = fleet.state.moves
    fleet.see(workload("late", 4, on="n2"), SyncStart(), MoveStart(id=move))
    assert fleet.state.moves[move].state == "running"


def test_a_report_at_the_version_from_before_a_move_does_not_undo_it():
    fleet = Fleet(nodes(2), vm("a", 4, "n1", version=3), MoveRequest(workload="a"))
    fleet.finish_moves()
    assert (fleet.see(vm("a", 4, "n1", version=3)), charges(fleet)) == ([], (0, 4))


def test_a_drain_does_not_plan_again_what_an_operator_has_just_cancelled():
    fleet = Fleet(nodes(2), vm("a", 4, "n1"), MoveRequest(workload="a"), CancelRequest(workload="a"))
    fleet.see(DrainRequest(node="n1"))
    assert moved(fleet.drain()) == [("a", "n1", "n2")]
    fleet.see(CancelRequest(workload="a"))
    assert "an operator cancelled its move" in fleet.drain().obstacles["workload", "a"]


def test_a_budget_of_zero_closes_no_node():
    load = [vm("a", 1, "n1", group=anti()), workload("b", 5, on="n2")]
    assert Fleet(policy(consolidate=True, moves={"perGroup": 0}), nodes(2), load).deschedule().actions == []


def test_consolidation_prefers_a_destination_that_it_will_not_empty_in_turn():
    load = [vm("a", 1, "n1"), vm("b", 4, "n2"), workload("fixed", 3, on="n3")]
    assert moved(Fleet(policy(consolidate=True), nodes(3), load).deschedule()) == [
        ("a", "n1", "n3"),
        ("b", "n2", "n3"),
    ]


def test_consolidation_begins_with_the_node_that_takes_the_fewest_moves():
    small = [vm(f"small{number}", 1, "n1") for number in range(3)]
    fleet = Fleet(
        policy(consolidate=True), nodes(3), small, vm("large", 5, "n2"), workload("fixed", 4, on="n3")
    )
    assert moved(fleet.deschedule())[0] == ("large", "n2", "n3")
