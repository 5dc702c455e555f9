"""What a tenant can read on its own workloads names nothing of another project. Operators see the names."""

import pytest
from msgspec.structs import replace

from dunnage.engine.rules.disclosure import why_moved
from dunnage.runtime.admin import views
from tests.support.fleets import Fleet, nodes, policy, vm, workload


def crowded(**fields):
    running = [vm("secret", 4, "n1", project="red"), workload("fixed", 5, on="n2", preemptible=False)]
    fleet = Fleet(policy(makeRoom=True), nodes(2), running, workload("private", 8, project="blue", **fields))
    fleet.schedule()
    return fleet


@pytest.mark.parametrize("preempts", [False, True])
def test_only_operators_are_told_who_leaves_for_a_waiting_workload(preempts):
    fleet = crowded(priority=9, preempts=preempts)
    fleet.wait(minutes=1)
    fleet.schedule() if preempts else fleet.deschedule()
    taker = fleet.state.workloads["private"]
    assert (taker.reason.startswith("room on n1 is kept"), "secret" in taker.reason) == (True, False)
    assert "secret" in views.waiting_reason(fleet.state, taker)


def test_only_operators_are_told_whom_a_workload_moves_for():
    fleet = crowded()
    fleet.deschedule()
    [move] = fleet.state.active_moves()
    assert (move.reason, why_moved(move)) == (
        "private needs its room on n1",
        "another workload needs its room",
    )
    assert why_moved(replace(move, cause="noisy")) == "the detector noisy chose it"
    assert why_moved(replace(move, cause="drain", reason="n1 is being drained")) == "n1 is being drained"
