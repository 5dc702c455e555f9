"""A plan is accepted whole or not at all, and any prefix of its facts can be finished."""

import pytest

from dunnage.engine.planners.scheduler import plan_all_placements
from dunnage.engine.rules import Refused
from dunnage.engine.rules.ledger import Ledger
from dunnage.engine.state import State
from dunnage_schemas.codec import decode, encode
from dunnage_schemas.facts import Fact
from dunnage_schemas.inbound import MoveRequest, NodeRemoval, WorkloadRemoval
from dunnage_schemas.proposals import AtomicPlan, PlanMove
from tests.support import audit
from tests.support.fleets import Fleet, anti, node, nodes, policy, vm, workload


def all_waiting(fleet, *more):
    return AtomicPlan(actions=(*plan_all_placements(fleet.state, fleet.now).actions, *more), reason="a test")


def move(name, source, to):
    return PlanMove(workload=name, source=source, to=to, cause="watermark", reason="a test")


def folded(facts):
    state = State()
    for fact in facts:
        state.apply(decode(encode(fact), Fact))
    return state


def gang_and_move():
    members = [workload(name, 3, gpu=0.6, group=anti()) for name in "abc"]
    fleet = Fleet(nodes(3, gpu=2), members, vm("old", 1, "n1", gpu=0.6))
    before = len(fleet.facts)
    fleet.accept(all_waiting(fleet, move("old", "n1", "n2")))
    return fleet, before


def test_one_fact_reserves_the_room_and_ordinary_facts_consume_it():
    fleet, before = gang_and_move()
    types = [fact.TYPE for fact in fleet.facts[before:]]
    assert types == ["plan.committed", *["workload.placed"] * 3, "move.planned"]
    assert (sorted(map(fleet.where, "abc")), list(fleet.state.reservations)) == (
        ["n1", "n2", "n3"],
        ["move/old"],
    )
    committed = folded(fleet.facts[: before + 1])
    for name in fleet.state.nodes:
        has, ends_with = committed.accounts.of(name), fleet.state.accounts.of(name)
        assert (has.reserved, has.devices) == (ends_with.reserved, ends_with.devices)
    audit.assert_no_double_booking(fleet.facts)


@pytest.mark.parametrize("logged", range(1, 5))
def test_a_ledger_that_takes_over_finishes_the_plan_before_any_event(logged):
    fleet, before = gang_and_move()
    state = folded(fleet.facts[: before + logged])
    audit.assert_counters_equal_a_recount(state)
    facts = Ledger(fleet.now).judge(state, fleet.now, [NodeRemoval(name="n3")]).facts
    left = fleet.facts[before + logged :]
    assert facts[: len(left)] == left
    assert facts[-1].TYPE == "node.removed"


def test_one_action_that_no_longer_holds_refuses_them_all():
    fleet = Fleet(nodes(2, cpu=4), workload("a", 4), workload("b", 4))
    plan = all_waiting(fleet)
    fleet.see(workload("intruder", 1, on="n2"))
    revision = fleet.state.revision
    with pytest.raises(Refused, match="b: n2 is short of cpu"):
        fleet.accept(plan)
    assert (fleet.state.revision, fleet.where("a"), fleet.state.reservations) == (revision, None, {})


def test_the_actions_of_a_plan_count_against_each_other_and_against_the_budget():
    fleet = Fleet(
        policy(moves={"perFleet": 2}), nodes(6, cpu=4), [vm(f"w{n}", 3, f"n{n}") for n in (1, 2, 3)]
    )
    for destinations, refusal in [
        (("n4", "n4"), "w2: n4 is short"),
        (("n4", "n5", "n6"), "w3: the fleet's budget"),
    ]:
        moves = tuple(move(f"w{n}", f"n{n}", to) for n, to in enumerate(destinations, 1))
        with pytest.raises(Refused, match=refusal):
            fleet.accept(AtomicPlan(actions=moves, reason="a test"))
    assert fleet.state.moves == {}


def test_a_repeated_plan_is_refused():
    fleet = Fleet(nodes(1), workload("a"))
    fleet.accept(plan := all_waiting(fleet))
    with pytest.raises(Refused, match="a: the workload is already on n1"):
        fleet.accept(plan)


def test_a_successor_in_a_plan_is_never_charged_twice():
    fleet = Fleet(node("n1"), node("n2", cpu=4), vm("old", 4, "n1", lineage="web"))
    fleet.see(MoveRequest(workload="old", to="n2"))
    fleet.start_moves()
    fleet.see(WorkloadRemoval(name="old"), workload("new", 4, lineage="web"))
    fleet.accept(all_waiting(fleet))
    assert (fleet.where("new"), fleet.reserved("n2"), fleet.state.reservations) == ("n2", 4, {})
    audit.assert_no_double_booking(fleet.facts)


def test_a_plan_whose_later_action_would_get_its_move_cancelled_is_refused():
    spread = [{"peers": {"labels": [{"key": "app", "values": ["x"]}]}}]
    mover = vm("a", 1, "n1", labels={"app": "x"}, spread=spread)
    fleet = Fleet(nodes(2), workload("filler", 8, on="n1"), mover, workload("b", 3, labels={"app": "x"}))
    plan = AtomicPlan(actions=(move("a", "n1", "n2"), *all_waiting(fleet).actions), reason="a test")
    with pytest.raises(Refused, match=r"a: n2 .* would skew its spread"):
        fleet.accept(plan)
