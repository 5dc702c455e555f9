"""What a planner remembers only spares it work."""

from contextlib import nullcontext
from datetime import timedelta

import pytest
from msgspec.structs import replace

from dunnage.engine.planners import demand
from dunnage.engine.planners.autoscaler import Autoscaler, growth
from dunnage.engine.planners.descheduler import Descheduler, move_planner, plan_drains, violations
from dunnage.engine.planners.feasibility import Room
from dunnage.engine.planners.mover import Mover
from dunnage.engine.planners.notes import Notes, note_changes
from dunnage.engine.planners.overcommit import plan_overcommit
from dunnage.engine.planners.packleft import plan_pack_left
from dunnage.engine.scoring.steps import Filter
from dunnage.engine.scoring.steps.catalog import FILTERS
from dunnage.engine.state import State, journal
from dunnage.engine.usage import workload_profile
from dunnage_schemas.inbound import MoveRequest, WorkloadRemoval
from dunnage_schemas.model import Metric
from tests.support.fleets import Fleet, flat, moved, node, nodes, policy, pool, vm, workload
from tests.support.histories import History


class Parity(Filter, frozen=True):
    """A plug-in whose answer for a node depends on the whole fleet."""

    name = "parity"

    def context(self, nodes, shape):
        return int(nodes.population.sum()) // 2 % 2

    def passes(self, nodes, shape, rows):
        return nodes.population[rows] % 2 == self.context(nodes, shape)


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(move_planner, "_TO_EXPLAIN", 0)
    monkeypatch.setattr(move_planner, "_LEAST_EXPLAINED", 1)
    monkeypatch.setattr(move_planner, "_TO_WAIT_FOR", 0)


def reloaded(state):
    copy = State()
    for table, records in state.tables.items():
        for key in sorted(records, reverse=True):
            copy.put(table, key, records[key])
    copy.revision = state.revision
    return copy


def comparable(plan):
    """Of the several reasons that a node may have to stay, a planner keeps the one that it found first."""
    obstacles = {key: words.partition(" is not emptied, because")[0] for key, words in plan.obstacles.items()}
    return plan.actions, obstacles


def plans_checked_against_fresh_planners(fleet):
    """The fresh ones also do without every count that spares a search."""
    state, now = fleet.state, fleet.now
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Room, "shortage", lambda *_, **__: [])
        patch.setattr(Room, "meets", lambda *_: True)
        for module in (demand, growth):
            patch.setattr(module, "slots_without_room", lambda _: None)
        autoscaler = Autoscaler(overcommitting=True, unneeded_since=fleet.autoscaler.unneeded_since)
        drains = plan_drains(state, now)
        fresh = [drains, Descheduler().plan(state, now, drains), autoscaler.plan(state, now)]
        fresh += [plan_overcommit(state, now), plan_pack_left(state)]
    plans = [
        fleet.descheduler.drains(state, now),
        fleet.descheduler.plan(state, now, drains),
        fleet.autoscaler.plan(state, now),
        fleet.rater.plan(state, now),
        fleet.balancer.plan(state),
    ]
    assert list(map(comparable, plans)) == list(map(comparable, fresh))
    assert fleet.autoscaler.unneeded_since == autoscaler.unneeded_since
    return plans


def live_through(history, steps):
    fleet, pick, notes = history.fleet, history.pick, [Notes(f"worker-{number}") for number in range(5)]
    for _ in range(steps):
        abandoned = pick([False] * 7 + [True])
        with fleet.state.speculation() if abandoned else nullcontext():
            history.step()
            plans = plans_checked_against_fresh_planners(fleet)
            for number, plan in enumerate(plans):
                changes = notes[number].changes(fleet.state, plan.obstacles, plan.actions)
                assert changes == note_changes(fleet.state, f"worker-{number}", plan.obstacles, plan.actions)
                noted = pick([changes, changes[1:], []])
            fleet.accept(noted)
            # The policy's moves count on the drains' having gone before.
            fleet.accept(
                [plans[number].actions for number in pick([(), (), (0, 1), (0, 1), (2,), (3,), (4,)])]
            )
        if pick(range(30)) == 0:
            fleet.state = reloaded(fleet.state)


@pytest.mark.parametrize("seed", range(12))
def test_after_any_history_each_plan_is_that_of_a_fresh_planner(seed, as_if_large, monkeypatch):
    monkeypatch.setitem(FILTERS._kinds, Parity.name, Parity)
    # So that `pack` scores by a learned mix in a fleet this small.
    monkeypatch.setattr(workload_profile, "_FEWEST", 4)
    live_through(History(seed, [{"name": Parity.name}] * (seed % 6 == 5)), steps=40)


def zoned(name, zone, cpu):
    return node(name, cpu=cpu, labels={"zone": zone})


def rule(app, **fields):
    return [{"peers": {"labels": [{"key": "app", "values": [app]}]}, "topologyKey": "zone", **fields}]


def peer(**fields):
    return workload("peer", 0, on="tiny", labels={"app": "peer"}, **fields)


# What keeps `w` from the roomy node, and what then frees it, though neither that node nor its own changes.
OPENINGS = {
    "its peer leaves": ({"peerAffinity": rule("peer", apart=True)}, peer(), WorkloadRemoval(name="peer")),
    "its peer changes zones": ({"peerAffinity": rule("peer", apart=True)}, peer(), zoned("tiny", "c", 1)),
    "its peer comes": ({"peerAffinity": rule("peer")}, [], peer()),
    "its opponent leaves": ({}, peer(peerAffinity=rule("w", apart=True)), WorkloadRemoval(name="peer")),
    "its spread evens": (
        {"spread": rule("peer")},
        [peer(), replace(peer(), name="b")],
        WorkloadRemoval(name="b"),
    ),
    "its fellow replica leaves": ({"service": "s"}, peer(service="s"), WorkloadRemoval(name="peer")),
    "its fellow replica changes zones": ({"service": "s"}, peer(service="s"), zoned("tiny", "c", 1)),
    "its soft peer leaves": (
        {"peerAffinity": rule("peer", apart=True, weight=1)},
        peer(),
        WorkloadRemoval(name="peer"),
    ),
    "its fellow replica's node comes up": (
        {"service": "s", "lineage": "s"},
        [replace(zoned("tiny", "c", 1), ready=False), peer(service="s")],
        zoned("tiny", "c", 1),
    ),
    "a sample ages": ({}, Metric(name="cpu_steal_pct", value=50, node="roomy"), timedelta(minutes=6)),
    "a failure is forgotten": ({}, [MoveRequest(workload="w"), "failed"], timedelta(minutes=11)),
}


@pytest.mark.parametrize("cause", [{"watermark": 0.5}, {"consolidate": True}])
@pytest.mark.parametrize(("fields", "before", "opening"), OPENINGS.values(), ids=OPENINGS)
def test_a_change_elsewhere_frees_a_stuck_workload(cause, fields, before, opening, as_if_large, monkeypatch):
    monkeypatch.setattr(move_planner, "_LEAST_EXPLAINED", 0)
    machines = [zoned("own", "a", 10), zoned("roomy", "b", 100), zoned("tiny", "b", 1)]
    load = [vm("w", 6, "own", labels={"app": "w"}, **fields), workload("fixed", on="roomy")]
    fleet = Fleet(policy(**cause, steal={}), machines, load)
    for event in flat([before]):
        if event == "failed":
            fleet.finish_moves(event)
            assert moved(fleet.deschedule()) == []
            fleet.wait(minutes=11)
        else:
            fleet.see(event)
    assert moved(fleet.deschedule()) == []
    if isinstance(opening, timedelta):
        fleet.now += opening
    else:
        fleet.see(opening)
    assert moved(fleet.deschedule()) == [("w", "own", "roomy")]


@pytest.mark.parametrize(
    ("fields", "newcomer", "grows"),
    [({"peerAffinity": rule("peer")}, peer(), True), ({}, peer(peerAffinity=rule("w", apart=True)), False)],
)
def test_a_workload_on_a_real_node_changes_whether_a_pool_would_help(fields, newcomer, grows):
    growing = pool(template={"capacity": {"cpu": 10}, "labels": {"zone": "b"}})
    fleet = Fleet(growing, zoned("tiny", "b", 1), workload("w", 6, labels={"app": "w"}, **fields))
    assert bool(fleet.autoscaler.plan(fleet.state, fleet.now).actions) != grows
    fleet.see(newcomer)
    assert bool(fleet.scale().actions) == grows


def test_an_affinity_group_that_gains_a_new_home_draws_the_members_of_unchanged_nodes():
    group = {"name": "g", "policy": "affinity"}
    fleet = Fleet(policy(fixViolations=True), nodes(2), vm("w", 1, "n1", group=group))
    assert moved(fleet.deschedule()) == []
    fleet.see([workload(name, on="n2", group=group) for name in "ab"])
    assert moved(fleet.deschedule()) == [("w", "n1", "n2")]


def calls_of(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: calls.append(given) or real(*given, **named))
    return calls


def test_only_the_node_that_changed_is_searched_for_violations_again(monkeypatch):
    astray = [workload(f"w{number}", on=f"n{number}", selector={"zone": "a"}) for number in range(1, 9)]
    fleet = Fleet(policy(fixViolations=True), nodes(8), astray)
    assert len(fleet.deschedule().obstacles) == 8
    searched = calls_of(monkeypatch, violations.Violations, "detect_on")
    fleet.see(node("n3", labels={"zone": "a"}))
    assert len(fleet.deschedule().obstacles) == 7
    assert [name for *_, name in searched] == ["n3"]


def test_a_node_that_cannot_be_emptied_is_tried_again_only_once_there_is_room_for_it(monkeypatch):
    large = [vm(f"large{number}", 6, f"n{number}") for number in (1, 2, 3)]
    fleet = Fleet(
        policy(consolidate=True), nodes(4), large, workload("a", 4, on="n4"), workload("b", 4, on="n4")
    )
    assert moved(fleet.deschedule()) == []
    tried = calls_of(monkeypatch, Room, "shortage")
    fleet.see(workload("small", 1, on="n4"))
    assert (moved(fleet.deschedule()), tried) == ([], [])
    fleet.see(WorkloadRemoval(name="a"), WorkloadRemoval(name="small"))
    assert moved(fleet.deschedule()) == [("large1", "n1", "n4")]


def test_a_large_fleet_explains_its_first_stuck_workloads_and_names_the_others(as_if_large):
    fleet = Fleet(
        policy(watermark=0.5), nodes(3), [vm(f"w{number}", 8, f"n{number}") for number in (1, 2, 3)]
    )
    words = [fleet.deschedule().obstacles["workload", f"w{number}"] for number in (1, 2, 3)]
    assert "but it has no destination: 0 of 3 nodes fit" in words[0]
    assert [one.endswith("but it has no destination") for one in words] == [False, True, True]


def test_a_large_fleet_stops_searching_while_the_best_destination_is_busy(as_if_large, monkeypatch):
    astray = [vm(f"w{number}", 1, f"n{number}", selector={"zone": "a"}) for number in range(1, 21)]
    rules = policy(fixViolations=True, moves={"perFleet": 3})
    fleet = Fleet(rules, nodes(20), node("home", cpu=100, labels={"zone": "a"}), astray)
    searches = calls_of(monkeypatch, Mover, "proposal")
    assert (len(moved(fleet.deschedule())), len(searches)) == (2, 2 + 2 * 3)
    for _ in range(10):
        fleet.finish_moves()
        fleet.deschedule()
    assert set(fleet.where().values()) == {"home"}


def test_a_planner_that_has_fallen_far_behind_is_dropped_and_starts_afresh(monkeypatch):
    monkeypatch.setattr(journal, "_MOST_UNREAD", 3)
    fleet = Fleet(policy(overcommit=[{"hasTrait": "T", "overcommit": {"cpu": 2}}]), nodes(5))
    fleet.overcommit()
    fleet.see(nodes(5, traits=["T"]))
    fleet.state.journal().hand_out()
    assert not fleet.state.journal().readers
    assert len(fleet.overcommit().actions) == 5


def test_a_state_keeps_no_journal_once_its_planners_are_gone():
    fleet = Fleet(policy(watermark=0.5, consolidate=True), nodes(2), vm("w", 6, "n1"))
    Descheduler().plan(fleet.state, fleet.now)
    assert fleet.state._journal() is None


def test_a_journal_that_nobody_reads_stays_small(monkeypatch):
    """As in a standby that once led, or while a fleet syncs."""
    monkeypatch.setattr(journal, "_MOST_UNREAD", 10)
    fleet = Fleet(policy(overcommit=[{"hasTrait": "T", "overcommit": {"cpu": 2}}]), nodes(1))
    fleet.overcommit()
    for number in range(50):
        fleet.see(workload(f"w{number}", on="n1"), WorkloadRemoval(name=f"w{number}"))
        assert len(fleet.state.journal().written) <= 10
    fleet.see(node("n1", traits=["T"]))
    assert len(fleet.overcommit().actions) == 1


def test_a_journal_holds_only_the_tables_that_a_reader_follows():
    fleet, notes = Fleet(nodes(1)), Notes("scheduler")
    changes = notes.changes(fleet.state, {("node", "n1"): "words"}, ())
    fleet.see(workload("w", on="n1"))
    fleet.accept(changes)
    assert [table for table, _ in fleet.state.journal().written] == ["notes"]


def test_a_detector_whose_destination_is_busy_does_not_hold_up_the_next(as_if_large):
    astray = [vm(f"w{number}", 1, f"n{number}", selector={"zone": "a"}) for number in range(1, 21)]
    hot = [zoned("hot", "b", 10), zoned("cool", "b", 100), vm("big", 9, "hot", selector={"zone": "b"})]
    rules = policy(fixViolations=True, watermark=0.8, moves={"perFleet": 3})
    fleet = Fleet(rules, nodes(20), zoned("home", "a", 100), astray, hot)
    assert moved(fleet.deschedule())[2:] == [("big", "hot", "cool")]
