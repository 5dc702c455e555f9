"""The counts that spare planners a search change no plan, and the bounds on a pass hold."""

from contextlib import nullcontext
from datetime import timedelta

import pytest
from msgspec.structs import replace

from dunnage.engine.planners import demand
from dunnage.engine.planners.autoscaler import Autoscaler, growth
from dunnage.engine.planners.descheduler import Descheduler, move_planner, plan_drains
from dunnage.engine.planners.feasibility import Room
from dunnage.engine.planners.mover import Mover
from dunnage.engine.planners.overcommit import plan_overcommit
from dunnage.engine.planners.packleft import plan_pack_left
from dunnage.engine.scoring.steps import Filter
from dunnage.engine.scoring.steps.catalog import FILTERS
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


def comparable(plan):
    """Of the several reasons that a node may have to stay, the count and the search find different ones."""
    obstacles = {key: words.partition(" is not emptied, because")[0] for key, words in plan.obstacles.items()}
    return plan.actions, obstacles


def all_plans(fleet):
    state, now, autoscaler = fleet.state, fleet.now, Autoscaler(overcommitting=True)
    autoscaler.unneeded_since.update(fleet.autoscaler.unneeded_since)
    drains = plan_drains(state, now)
    plans = [drains, Descheduler().plan(state, now, drains), autoscaler.plan(state, now)]
    return [*plans, plan_overcommit(state, now), plan_pack_left(state)], autoscaler


def live_through(history, steps):
    fleet, pick = history.fleet, history.pick
    for _ in range(steps):
        with fleet.state.speculation() if pick([False] * 7 + [True]) else nullcontext():
            history.step()
            fleet.see()
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(Room, "is_short", lambda *_, **__: False)
                patch.setattr(Room, "meets", lambda *_: True)
                for module in (demand, growth):
                    patch.setattr(module, "slots_without_room", lambda _: None)
                searched, _ = all_plans(fleet)
            plans, fleet.autoscaler = all_plans(fleet)
            assert list(map(comparable, plans)) == list(map(comparable, searched))
            # The policy's moves count on the drains' having gone before.
            fleet.accept(
                [plans[number].actions for number in pick([(), (), (0, 1), (0, 1), (2,), (3,), (4,)])]
            )


@pytest.mark.parametrize("seed", range(12))
def test_after_any_history_each_plan_is_that_of_a_full_search(seed, as_if_large, monkeypatch):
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


def test_a_detector_whose_destination_is_busy_does_not_hold_up_the_next(as_if_large):
    astray = [vm(f"w{number}", 1, f"n{number}", selector={"zone": "a"}) for number in range(1, 21)]
    hot = [zoned("hot", "b", 10), zoned("cool", "b", 100), vm("big", 9, "hot", selector={"zone": "b"})]
    rules = policy(fixViolations=True, watermark=0.8, moves={"perFleet": 3})
    fleet = Fleet(rules, nodes(20), zoned("home", "a", 100), astray, hot)
    assert moved(fleet.deschedule())[2:] == [("big", "hot", "cool")]
