from copy import deepcopy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dunnage.engine.model.shape import shape_of
from dunnage.engine.planners.autoscaler import Autoscaler
from dunnage.engine.planners.descheduler import Descheduler, plan_drains
from dunnage.engine.planners.overcommit import plan_overcommit
from dunnage.engine.planners.packleft import plan_pack_left
from dunnage.engine.planners.scheduler import Scheduler, plan_all_placements
from dunnage.engine.scoring.explain import decide
from dunnage.engine.state import State
from dunnage_schemas.codec import decode, encode
from dunnage_schemas.facts import Fact
from tests.support import audit, reference
from tests.support.fleets import Fleet, node, workload
from tests.support.strategies import (
    any_event,
    any_fleet,
    any_policy,
    any_pool,
    any_workload,
    one_of,
    rarely,
    seeded,
)

WORK = [
    "schedule",
    "schedule",
    "schedule_at_once",
    "confirm",
    "drain",
    "deschedule",
    "scale",
    "overcommit",
    "pack_left",
    "start_moves",
    "replace_movers",
    "finish_moves",
    "provide",
]
any_steps = st.lists(any_event | one_of(WORK), min_size=5, max_size=30)


def take(fleet, step):
    return getattr(fleet, step)() if isinstance(step, str) else fleet.see(step)


def everything(state):
    """All that can be seen of a state."""
    nodes = state.columns
    rows = {
        name: (
            nodes.nodes[row],
            nodes.open[row],
            nodes.population[row],
            {
                resource: [getattr(column, field)[row] for field in column.__slots__]
                for resource, column in nodes.resources.items()
                if column.limit[row]
            },
        )
        for name, row in nodes.row_of.items()
    }
    indexes = {name: value for name, value in vars(state).items() if "_by_" in name or name == "flagged"}
    decisions = [decide(state.pipeline, name, shape_of(one)) for name, one in sorted(state.workloads.items())]
    derived = dict(state.accounts), state.accounts.group_nodes, vars(state.backlog), indexes
    return deepcopy((state.revision, state.inbox, state.policy, state.tables, derived, rows, decisions))


@seeded(120)
@given(
    any_policy,
    any_fleet(),
    any_steps,
    st.lists(any_workload(st.just("probe"), st.none()), min_size=1, max_size=3),
)
def test_the_cached_vectorised_pipeline_agrees_with_a_plain_reference(policy, start, steps, probes):
    # Spare nodes make a change to one row a small part of the whole, so that rows are refreshed singly.
    fleet = Fleet(policy, [node(f"z{number}", cpu=0.05) for number in range(12)], start)
    records = [Fleet(probe).state.workloads["probe"] for probe in probes]
    for step in steps:
        take(fleet, step)
        for probe in records:
            explanation = decide(fleet.state.pipeline, "probe", shape_of(probe))
            removed, scores = reference.rank(fleet.state, probe)
            assert {one.filter: one.removed for one in explanation.filters} == removed
            best = sorted(scores, key=lambda name: (-round(scores[name], 9), name))[:2]
            ranked = [one for one in (explanation.winner, explanation.runner_up) if one]
            assert [one.node for one in ranked] == best
            assert [one.score for one in ranked] == pytest.approx([scores[name] for name in best], abs=1e-5)
            accepted = {
                name for name in fleet.state.nodes if not fleet.state.pipeline.refusal(shape_of(probe), name)
            }
            assert accepted == scores.keys()


@seeded(100)
@given(any_fleet(), any_steps, any_steps, st.booleans())
def test_abandoned_speculation_leaves_no_trace(start, outer, inner, commit_inner):
    fleet = Fleet(start)
    before = everything(fleet.state)
    with fleet.state.speculation():
        for step in outer:
            take(fleet, step)
        between = everything(fleet.state)
        with fleet.state.speculation() as nested:
            for step in inner:
                take(fleet, step)
            within = everything(fleet.state)
            if commit_inner:
                nested.commit()
        assert everything(fleet.state) == (within if commit_inner else between)
    assert everything(fleet.state) == before


def test_a_speculation_that_fails_after_commit_is_abandoned():
    fleet = Fleet()

    def fail():
        with fleet.state.speculation() as speculation:
            fleet.see(workload("w"))
            speculation.commit()
            raise OSError("lost")

    with pytest.raises(OSError, match="lost"):
        fail()
    assert (fleet.where(), fleet.state.revision) == ({}, 0)


@seeded(150)
@given(any_policy, any_fleet(), any_steps)
def test_any_events_keep_counters_true_book_nothing_twice_and_fold_to_the_same_state(policy, start, steps):
    fleet = Fleet(policy, start)
    for step in steps:
        take(fleet, step)
    audit.assert_no_double_booking(fleet.facts)
    folded = State()
    for fact in fleet.facts:
        folded.apply(decode(encode(fact), Fact))
        assert folded.revision == fact.revision
        audit.assert_counters_equal_a_recount(folded)
    assert everything(folded) == everything(fleet.state)


@seeded(60)
@given(any_policy, any_pool, any_fleet(), any_steps)
def test_planning_changes_nothing_and_does_not_depend_on_history(policy, pool, start, steps):
    fleet = Fleet(policy, pool, start)
    for step in steps:
        take(fleet, step)
    reloaded = State()
    for table, records in fleet.state.tables.items():
        for key in sorted(records, reverse=True):
            reloaded.put(table, key, records[key])
    reloaded.revision = fleet.state.revision
    before = everything(fleet.state)
    for planner in (plan_all_placements, plan_drains, Descheduler().plan, plan_overcommit):
        assert planner(fleet.state, fleet.now) == planner(reloaded, fleet.now)
    assert plan_pack_left(fleet.state) == plan_pack_left(reloaded)
    assert Autoscaler().plan(fleet.state, fleet.now) == Autoscaler().plan(reloaded, fleet.now)
    assert fleet.scheduler.plan(fleet.state, fleet.now) == Scheduler().plan(reloaded, fleet.now)
    assert everything(fleet.state) == before


@seeded(120)
@given(any_policy, st.lists(any_pool, max_size=2), any_fleet(pool=one_of([None, "p", "p"])), rarely(True))
def test_with_demand_frozen_the_loops_come_to_rest_and_stay_there(policy, pools, start, slow):
    fleet = Fleet(policy, pools, start)
    for _ in range(30):
        fleet.cycle(minutes=2 if slow else 11)
    for _ in range(10):
        fleet.cycle(minutes=11)
    # Days pass, so the history that the cycle breaker reads expires and cannot be what keeps the peace.
    for _ in range(6):
        fleet.cycle(minutes=25 * 60)
    assert [action for _ in range(6) for action in fleet.cycle(minutes=25 * 60)] == []
    audit.assert_no_double_booking(fleet.facts)
    audit.assert_counters_equal_a_recount(fleet.state)
