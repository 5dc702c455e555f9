from itertools import product
from random import Random

from dunnage.files.tables.records import Stay
from dunnage.simulation.bound import Cover, fewest_nodes
from dunnage.simulation.scenario import Timing, scenario_of
from dunnage_schemas.codec import convert
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.model import Workload
from dunnage_schemas.policy import Policy


def test_one_shape_needs_as_many_nodes_as_its_scarcest_resource():
    cover = Cover([{"cpu": 3, "memory": 10}])
    demands = [(0, 0), (1, 0), (9, 10), (10, 10), (3, 51), (0, 0)]
    assert [cover.fewest({"cpu": cpu, "memory": memory}) for cpu, memory in demands] == [0, 1, 3, 4, 6, 0]


def test_no_node_is_credited_with_the_best_of_two_shapes():
    cover = Cover([{"cpu": 8, "memory": 2}, {"cpu": 2, "memory": 8}])
    assert cover.fewest({"cpu": 40, "memory": 40}) == 8


def test_shapes_with_no_room_need_no_nodes():
    assert Cover([{}]).fewest({}) == 0


def test_bound_is_never_above_the_best_whole_mix_nor_more_than_two_below():
    chance = Random(5)
    for _ in range(20):
        shapes = [{name: chance.randint(2, 9) for name in "abc"} for _ in range(3)]
        cover = Cover(shapes)
        for _ in range(5):
            demand = {name: chance.randint(0, 18) for name in "abc"}
            best = min(
                sum(mix)
                for mix in product(range(10), repeat=3)
                if all(
                    sum(n * one[r] for n, one in zip(mix, shapes, strict=True)) >= demand[r] for r in "abc"
                )
            )
            assert best - 2 <= cover.fewest(demand) <= best


def test_bound_follows_the_trace_and_leaves_out_what_fits_no_node():
    fleet = convert({"nodes": [{"name": "n1", "capacity": {"cpu": 4}}]}, FleetFile)
    trace = [
        Stay(convert({"name": name, "requests": {"cpu": cpu}}, Workload), start, end)
        for name, cpu, start, end in [("a", 3, 0, None), ("huge", 5, 0, None), ("b", 2, 900, 1800)]
    ]
    assert fewest_nodes(scenario_of(fleet, trace, Timing(until=3600)), Policy()).hours() == 1.25
