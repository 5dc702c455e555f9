"""Work that can go anywhere leaves room for work that cannot: in selected domains, and beside devices."""

from random import Random

import pytest
from msgspec.structs import replace

from dunnage.engine.model.shape import shape_of
from dunnage.engine.usage.selections import MAX_SELECTIONS
from dunnage_schemas.inbound import WorkloadRemoval
from tests.support import reference
from tests.support.fleets import Fleet, node, policy, workload

CONFINEMENTS = {
    "selector": lambda rack: {"selector": {"rack": rack}},
    "trait": lambda rack: {"traits": [rack]},
    "rule": lambda rack: {"nodeAffinity": [{"anyOf": [[{"key": "rack", "values": [rack]}]]}]},
}


def racks(names="wxyz", each=3, cpu=12):
    return [
        node(f"{rack}{n}", cpu, labels={"rack": rack}, traits=[rack]) for rack in names for n in range(each)
    ]


def demand(seed, confine, cores=100):
    """Every fourth workload is confined, to each rack in turn."""
    chance, made = Random(seed), []
    while (cores := cores - (cpu := chance.choice([0.5, 1, 1, 2]))) > 0:
        confinement = {} if len(made) % 4 else confine("wxyz"[len(made) // 4 % 4])
        made.append(workload(f"w{len(made)}", cpu, **confinement))
    return made


def is_confined(report):
    return bool(report.selector or report.traits or report.node_affinity)


def left_waiting(fleet):
    fleet.schedule()
    return [name for name, host in fleet.where().items() if host is None]


@pytest.mark.parametrize("pipeline", ["pack", "peak"])
@pytest.mark.parametrize(("seed", "kind"), list(enumerate(CONFINEMENTS)))
def test_confined_workloads_that_wait_behind_all_the_others_find_room(pipeline, seed, kind):
    queue = sorted(demand(seed, CONFINEMENTS[kind]), key=is_confined)
    assert left_waiting(Fleet(policy(pipeline=pipeline), racks(), queue)) == []


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(CONFINEMENTS)))
def test_room_is_kept_for_more_of_what_already_runs(seed, kind):
    fleet = Fleet(racks())
    for report in demand(seed, CONFINEMENTS[kind]):
        fleet.see(report)
        assert left_waiting(fleet) == []


def test_without_the_weigher_packing_starves_a_rack():
    weighers = [{"name": "fullness"}, {"name": "spare-domains", "multiplier": 0}]
    rules = policy(pipeline="own", pipelines={"own": {"weighers": weighers}})
    assert left_waiting(Fleet(rules, racks(), demand(0, CONFINEMENTS["selector"])))


def test_one_large_workload_does_not_take_all_the_room_of_a_small_domain():
    fleet = Fleet(racks("xy", 1), workload("large", 11), workload("bound", 2, selector={"rack": "x"}))
    assert left_waiting(fleet) == []
    assert fleet.state.explanations["large"].runner_up.scores["spare-domains"] < -1


def test_room_for_confined_replicas_is_kept_on_more_than_one_node():
    confined = [workload(f"web{n}", 2, selector={"rack": "x"}, service="web") for n in range(2)]
    fleet = Fleet(racks("x", 2), node("full", 0), [workload(f"w{n}") for n in range(12)], confined)
    fleet.schedule()
    assert {fleet.where("web0"), fleet.where("web1")} == {"x0", "x1"}


def test_scores_agree_with_a_plain_reference_as_a_fleet_fills_and_turns_over():
    chance, fleet = Random(0), Fleet(racks("wxyz", 2, cpu=8))
    for number, report in enumerate(demand(0, CONFINEMENTS["selector"], cores=70)):
        fleet.see(replace(report, service=f"s{number % 5}"))
        ranking = fleet.state.pipeline.rank(shape_of(record := fleet.state.workloads[report.name]))
        totals = dict(zip(map(fleet.state.columns.name, ranking.rows), ranking.totals, strict=True))
        assert totals == pytest.approx(reference.rank(fleet.state, record)[1], abs=1e-8)
        fleet.schedule()
        if chance.random() < 0.2:
            fleet.see(WorkloadRemoval(name=chance.choice(sorted(fleet.where()))))


def test_selections_that_share_nodes_add_up():
    bound = [
        workload(f"{kind}{n}", 2, **confine("x")) for kind, confine in CONFINEMENTS.items() for n in (0, 1)
    ]
    assert left_waiting(Fleet(racks("xy", 1), [workload(f"w{n}") for n in range(8)], bound)) == []


@pytest.mark.parametrize(
    "other", [{"selector": {"rack": ["x", "y"]}, "cpu": 20}, {"selector": {"rack": "x"}, "cpu": 500}]
)
def test_no_room_is_kept_for_what_may_go_anywhere_or_could_never_fit(other):
    fleet = Fleet(racks("xy", 1, cpu=24), workload("w"), workload("other", **other))
    fleet.schedule()
    winner = fleet.state.explanations["w"].winner
    assert (winner.node, list(winner.scores)) == ("x0", ["fullness"])


def test_of_too_many_selections_the_common_ones_count_until_the_rare_ones_go():
    rare = [workload(f"r{n}", selector={"rack": f"none-{n}"}) for n in range(MAX_SELECTIONS)]
    fleet = Fleet(racks("xy", 1), [workload(f"w{n}", 4) for n in range(2)], rare)
    fleet.see([workload(f"bound{n}", 5, selector={"rack": "x"}) for n in range(2)])
    assert len(left_waiting(fleet)) == len(rare)
    assert len(fleet.state.accounts.selections.common()) == 1
    fleet.see(WorkloadRemoval(name="r0"))
    assert len(fleet.state.accounts.selections.common()) == MAX_SELECTIONS


def gpu_fleet(*workloads):
    hosts = node("a", 32, gpu=4, labels={"zone": "a"}), node("b", 64, labels={"zone": "b"})
    fleet = Fleet(*hosts, *workloads)
    fleet.schedule()
    return fleet.where()


def test_replicas_are_not_spread_onto_the_cores_that_free_gpus_are_owed():
    where = gpu_fleet([workload(f"web{n}", 2, service="web") for n in range(8)], workload("train", 32, gpu=4))
    assert where == {f"web{n}": "b" for n in range(8)} | {"train": "a"}


def test_replicas_are_spread_onto_the_cores_that_a_gpu_node_can_spare():
    where = gpu_fleet(
        workload("train", 2, gpu=2, on="a"), [workload(f"web{n}", 6, service="web") for n in range(6)]
    )
    assert list(where.values()).count("a") == 1 + 2


def test_a_workloads_own_soft_spread_does_not_take_a_gpu_nodes_last_cores():
    rule = {"peers": {"labels": [{"key": "app", "values": ["web"]}]}, "soft": True}
    where = gpu_fleet([workload(f"web{n}", 8, labels={"app": "web"}, spread=[rule]) for n in range(10)])
    assert list(where.values()).count("a") == 2


@pytest.mark.parametrize(
    ("rules", "taints"),
    [
        ([{"anyOf": [[{"key": "zone", "values": ["a"]}]], "weight": 1}], []),
        ([], [{"key": "spot", "effect": "PreferNoSchedule"}]),
    ],
)
def test_no_preference_draws_a_job_onto_a_gpu_nodes_last_cores_while_other_room_exists(rules, taints):
    fleet = Fleet(node("a", 32, gpu=4, labels={"zone": "a"}), node("b", 32, taints=taints))
    fleet.see(workload("train", 2, gpu=1, on="a"), [workload(name, 28, nodeAffinity=rules) for name in "xy"])
    fleet.schedule()
    assert (fleet.where("x"), fleet.where("y")) == ("b", "a")


def test_a_gpu_nodes_last_cores_are_taken_when_there_is_no_other_room():
    assert gpu_fleet(workload("first", 64), workload("second", 32)) == {"first": "b", "second": "a"}


def test_of_two_gpu_nodes_neither_loses_its_last_cores_while_the_other_has_room():
    fleet = Fleet(node("a", 16, gpu=2), node("b", 16, gpu=2), [workload(f"w{n}", 4) for n in range(4)])
    fleet.schedule()
    assert (fleet.reserved("a"), fleet.reserved("b")) == (8, 8)


def test_gpu_work_that_can_go_anywhere_leaves_gpus_in_each_selected_zone():
    fleet = Fleet([node(f"{zone}{n}", 64, gpu=4, labels={"zone": zone}) for zone in "abc" for n in range(3)])
    for number in range(27):
        selector = {} if number % 3 else {"zone": "abc"[number // 3 % 3]}
        fleet.see(workload(f"w{number}", gpu=1, selector=selector))
        assert left_waiting(fleet) == []
