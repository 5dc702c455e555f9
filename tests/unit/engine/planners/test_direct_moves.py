from dunnage.engine.planners.direct_moves import without_stopovers
from dunnage.engine.planners.dry_run import load, plan_fleet
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.proposals import PlanMove
from tests.support.fleets import START, node, nodes, policy, vm


def shortened(workloads, *routes):
    state = load(FleetFile(nodes=tuple(nodes(4)), workloads=tuple(workloads)), START)
    moves = [
        PlanMove(workload=name, source=source, to=to, cause="consolidation", reason=f"{source} is emptied")
        for name, source, to in map(str.split, routes)
    ]
    with state.speculation():
        return [f"{move.workload} {move.source} {move.to}" for move in without_stopovers(state, moves)]


def test_a_workload_goes_straight_to_its_last_node():
    moves = shortened([vm("a", 2, "n1"), vm("b", 2, "n2")], "a n1 n2", "b n2 n3", "a n2 n3")
    assert moves == ["b n2 n3", "a n1 n3"]


def test_a_workload_whose_room_is_needed_goes_to_its_last_node_at_once():
    moves = shortened([vm("a", 8, "n1"), vm("b", 8, "n2")], "a n1 n3", "b n2 n1", "a n3 n4")
    assert moves == ["a n1 n4", "b n2 n1"]


def test_the_stopover_of_a_swap_stays():
    swap = ["a n1 n3", "b n2 n1", "a n3 n2"]
    assert shortened([vm("a", 8, "n1"), vm("b", 8, "n2")], *swap) == swap


def test_a_plan_does_not_relieve_a_node_onto_one_that_it_then_empties():
    hosts = node("hot"), node("quiet"), node("large", cpu=30)
    workloads = vm("a", 5, "hot"), vm("b", 5, "hot"), vm("c", 2, "quiet"), vm("d", 2, "large")
    rules = policy(watermark=0.8, consolidate=True)
    moves = plan_fleet(FleetFile(nodes=hosts, workloads=workloads, policy=rules), START).moves
    assert sorted((move.workload, move.source, move.to) for move in moves) == [
        ("a", "hot", "large"),
        ("b", "hot", "large"),
        ("c", "quiet", "large"),
    ]
