from collections import Counter
from random import Random
from typing import Any

from dunnage.engine.planners.feasibility import Room
from dunnage.engine.state import State
from dunnage.files.tables.records import Stay
from dunnage.simulation.results import Result
from dunnage.simulation.run import Watch, simulate
from dunnage.simulation.scenario import Timing, scenario_of
from dunnage_schemas.codec import convert
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.model import Workload
from dunnage_schemas.policy import Policy

HOUR = 3600
POOL = {"name": "p", "max": 50, "cost": 2, "template": {"capacity": {"cpu": 4}}}
ONE_POOL = {"pools": [POOL]}


def stay(name: str, cpu: float, start: float = 0, end: float | None = None, **fields: Any) -> Stay:
    written = {"name": name, "requests": {"cpu": cpu}, "migratable": True, **fields}
    return Stay(convert(written, Workload), start, end)


def nodes(count: int, **fields: Any) -> dict[str, Any]:
    return {"nodes": [{"name": f"n{n + 1}", "capacity": {"cpu": 4}, **fields} for n in range(count)]}


def run(
    fleet: dict[str, Any],
    trace: list[Stay],
    policy: dict[str, Any] | None = None,
    watch: Watch = lambda *_: None,
    **timing: float,
) -> Result:
    scenario = scenario_of(convert(fleet, FleetFile), trace, Timing(**{"until": HOUR, **timing}))
    return simulate(scenario, "test", convert(policy or {}, Policy), watch)


def test_workloads_that_predate_the_trace_are_seated_before_the_clock_starts():
    result = run(ONE_POOL, [stay("a", 3), stay("b", 3)])
    assert (result.node_hours, result.cost, result.peak_nodes) == (2, 4, 2)
    assert (result.waiting.count, result.served, result.use) == (0, 1, {"cpu": 0.75})


def test_arrival_that_fits_is_placed_at_its_exact_time():
    result = run(nodes(1), [stay("a", 4, 17, 917)])
    assert (result.waiting.count, result.waiting.max, result.busy_node_hours) == (1, 0, 0.25)
    assert (result.node_hours, result.cost) == (1, None)


def test_arrival_that_needs_a_node_waits_for_the_next_pass_and_the_boot_which_is_paid_for():
    result = run(ONE_POOL, [stay("a", 4, 850)], interval=300, boot_time=900)
    assert (result.waiting.max, result.node_hours, result.busy_node_hours) == (950, 0.75, 0.5)


def test_workload_leaves_at_its_end_even_if_it_waited():
    result = run(nodes(1), [stay("first", 4, 0, 900), stay("second", 4, 600, 1800)])
    assert (result.waiting.max, result.busy_node_hours) == (300, 0.5)
    assert result.served == round(1800 / 2100, 6)


def test_workload_that_never_ran_waited_until_it_left_or_the_run_ended():
    waiting = run(nodes(1), [stay("a", 4), stay("brief", 1, 100, 200), stay("big", 5)]).waiting
    assert (waiting.never_ran, waiting.mean, waiting.max) == (2, 1850, HOUR)
    assert waiting.example == "brief: 0 of 1 nodes fit: 1 short of cpu; the nearest, n1, lacks 1 cpu"


def test_p95_is_the_wait_that_nineteen_in_twenty_do_not_exceed():
    trace = [stay("a", 4), *(stay(f"w{n}", 1, 10, 10 + n) for n in range(1, 21))]
    waiting = run(nodes(1), trace).waiting
    assert (waiting.mean, waiting.p95, waiting.max) == (10.5, 19, 20)


def test_room_that_is_freed_at_a_moment_serves_an_arrival_at_that_moment():
    assert run(nodes(1), [stay("a", 4, 0, 90), stay("b", 4, 90)]).waiting.max == 0


def test_workload_of_no_length_runs_if_there_is_room():
    result = run(nodes(1), [stay("a", 1, 0, 0), stay("b", 1, 5, 5)])
    assert (result.waiting.never_ran, result.busy_node_hours) == (0, 0)


def test_empty_node_is_paid_for_until_its_timer_has_run():
    assert run(ONE_POOL, [stay("a", 4, 0, 1200)]).node_hours == 0.5


def test_move_holds_both_nodes_for_the_move_time():
    trace = [stay("a", 1, node="n1"), stay("b", 2, node="n2")]
    result = run(nodes(2), trace, {"consolidate": True}, move_time=900)
    assert (result.moves, result.busy_node_hours) == (1, 1.25)


def test_next_move_starts_when_the_last_ends_and_not_at_the_next_interval():
    trace = [stay("a", 0.5, node="n1"), stay("b", 0.5, node="n1"), stay("c", 3, node="n2", migratable=False)]
    policy = {"consolidate": True, "moves": {"perNode": 1}}
    result = run(nodes(2), trace, policy, move_time=450, interval=HOUR)
    assert (result.moves, result.busy_node_hours) == (2, 1.25)


def test_move_that_is_overtaken_by_a_departure_is_not_counted():
    trace = [stay("a", 1, 0, 30, node="n1"), stay("b", 2, node="n2")]
    assert run(nodes(2), trace, {"consolidate": True}).moves == 0


def test_stated_use_below_keeps_fuller_pool_nodes_from_being_emptied():
    fleet, trace = nodes(2, pool="p") | ONE_POOL, [stay("a", 2, node="n1"), stay("b", 2, node="n2")]
    assert run(fleet, trace, {"consolidate": True, "autoscaler": {"useBelow": 0.5}}).moves == 0
    assert run(fleet, trace, {"consolidate": True, "autoscaler": {"useBelow": 0.6}}).moves == 1


def test_node_that_boots_slower_than_the_provision_timeout_is_given_up():
    result = run(ONE_POOL, [stay("a", 4, 60)], boot_time=1200)
    assert (result.waiting.never_ran, result.busy_node_hours, result.peak_nodes) == (1, 0, 1)


def test_new_nodes_do_not_take_the_name_of_a_listed_one():
    fleet = {"nodes": [{"name": "p-1", "capacity": {"cpu": 4}, "pool": "p"}], **ONE_POOL}
    assert run(fleet, [stay("a", 4), stay("b", 4)]).node_hours == 2


def test_overcommit_policy_makes_room_and_lowers_the_bound():
    policy = {"overcommit": [{"hasntTrait": "EXCLUSIVE", "overcommit": {"cpu": 2}}]}
    result = run(ONE_POOL, [stay("a", 4), stay("b", 4)], policy)
    assert (result.node_hours, result.bound_node_hours) == (1, 1)


def test_workload_with_a_step_is_granted_its_wish():
    assert run(nodes(1), [stay("a", 3, step={"cpu": 1}, reserved={"cpu": 1})]).use == {"cpu": 0.75}


def test_spike_adds_nodes_then_demand_returns_to_short_lived_work_and_so_does_the_node_count():
    baseline = [stay(f"b{n}", 1, n * 40, n * 40 + 300, migratable=False) for n in range(270)]
    spike = [stay(f"s{n}", 1, HOUR, HOUR + 1200, migratable=False) for n in range(40)]
    counts: dict[float, int] = {}
    run(
        ONE_POOL,
        baseline + spike,
        watch=lambda at, state: counts.update({at: len(state.nodes)}),
        until=3 * HOUR,
    )
    assert [counts[at] for at in (HOUR - 60, HOUR + 900, 2 * HOUR, 3 * HOUR)] == [2, 12, 2, 2]


MIXED_FLEET = {
    "pools": [
        {"name": "plain", "max": 6, "template": {"capacity": {"cpu": 8, "memory": "16Gi"}}},
        {
            "name": "gpu",
            "max": 3,
            "template": {"capacity": {"cpu": 8, "memory": "32Gi"}, "devices": {"gpu": 2}},
        },
    ]
}
EVERYTHING = {"consolidate": True, "watermark": 0.9, "packLeft": {}, "headroom": [{"requests": {"cpu": 1}}]}


def mixed_trace(seed: int) -> list[Stay]:
    chance, trace = Random(seed), []
    for number in range(120):
        requests: dict[str, Any] = {"cpu": chance.randint(1, 4), "memory": f"{chance.randint(1, 9)}Gi"}
        if chance.random() < 0.2:
            requests["gpu"] = chance.choice([0.3, 0.6, 1])
        start = chance.randint(0, 2 * HOUR)
        trace.append(stay(f"w{number}", 0, start, start + chance.randint(60, 2400), requests=requests))
    return trace


def test_recount_at_every_moment_finds_no_node_or_device_over_capacity():
    moving = []

    def recount(_: float, state: State) -> None:
        held: Counter[tuple[str, str]] = Counter()
        shares: Counter[tuple[str, int]] = Counter()
        for one in (*state.workloads.values(), *state.reservations.values()):
            if node := one.node:
                held.update({(node, name): amount for name, amount in one.requests.items()})
                shares.update({(node, number): one.requests["gpu"] for number in one.devices.get("gpu", ())})
        moving.extend(state.reservations)
        for (node, name), amount in held.items():
            offer = state.nodes[node]
            assert amount <= (offer.devices["gpu"] * 1000 if name == "gpu" else offer.capacity[name])
        assert max(shares.values(), default=0) <= 1000

    run(MIXED_FLEET, mixed_trace(1), EVERYTHING, recount, until=3 * HOUR)
    assert any(moving)


def test_same_input_gives_the_same_result():
    first, second = (run(MIXED_FLEET, mixed_trace(2), EVERYTHING) for _ in range(2))
    assert first == second


def test_no_policy_that_serves_everything_beats_the_bound():
    fleet = {"pools": [pool | {"max": 50} for pool in MIXED_FLEET["pools"]]}
    trace = [Stay(one, start // 60 * 60, end) for one, start, end, _ in mixed_trace(3)]
    result = run(fleet, trace, {"consolidate": True}, boot_time=0, until=2 * HOUR)
    assert result.served == 1
    assert all(had >= least for had, least in zip(result.series.nodes, result.series.bound, strict=True))


def test_counting_the_room_before_rehearsing_changes_no_decision(monkeypatch):
    counted = run(MIXED_FLEET, mixed_trace(4), {"consolidate": True}, until=3 * HOUR)
    monkeypatch.setattr(Room, "is_short", lambda *_, **__: False)
    assert counted.moves > 10
    assert run(MIXED_FLEET, mixed_trace(4), {"consolidate": True}, until=3 * HOUR) == counted


def test_a_fenced_node_is_evacuated_and_a_silent_one_is_not():
    fleet, places = nodes(3), {}
    fleet["nodes"][0] |= {"fenced": True}
    fleet["nodes"][1] |= {"ready": False}
    trace = [stay("down", 2, node="n1", migratable=False), stay("maybe", 2, node="n2")]
    run(
        fleet,
        trace,
        watch=lambda _, state: places.update({k: one.node for k, one in state.workloads.items()}),
    )
    assert places == {"down": "n3", "maybe": "n2"}


def test_a_reservation_keeps_its_room_throughout_whatever_its_dates():
    kept = {"name": "r", "project": "shop", "requests": {"cpu": 4}, "until": "1999-01-01"}
    trace = [stay("other", 4, 0, 600), stay("own", 4, 900, project="shop")]
    result = run(nodes(1) | {"reservations": [kept]}, trace)
    assert (result.waiting.max, result.busy_node_hours) == (600, 0.75)
