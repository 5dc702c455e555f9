from collections import Counter

from dunnage_schemas.inbound import DrainRequest
from tests.support.fleets import Fleet, moved, node, nodes, policy, vm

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
