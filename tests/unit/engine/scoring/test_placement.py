import pytest
from msgspec import ValidationError

from dunnage.engine.planners import Share
from dunnage.engine.planners.scheduler import Scheduler
from dunnage.engine.rules import Invalid, Refused
from dunnage.engine.rules.ledger import Ledger
from dunnage.engine.scoring.steps.catalog import WEIGHERS
from dunnage.plugin import Weigher
from dunnage_schemas.codec import decode, encode
from dunnage_schemas.facts import Fact
from dunnage_schemas.inbound import NodeRemoval, PlacementFailure, WorkloadRemoval
from dunnage_schemas.records import Filtered
from tests.support.fleets import GI, Fleet, anti, node, nodes, policy, workload


def scheduled(*events):
    fleet = Fleet(*events)
    fleet.schedule()
    return fleet


@pytest.mark.parametrize(("pipeline", "winner"), [("pack", "n3"), ("spread", "n1"), ("peak", "n2")])
def test_each_pipeline_has_its_own_taste(pipeline, winner):
    loads = [workload("a", cpu=7, on="n2"), workload("b", cpu=9, on="n3")]
    assert scheduled(policy(pipeline=pipeline), nodes(3), loads, workload("w")).where("w") == winner


@pytest.mark.parametrize(
    ("cpu", "memory", "score"),
    [(4, "32Gi", 0.75), (8, "32Gi", 1.0), (9, "32Gi", 0.5), (10, "32Gi", 0.0), (8, "16Gi", 0.75)],
)
def test_the_peak_curve_is_the_lower_of_cpu_and_memory(cpu, memory, score):
    fleet = scheduled(
        policy(pipeline="peak"), node("n1", memory="40Gi"), workload("w", cpu=cpu, memory=memory)
    )
    assert fleet.state.explanations["w"].winner.score == score


def test_the_peak_curve_is_scaled_by_size_against_the_largest_node():
    fleet = scheduled(policy(pipeline="peak"), node("n1", cpu=10), workload("a", cpu=4))
    fleet.see(WorkloadRemoval(name="a"), node("huge", cpu=40, cordoned=True), workload("b", cpu=4))
    fleet.schedule()
    assert fleet.state.explanations["b"].winner.scores == {"peak": 0.75 / 4}


def test_a_configured_pipeline_takes_parameters_and_multipliers():
    weighers = [{"name": "peak", "multiplier": 2, "params": {"scorePeak": 0.5}}]
    fleet = scheduled(
        policy(pipeline="mine", pipelines={"mine": {"weighers": weighers}}), nodes(1), workload("w", 5)
    )
    assert (fleet.state.explanations["w"].pipeline, fleet.state.explanations["w"].winner.score) == ("mine", 2)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"pipeline": "sprad"}, "did you mean 'spread'"),
        (
            {"pipelines": {"x": {"filters": [{"name": "nope"}]}}},
            r"pipelines.x.filters\[0\]: there is no filter",
        ),
        ({"pipelines": {"x": {"weighers": [{"name": "peak", "params": {"scorePeak": 2}}]}}}, "scorePeak"),
    ],
)
def test_a_policy_that_names_what_does_not_exist_is_invalid(fields, cause):
    with pytest.raises(Invalid, match=cause):
        Fleet(policy(**fields))


def test_ties_go_to_the_first_name_whatever_the_order_of_arrival():
    assert scheduled(node("b"), node("c"), node("a"), workload("w")).where("w") == "a"


@pytest.mark.parametrize(
    ("bad", "wants", "cause"),
    [
        ({"ready": False}, {}, "1 not ready"),
        ({"cordoned": True}, {}, "1 cordoned"),
        (
            {"labels": {"model": "P100"}},
            {"selector": {"model": ["T4", "V100"]}},
            "1 without the label model=T4|V100",
        ),
        ({}, {"traits": ["FAST"]}, "1 without the trait FAST"),
        ({"traits": ["SLOW"]}, {"forbiddenTraits": ["SLOW"]}, "1 with the forbidden trait SLOW"),
        (
            {"taints": [{"key": "db", "value": "a"}]},
            {"tolerations": [{"key": "db", "value": "b"}]},
            "1 with the taint db",
        ),
        ({"cpu": 0.5}, {}, "1 short of cpu"),
        ({}, {"gpu": 1}, "1 without any gpu"),
    ],
)
def test_a_refusal_names_its_cause_and_a_suitable_node_ends_it(bad, wants, cause):
    fleet = scheduled(node("bad", **bad), workload("w", **wants))
    assert fleet.state.workloads["w"].state == "unschedulable"
    assert cause in fleet.state.workloads["w"].reason
    taints = [{"key": "db", "value": "b"}] if "tolerations" in wants else []
    fleet.see(node("good", gpu=1, labels={"model": "V100"}, traits=["FAST"], taints=taints))
    fleet.schedule()
    assert (fleet.where("w"), fleet.state.workloads["w"].reason) == ("good", None)


def test_a_refusal_gives_each_count_and_the_smallest_shortfall():
    small = [node(f"m{size}", memory=f"{size}Gi", traits=["T"]) for size in (8, 14, 12)]
    fleet = scheduled(small, nodes(2, memory="64Gi"), workload("w", memory="16Gi", traits=["T"]))
    explanation = fleet.state.explanations["w"]
    assert explanation.filters == (
        Filtered(filter="traits", removed=2),
        Filtered(filter="capacity", removed=3),
    )
    assert (explanation.nearest_miss.node, explanation.nearest_miss.short) == ("m14", {"memory": 2 * GI})
    assert (
        explanation.reason
        == "0 of 5 nodes fit: 2 without the trait T, 3 short of memory; the nearest, m14, lacks 2Gi memory"
    )


def test_a_placement_gives_the_scores_the_runner_up_and_the_nearest_miss():
    fleet = scheduled(node("a", 4), node("b", 8), node("c", 1), node("d", ready=False), workload("w", cpu=2))
    explanation = fleet.logged("workload.placed")[0].explanation
    assert (explanation.winner.node, explanation.winner.scores) == ("a", {"fullness": 0.005})
    assert (explanation.runner_up.node, explanation.runner_up.score) == ("b", 0.0025)
    assert [(one.filter, one.removed) for one in explanation.filters] == [("readiness", 1), ("capacity", 1)]
    assert (explanation.nearest_miss.node, explanation.nearest_miss.short) == ("c", {"cpu": 1000})


def test_a_reason_is_renewed_when_other_filters_stop_the_workload():
    fleet = scheduled(workload("w", cpu=20))
    assert fleet.state.workloads["w"].reason == "the fleet has no nodes"
    fleet.see(nodes(2))
    fleet.schedule()
    assert "2 short of cpu" in fleet.state.workloads["w"].reason
    fleet.see(node("n3"))
    assert fleet.schedule() == []


def test_capacity_is_exact_to_the_last_unit():
    fleet = scheduled(node("n", cpu=3, overcommit={"cpu": 1.1}), workload("a", "3300m"), workload("b", "1m"))
    assert fleet.where() == {"a": "n", "b": None}
    fleet = scheduled(node("n", memory=2**59), workload("a", memory=2**59 + 1), workload("b", memory=2**59))
    assert fleet.where() == {"a": None, "b": "n"}


def test_enormous_observed_overload_does_not_wrap_round_into_room():
    hogs = [workload(f"hog{number}", memory=2**60, cpu=0, on="n") for number in range(16)]
    assert scheduled(node("n", memory="1Gi"), hogs, workload("w", memory=1)).where("w") is None


def test_shares_fill_the_tightest_device_and_never_span_two():
    shares = [
        workload(name, gpu=share) for name, share in zip("abcde", (0.6, 0.7, 0.3, 0.5, 0.4), strict=True)
    ]
    fleet = scheduled(node("n", gpu=2), shares)
    devices = {name: one.devices.get("gpu") for name, one in fleet.state.workloads.items()}
    assert devices == {"a": (0,), "b": (1,), "c": (1,), "d": None, "e": (0,)}


def test_whole_devices_must_be_wholly_free():
    running = [workload(f"r{number}", gpu=0.1, on="n", devices={"gpu": [number]}) for number in (0, 2)]
    fleet = scheduled(node("n", gpu=4), running, workload("three", gpu=3), workload("two", gpu=1.5))
    assert (fleet.where("three"), fleet.state.workloads["two"].devices) == (None, {"gpu": (1, 3)})


def test_a_workload_without_devices_leaves_the_node_with_free_ones_alone():
    assert scheduled(node("a", cpu=2, gpu=1), node("b", cpu=64), workload("w")).where("w") == "b"


def test_anti_affinity_admits_max_per_node():
    fleet = scheduled(nodes(2), [workload(f"w{number}", group=anti(most=2)) for number in range(5)])
    assert list(fleet.where().values()) == ["n1", "n1", "n2", "n2", None]
    assert "2 at the limit of the anti-affinity group g" in fleet.state.workloads["w4"].reason


def test_a_resident_s_stricter_limit_binds_a_newcomer():
    assert (
        scheduled(nodes(1), workload("a", on="n1", group=anti()), workload("b", group=anti(most=5))).where(
            "b"
        )
        is None
    )


def test_affinity_waits_for_its_group_s_node_and_is_free_once_the_group_is_gone():
    together = {"name": "g", "policy": "affinity"}
    fleet = scheduled(
        nodes(2),
        workload("fill", 8, on="n2"),
        workload("a", on="n2", group=together),
        workload("b", 5, group=together),
    )
    assert fleet.where("b") is None
    fleet.see(WorkloadRemoval(name="a"))
    fleet.schedule()
    assert fleet.where("b") == "n1"


@pytest.mark.parametrize(
    ("kind", "pipeline", "used"), [("soft-anti-affinity", "pack", 2), ("soft-affinity", "spread", 1)]
)
def test_soft_groups_outweigh_the_pipeline_but_refuse_nothing(kind, pipeline, used):
    members = [workload(f"w{number}", group={"name": "g", "policy": kind}) for number in range(4)]
    places = set(scheduled(policy(pipeline=pipeline), nodes(2), members).where().values())
    assert (len(places), None in places) == (used, False)


def test_a_soft_taint_is_the_last_choice():
    soft = node("a", taints=[{"key": "k", "effect": "PreferNoSchedule"}])
    assert scheduled(soft, node("b"), workload("x", 6), workload("y", 6)).where() == {"x": "b", "y": "a"}


@pytest.mark.parametrize(("migratable", "places"), [(True, "n1 n2 n1 n2"), (False, "n1 n1 n2 n2")])
def test_the_watermark_never_limits_placement_and_is_heeded_only_to_spare_a_move(migratable, places):
    fleet = scheduled(
        policy(watermark=0.5), nodes(2), [workload(name, 4, migratable=migratable) for name in "abcd"]
    )
    assert list(fleet.where().values()) == places.split()


@pytest.mark.parametrize(
    ("change", "node_after"),
    [
        ({"cpu": 4}, "n1"),
        ({"cpu": 5}, "n2"),
        ({"cpu": 50}, None),
        ({"traits": ["T"]}, "n2"),
        ({"gpu": 0.9}, "n2"),
    ],
)
def test_a_placement_is_checked_again_if_the_workload_changes_before_it_starts(change, node_after):
    running = workload("r", 6, gpu=0.5, on="n1")
    fleet = scheduled(node("n1", gpu=1), node("n2", gpu=1, traits=["T"]), running, workload("w", gpu=0.5))
    fleet.see(workload("w", **{"gpu": 0.5} | change))
    fleet.schedule()
    assert fleet.where("w") == node_after
    assert not fleet.state.overloaded_resources(fleet.state.nodes["n1"])


def test_a_repeated_failure_that_names_its_revision_spares_the_next_placement():
    fleet = scheduled(nodes(1), workload("w"))
    failure = PlacementFailure(workload="w", revision=fleet.state.revision)
    fleet.see(failure)
    fleet.schedule()
    assert (fleet.see(failure), fleet.where("w")) == ([], "n1")


def test_no_amount_is_too_large_to_explain():
    with pytest.raises(ValidationError, match="too large once it is divided"):
        workload("w", memory="10Pi", overcommit={"memory": 0.001})
    fleet = scheduled(node("n", memory=1), workload("hog", memory=2**60, on="n"), workload("w", memory=2**60))
    assert decode(encode(fleet.facts[-1]), Fact).explanation.nearest_miss.short == {"memory": 2**60}


def test_freed_room_goes_by_priority_and_then_age():
    waiting = [
        workload("low", 10, createdAt="2020-01-01T00:00:00Z"),
        workload("young", 9, priority=5, createdAt="2025-01-01T00:00:00Z"),
        workload("old", 10, priority=5, createdAt="2024-01-01T00:00:00Z"),
    ]
    fleet, holder = scheduled(nodes(1), workload("first", 10, on="n1"), waiting), "first"
    for expected in ("old", "young", "low"):
        fleet.see(WorkloadRemoval(name=holder))
        assert [action.workload for action in fleet.schedule()] == [expected]
        holder = expected


def test_a_change_that_cannot_help_logs_nothing():
    fleet = scheduled(nodes(1), workload("a", 3, on="n1"), workload("b", 3, on="n1"), workload("big", 9))
    fleet.see(WorkloadRemoval(name="a"))
    assert fleet.schedule() == []


def test_a_failed_placement_frees_its_room_and_is_tried_elsewhere():
    fleet = scheduled(nodes(2), workload("w"))
    assert fleet.see(PlacementFailure(workload="w", reason="no image")) == ["workload.released"]
    assert fleet.reserved("n1") == 0
    fleet.schedule()
    assert fleet.where("w") == "n2"
    assert fleet.see(PlacementFailure(workload="w", node="n1")) == []


def test_a_placement_that_keeps_failing_backs_off():
    fleet = scheduled(nodes(1), workload("w"))
    for _ in range(2):
        fleet.see(PlacementFailure(workload="w"))
        fleet.schedule()
    assert fleet.where("w") is None
    fleet.wait(seconds=1)
    fleet.schedule()
    assert fleet.where("w") == "n1"


def test_a_removed_node_releases_placements_but_not_what_was_seen_running():
    fleet = scheduled(nodes(2), workload("running", on="n1"), workload("placed"))
    fleet.see(NodeRemoval(name="n1"))
    fleet.schedule()
    assert fleet.where() == {"running": "n1", "placed": "n2"}


def test_a_proposal_is_refused_only_when_it_no_longer_holds():
    fleet = Fleet(nodes(1), workload("a", 4), workload("b", 4))
    first, second = Scheduler().plan(fleet.state, fleet.now).actions
    fleet.see(workload("intruder", 4, on="n1"))
    fleet.accept(first)
    with pytest.raises(Refused, match="n1 is short of cpu"):
        fleet.accept(second)
    with pytest.raises(Refused, match="already on n1"):
        fleet.accept(first)


def test_a_proposal_for_an_earlier_namesake_is_refused():
    fleet = Fleet(nodes(1), workload("w"))
    proposals = Scheduler().plan(fleet.state, fleet.now).actions
    fleet.see(WorkloadRemoval(name="w"), workload("w"))
    with pytest.raises(Refused, match="gone"):
        fleet.accept(proposals)


def test_a_workload_is_not_parked_once_it_fits():
    fleet = Fleet(workload("w"))
    proposals = Scheduler().plan(fleet.state, fleet.now).actions
    fleet.see(nodes(1))
    with pytest.raises(Refused, match="fits now"):
        fleet.accept(proposals)


def shares(fleet):
    plans = (Scheduler().plan(fleet.state, fleet.now, Share(index, 3)) for index in range(3))
    return [[action.workload for action in plan.actions] for plan in plans]


def decide_together(fleet):
    """Three replicas decide on the same state until nothing waits. Returns the ledger's refusals."""
    refusals, ledger = [], Ledger(fleet.now)
    while plans := [
        a for n in range(3) for a in Scheduler().plan(fleet.state, fleet.now, Share(n, 3)).actions
    ]:
        refusals += ledger.judge(fleet.state, fleet.now, proposals=plans).refusals
    return refusals


def test_replicas_do_not_collide_in_a_burst():
    spread = [{"peers": {"labels": [{"key": "app", "values": ["x"]}]}, "topologyKey": "zone"}]
    fleet = Fleet(
        [node(f"n{number}", labels={"zone": "ab"[number % 2]}) for number in range(60)],
        [workload(f"plain{number}") for number in range(90)],
        [workload(f"spread{number}", labels={"app": "x"}, spread=spread) for number in range(20)],
        [workload(f"apart{number}", group=anti()) for number in range(5)],
    )
    assert decide_together(fleet) == []
    assert all(fleet.where().values())
    assert fleet.state.explanations["plain0"].winner.scores["own-share"] == 0.125


def test_a_replica_falls_back_on_the_nodes_of_the_others():
    fleet = Fleet(nodes(1, cpu=40), [workload(f"w{number}") for number in range(40)])
    assert decide_together(fleet) == []
    assert set(fleet.where().values()) == {"n1"}


def test_replicas_pack_a_few_workloads_as_one_scheduler_would():
    fleet = Fleet(nodes(9), [workload(f"w{number}") for number in range(10)])
    decide_together(fleet)
    assert set(fleet.where().values()) == {"n1"}


def test_replicas_share_new_workloads_without_overlap():
    names = [f"w{number:02}" for number in range(30)]
    parts = shares(Fleet(nodes(9), [workload(name) for name in names]))
    assert all(parts)
    assert sorted(name for part in parts for name in part) == names


def test_one_replica_decides_where_priorities_differ():
    assert shares(Fleet(nodes(1), [workload(f"w{n}", priority=n) for n in range(4)])) == [
        ["w3", "w2", "w1", "w0"],
        [],
        [],
    ]


@pytest.mark.parametrize(("column", "each"), [("where", 1), ("of_nodes", 100)])
def test_plug_ins_may_score_with_masks_and_small_counts(monkeypatch, column, each):
    class Second(Weigher, frozen=True):
        name = "second"

        def scores(self, nodes, shape, rows):
            return getattr(nodes, column)("second", lambda node: each * (node.name == "n2"), rows)

    monkeypatch.setitem(WEIGHERS._kinds, "second", Second)
    twice = {"weighers": [{"name": "second"}, {"name": "second", "alias": "again"}]}
    fleet = scheduled(policy(pipeline="twice", pipelines={"twice": twice}), nodes(2), workload("w"))
    winner = fleet.state.explanations["w"].winner
    assert (winner.node, winner.score) == ("n2", 2 * each)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("basis", ["size", "shape"])
@pytest.mark.parametrize("score", [float("nan"), float("inf"), 1e39, -1e39])
def test_a_score_that_no_fact_could_hold_is_an_error_that_names_the_pipeline(monkeypatch, basis, score):
    class Wild(Weigher, frozen=True):
        name = "wild"
        cached_by = basis

        def scores(self, nodes, shape, rows):
            return nodes.present[rows].choose([0, score])

    monkeypatch.setitem(WEIGHERS._kinds, "wild", Wild)
    own = policy(pipeline="own", pipelines={"own": {"weighers": [{"name": "wild"}]}})
    with pytest.raises(ValueError, match="pipeline own gave a score that is NaN or beyond"):
        scheduled(own, nodes(2), workload("w"))
