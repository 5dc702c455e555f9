from collections import Counter

from dunnage_schemas.inbound import DrainRequest
from tests.support.fleets import Fleet, moved, node, nodes, policy, vm, workload

FIVE = [f"n{number}" for number in range(1, 6)]


def five_busy_and_fifteen_empty(*more):
    return Fleet(nodes(20, cpu=32), [vm(f"{host}-{n}", 4, host) for host in FIVE for n in range(6)], *more)


def test_five_drains_use_the_whole_budget_and_no_host_that_is_drained():
    for packing in ([], [policy(packLeft={})]):
        fleet = five_busy_and_fifteen_empty(packing)
        fleet.pack_left()
        fleet.see(DrainRequest(node=FIVE[0], also=tuple(FIVE[1:])))
        for _ in range(3):
            moves = moved(fleet.drain())
            assert Counter(source for _, source, _ in moves) == dict.fromkeys(FIVE, 2)
            assert len({to for _, _, to in moves} - set(FIVE)) == 5
            fleet.finish_moves()
        assert not set(fleet.where().values()) & set(FIVE)


def test_a_move_to_a_host_that_is_drained_a_moment_later_is_called_off():
    fleet = five_busy_and_fifteen_empty()
    for host in FIVE:
        fleet.see(DrainRequest(node=host))
        fleet.drain()
    assert len(fleet.state.active_moves()) == 10
    assert not {move.to for move in fleet.state.active_moves()} & set(FIVE)


def test_no_node_is_closed_if_one_of_them_is_unknown():
    fleet = Fleet(nodes(2))
    assert fleet.see(DrainRequest(node="n1", also=("n2", "n9"))) == ["request.refused"]
    assert fleet.facts[-1].reason == "there is no node n9"


def test_a_drain_waits_for_a_busy_node_that_its_workloads_prefer():
    liking = [{"weight": 1, "anyOf": [[{"key": "disk", "values": ["ssd"]}]]}]
    fleet = Fleet(
        nodes(3),
        node("fast", labels={"disk": "ssd"}),
        [vm(f"{host}-{n}", 1, host, nodeAffinity=liking) for host in ("n1", "n2") for n in range(2)],
        DrainRequest(node="n1", also=("n2",)),
    )
    for _ in range(2):
        assert len(moved(fleet.drain())) == 2
        fleet.finish_moves()
    assert set(fleet.where().values()) == {"fast"}


def test_small_workloads_leave_a_large_one_its_room():
    fleet = Fleet(
        node("n1"),
        node("n2", cpu=6),
        node("n3", cpu=2),
        vm("small", 2, "n1"),
        vm("large", 6, "n1"),
        policy(pipeline="spread"),
        DrainRequest(node="n1"),
    )
    assert moved(fleet.drain()) == [("large", "n1", "n2"), ("small", "n1", "n3")]


def drained(fleet):
    moves = []
    while planned := moved(fleet.drain()):
        moves += planned
        fleet.finish_moves()
    return moves


def scattered_room(*leaving):
    """Each of four hosts has 4 CPUs free. Clearing n3 takes the fewest moves."""
    small = [vm(f"{host}-{n}", 1, host) for host in ("n2", "n4", "n5") for n in range(6)]
    return Fleet(
        nodes(5), small, [vm(f"n3-{n}", 2, "n3") for n in range(3)], *leaving, DrainRequest(node="n1")
    )


def test_several_workloads_move_aside_for_one_that_has_to_leave():
    moves = drained(scattered_room(vm("large", 10, "n1")))
    assert ([source for _, source, _ in moves], moves[-1]) == (["n3"] * 3 + ["n1"], ("large", "n1", "n3"))


def test_room_is_made_for_a_whole_affinity_group_unless_one_of_it_has_to_stay():
    pair = {"name": "pair", "policy": "affinity"}
    fleet = scattered_room(vm("a", 5, "n1", group=pair), vm("b", 3, "n1", group=pair))
    assert (len(drained(fleet)), fleet.where("a"), fleet.where("b")) == (4, "n3", "n3")
    assert drained(scattered_room(vm("a", 5, "n1", group=pair), workload("b", 3, on="n1", group=pair))) == []


def test_nothing_moves_aside_unless_that_is_enough():
    pinned = [workload(f"pinned-{host}", on=host) for host in FIVE[1:]]
    assert drained(scattered_room(vm("large", 10, "n1"), pinned)) == []
