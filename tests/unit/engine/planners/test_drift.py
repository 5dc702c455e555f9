"""`fixViolations` mends a hard spread and returns workloads to preferred nodes, and neither is urgent."""

from itertools import product

import pytest
from msgspec.structs import replace

from dunnage_schemas.inbound import MoveRequest, WorkloadRemoval
from tests.support import audit
from tests.support.fleets import Fleet, moved, node, policy, reservation, vm, workload

FIX = policy(fixViolations=True)
WEB = {"labels": [{"key": "app", "values": ["web"]}]}
SPOT = {"labels": {"kind": "spot"}}


def prefers(kind="spot", weight=50, **more):
    return {"anyOf": [[{"key": "kind", "values": [kind]}]], "weight": weight, **more}


def zones(*names):
    return [node(name, labels={"zone": name[0]}) for name in names]


def replicas(counts, *keys, skew=1, **fields):
    rules = [{"peers": WEB, "topologyKey": key, "maxSkew": skew} for key in keys or ["zone"]]
    return [
        vm(f"{on}-{number}", 1, on, labels={"app": "web"}, spread=rules, **fields)
        for on, count in counts.items()
        for number in range(count)
    ]


def settle(fleet):
    moves = []
    while planned := moved(fleet.deschedule()):
        moves += planned
        fleet.finish_moves()
    audit.assert_no_double_booking(fleet.facts)
    return moves


@pytest.mark.parametrize("skew", [1, 2])
@pytest.mark.parametrize(
    "counts", [(4, 0, 0), (3, 3, 0), (2, 2, 0), (6, 1, 0), (5, 4, 1), (2, 1, 1), (7, 0, 2)]
)
def test_a_skewed_spread_is_mended_with_the_fewest_moves(counts, skew):
    fleet = Fleet(FIX, zones(*"abc"), replicas(dict(zip("abc", counts, strict=True)), skew=skew))
    fewest = min(
        sum(max(old - new, 0) for old, new in zip(counts, after, strict=True))
        for after in product(range(8), repeat=3)
        if sum(after) == sum(counts) and max(after) - min(after) <= skew
    )
    assert len(settle(fleet)) == fewest
    after = [list(fleet.where().values()).count(zone) for zone in "abc"]
    assert max(after) - min(after) <= skew


def test_one_move_mends_the_spread_over_zones_and_that_over_nodes():
    fleet = Fleet(FIX, zones("a1", "a2", "b1", "b2"), replicas({"a1": 1, "a2": 2, "b1": 1}, "@name", "zone"))
    assert settle(fleet) == [("a2-1", "a2", "b2")]


def test_the_smallest_replicas_mend_a_spread_and_so_leave_each_other_room():
    large = replace(replicas({"a": 4})[-1], requests=vm("large", 7, "a").requests)
    fleet = Fleet(FIX, zones("a"), node("b", 7, labels={"zone": "b"}), replicas({"a": 3}), large)
    assert settle(fleet) == [("a-2", "a", "b"), ("a-1", "a", "b")]


def test_a_move_waits_for_an_earlier_one_that_it_would_cancel():
    rules = [{"peers": WEB, "topologyKey": "@name", "maxSkew": 1}]
    web = {"labels": {"app": "web"}}
    fleet = Fleet(FIX, node("a"), node("b", traits=["T"]), node("c"), node("d", traits=["U"]))
    fleet.see(
        vm("first", 1, "a", traits=["T"], spread=rules, **web), vm("second", 1, "c", traits=["U"], **web)
    )
    fleet.see([workload(f"on-{host}", on=host, **web) for host in "abd"])
    assert settle(fleet) == [("first", "a", "b"), ("second", "c", "d")]
    assert {fact.outcome for fact in fleet.logged("move.finished")} == {"succeeded"}


def test_a_spread_that_cannot_be_mended_gets_a_note():
    fleet = Fleet(FIX, zones(*"abc"), replicas({"a": 3, "b": 1}), workload("full", 10, on="c"))
    plan = fleet.deschedule()
    assert (plan.actions, list(plan.obstacles)) == ([], [("workload", "a-2")])
    assert "its spread over zone is skewed, but it has no destination" in plan.obstacles["workload", "a-2"]


def test_a_spread_is_not_mended_above_the_watermark_or_while_a_replica_is_yet_to_be_placed():
    load = replicas({"a": 2})
    rules = policy(fixViolations=True, watermark=0.8)
    assert settle(Fleet(rules, zones(*"ab"), load, workload("most", 8, on="b"))) == []
    assert settle(Fleet(FIX, zones(*"ab"), load, replicas({None: 1}))) == []


def test_a_replica_that_another_scheduler_never_places_holds_up_the_mending_only_for_a_while():
    fleet = Fleet(FIX, zones(*"ab"), replicas({"a": 2}), replicas({None: 1}, foreign=True))
    assert settle(fleet) == []
    fleet.wait(minutes=3)
    assert settle(fleet) == [("a-1", "a", "b")]


@pytest.mark.parametrize("kept", ["nothing", "slot", "failover"])
@pytest.mark.parametrize(
    "load",
    [replicas({"a": 2}), [vm("wisher", 1, "a", nodeAffinity=[prefers()])]],
    ids=["spread", "preference"],
)
def test_mending_takes_no_room_that_is_kept(load, kept):
    rules = policy(fixViolations=True, failover=[{"topologyKey": "@name"}] * (kept == "failover"))
    machines = node("a", labels={"zone": "a"}), node("b", labels={"zone": "b", "kind": "spot"}), node("c")
    fleet = Fleet(rules, list(machines), load, workload("vital", 10, on="c", protected=True))
    fleet.see([reservation(cpu=10, count=1)] * (kept == "slot"))
    assert len(settle(fleet)) == (kept == "nothing")


def test_replicas_mend_their_spread_one_at_a_time_and_only_while_the_others_serve():
    service = {"service": "web", "lineage": "web"}
    assert len(moved(Fleet(FIX, zones(*"ab"), replicas({"a": 6}, **service)).deschedule())) == 1
    unready = replicas({"b": 1}, ready=False, **service)
    assert settle(Fleet(FIX, zones(*"ab"), replicas({"a": 5}, **service), unready)) == []


def test_a_workload_returns_to_a_preferred_node_once_that_has_room():
    fleet = Fleet(FIX, node("dear"), node("spot", **SPOT), workload("filler", 10, on="spot"))
    fleet.see([vm(name, 6, "dear", nodeAffinity=[prefers()]) for name in "ab"])
    plan = fleet.deschedule()
    assert (plan.actions, plan.obstacles) == ([], {})
    fleet.see(WorkloadRemoval(name="filler"))
    assert settle(fleet) == [("a", "dear", "spot")]
    fleet.wait(days=2)
    assert settle(fleet) == []


def test_it_goes_straight_to_the_node_that_it_prefers_most():
    machines = [node(kind, labels={"kind": kind}) for kind in ("dear", "good", "spot")]
    wisher = vm("a", 1, "dear", nodeAffinity=[prefers("good", 50), prefers("spot", 51)])
    fleet = Fleet(
        policy(fixViolations=True, pipeline="spread"), machines, wisher, workload("w", 8, on="spot")
    )
    assert settle(fleet) == [("a", "dear", "spot")]


@pytest.mark.parametrize(
    ("rules", "fields", "others"),
    [
        ({"fixViolations": False}, {}, []),
        ({}, {"nodeAffinity": [prefers(imposedBy="its platform")]}, []),
        ({}, {"service": "web", "lineage": "web"}, []),
        ({}, {"service": "web"}, [workload("twin", on="spot", service="web")]),
        ({}, {"deferred": "its budget is used"}, []),
        ({"watermark": 0.8}, {}, [workload("most", 8, on="spot")]),
        ({"consolidate": True}, {}, [workload("anchor", on="dear")]),
        ({"packLeft": {"numAvoid": 0}}, {}, [workload("anchor", on="dear")]),
        ({"headroom": [{"requests": {"cpu": 10}, "selector": {"kind": "spot"}}]}, {}, []),
        ({}, {}, [node("spot", taints=[{"key": "k", "effect": "PreferNoSchedule"}], **SPOT)]),
        (
            {},
            {"group": (near := {"name": "g", "policy": "soft-affinity"})},
            [workload("b", on="dear", group=near)],
        ),
        ({}, {"group": (hard := {"name": "g", "policy": "affinity"})}, [vm("b", 1, "dear", group=hard)]),
        ({}, {"labels": {"app": "web"}}, replicas({"spot": 1}, "@name")),
    ],
)
def test_a_preference_gives_way_to_everything_else(rules, fields, others):
    wisher = vm("a", 1, "dear", **{"nodeAffinity": [prefers()]} | fields)
    fleet = Fleet(
        policy(**{"fixViolations": True} | rules), node("dear"), node("spot", **SPOT), wisher, others
    )
    fleet.pack_left()
    assert settle(fleet) == []


def test_a_preference_makes_no_node_hot():
    wisher = vm("a", 3, "dear", nodeAffinity=[prefers()])
    fleet = Fleet(policy(fixViolations=True, balance={}), node("dear"), node("spot", **SPOT), wisher)
    fleet.measure({"a": 100}, spot=60)
    assert settle(fleet) == []


def test_a_preference_waits_for_the_cool_down():
    fleet = Fleet(
        FIX, node("first"), node("dear"), node("spot", **SPOT), vm("a", 1, "first", nodeAffinity=[prefers()])
    )
    fleet.see(MoveRequest(workload="a", to="dear"))
    fleet.finish_moves()
    assert "it is cooling down" in fleet.deschedule().obstacles["workload", "a"]
    fleet.wait(minutes=11)
    assert settle(fleet) == [("a", "dear", "spot")]
