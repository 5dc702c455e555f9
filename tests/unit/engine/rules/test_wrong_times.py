"""Times from a wrong clock, whether a publisher sent them or an earlier ledger stored them."""

from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from dunnage.engine.rules import future_times, holds, judge, upkeep
from dunnage_schemas.inbound import (
    MoveRequest,
    MoveStart,
    PlacementFailure,
    PoolDelay,
    SyncStart,
    WorkloadRemoval,
)
from tests.support.cortex import Region
from tests.support.fleets import START, Fleet, node, pool, workload

FAR = datetime(2099, 1, 1, tzinfo=UTC)
JUMP = timedelta(days=8)


def correct_the_clock(fleet):
    fleet.now -= JUMP
    fleet.facts += judge.settle(fleet.state, future_times.rewind(fleet.state, fleet.now))


def ahead(*events):
    fleet = Fleet()
    fleet.now += JUMP
    fleet.see(*events)
    return fleet


def test_a_creation_in_2099_does_not_drop_the_next_namesake():
    fleet = Fleet(workload("w", uid="first", createdAt=FAR))
    fleet.wait(minutes=1)
    fleet.see(workload("w", uid="second", createdAt=fleet.now))
    assert fleet.state.workloads["w"].uid == "second"


def test_a_delay_until_2099_stops_a_pool_for_an_hour():
    fleet = Fleet(pool("p"), workload("w"), PoolDelay(pool="p", reason="throttled", until=FAR))
    fleet.schedule()
    fleet.wait(minutes=59)
    assert not fleet.scale().actions
    fleet.wait(minutes=2)
    assert fleet.scale().actions


def test_a_sync_that_asks_for_a_century_lapses_after_a_day():
    fleet = Fleet(SyncStart(timeout=FAR - START))
    fleet.wait(hours=25)
    assert not fleet.state.undecidable


def test_a_retry_and_a_sync_that_were_stored_days_ahead_wait_only_their_length():
    fleet = ahead(node("n1"), workload("w"))
    for _ in range(2):
        fleet.schedule()
        fleet.see(PlacementFailure(workload="w", reason="no"))
    fleet.see(SyncStart())
    correct_the_clock(fleet)
    assert fleet.state.undecidable
    fleet.wait(minutes=6)
    assert [action.node for action in fleet.schedule()] == ["n1"]


def test_launches_tombstones_and_receipts_that_were_stored_days_ahead_age_from_now():
    fleet = ahead(pool("p"), workload("w"), workload("gone", uid="u"))
    fleet.see(WorkloadRemoval(name="gone", uid="u"), receipt="r")
    fleet.schedule()
    fleet.scale()
    fleet.see(PoolDelay(pool="p", reason="throttled", until=fleet.now + timedelta(minutes=1)))
    correct_the_clock(fleet)
    record = fleet.state.pools["p"]
    assert (record.launches, record.grew_at) == ((START,), START)
    assert record.back_off_until == START + timedelta(hours=1)
    assert (fleet.state.tombstones["workload/gone"].at, fleet.state.receipts) == (START, {"r": START})


def test_a_hold_that_was_stored_days_ahead_keeps_its_length():
    fleet = Region(node("n1"))
    fleet.now += JUMP
    fleet.ask("n1")
    ((name, before),) = fleet.state.reservations.items()
    correct_the_clock(fleet)
    assert fleet.state.reservations[name].until == before.until - JUMP
    assert not list(holds.review(fleet.state, fleet.now))


def test_right_times_are_left_alone():
    fleet = Fleet(node("n1"), pool("p"), workload("w"), workload("big", 1000))
    fleet.schedule()
    fleet.see(PlacementFailure(workload="w", reason="no"), SyncStart(timeout=timedelta(hours=3)), receipt="r")
    assert not list(future_times.rewind(fleet.state, fleet.now))


def test_tombstones_and_receipts_do_not_age_while_no_ledger_runs():
    fleet = Fleet(workload("w", uid="u"))
    fleet.see(WorkloadRemoval(name="w", uid="u"), receipt="r")
    restart = START + JUMP
    for minutes, kept in ((9, (1, 1)), (11, (1, 0)), (61, (0, 0))):
        judge.settle(fleet.state, upkeep.expire(fleet.state, restart + timedelta(minutes=minutes), restart))
        assert (len(fleet.state.tombstones), len(fleet.state.receipts)) == kept


def test_a_move_is_not_given_up_while_the_events_of_its_time_still_wait():
    moved = replace(workload("w", node="n1", migratable=True), lineage="family")
    fleet = Fleet(node("n1"), node("n2"), moved, MoveRequest(workload="w", to="n2"))
    (move,) = fleet.state.moves
    fleet.see(MoveStart(id=move), WorkloadRemoval(name="w"))
    later = START + timedelta(days=1)
    assert not list(upkeep.review_moves(fleet.state, later, START))
    judge.settle(fleet.state, upkeep.review_moves(fleet.state, later, later))
    assert fleet.state.moves.get(move) is None or fleet.state.moves[move].state == "failed"
