"""Brings together again the affinity groups that a move has parted. It runs in any mode, and first.

The companions follow their leader. If one cannot, the group gathers on whichever node takes the fewest moves,
which may be the one that it came from.
"""

from collections import Counter

from dunnage.engine.planners.mover import Mover
from dunnage.engine.planners.together import Wish, lead
from dunnage.engine.rules import group_moves
from dunnage.engine.rules.companions import needed_first
from dunnage.engine.rules.mobility import AFFINITY, history
from dunnage.engine.state import State
from dunnage_schemas.proposals import PlanMove
from dunnage_schemas.records import Move, WorkloadRecord

# After so many failed moves of one member to a node, the group looks for another.
_REFUSALS = 2


def regroup_all(mover: Mover) -> None:
    for move in group_moves.leading_moves(mover.state):
        for name, obstacle in regroup(mover, move).items():
            words = f"{name} should move because its affinity group is on {move.to}, but {obstacle}"
            mover.plan.obstacles["workload", name] = words


def regroup(mover: Mover, move: Move) -> dict[str, str]:
    """Plan the next moves of a leading move's group, and say what keeps any member from following."""
    state = mover.state
    if move.finished_at is None or group_moves.leading_move(state, move.holder) != move:
        return {}
    members = group_moves.members_of(state, move)
    behind = [
        member for member in members if member.node != move.to and not (member.move or member.migrating)
    ]
    ways = {member.name: _way(mover, member, move.to) for member in needed_first(state, behind)}
    obstacles = {name: way for name, way in ways.items() if isinstance(way, str)}
    is_patient = mover.now - move.finished_at < state.policy.moves.ready_within
    is_stuck = not group_moves.is_leading(state, move) or any(
        _has_refused(state, move.to, member)
        or (member.name in obstacles and not (is_patient and _only_waits(mover, member)))
        for member in behind
    )
    if is_stuck and (group_moves.is_in_motion(state, move) or _gather(mover, members)):
        return {}
    for way in ways.values():
        if isinstance(way, PlanMove) and group_moves.is_leading(state, move) and not (is_stuck and obstacles):
            mover.plan.attempt(state, way, mover.now)
    return {} if group_moves.is_in_motion(state, move) else obstacles


def _way(mover: Mover, member: WorkloadRecord, to: str) -> PlanMove | str:
    cause = group_moves.cause_to_follow(mover.state, member)
    elsewhere = {"away from its affinity group": ~mover.state.columns.named([to])}
    wish = Wish(cause, f"its affinity group is moving to {to}", elsewhere)
    return mover.why_not_now(member, cause) or mover.proposal_alone(member, wish)


def _only_waits(mover: Mover, member: WorkloadRecord) -> bool:
    """Whether a member is held back by a pause or by its service, which may soon pass."""
    cause = group_moves.cause_to_follow(mover.state, member)
    is_free = mover.state.status.paused or not mover.why_not_now_itself(member, cause)
    return is_free and mover.why_not_now(member, cause) is not None


def _has_refused(state: State, node: str | None, member: WorkloadRecord) -> bool:
    failures = sum(move.state == "failed" and move.to == node for move in history(state, member.name))
    return member.node != node and failures >= _REFUSALS


def _gather(mover: Mover, members: list[WorkloadRecord]) -> bool:
    """Lead the members to a node of theirs that has refused none of them, or else to a new one."""
    state, homes = mover.state, Counter(member.node for member in members)
    if len(homes) < 2:
        return False
    willing = [home for home in homes if not any(_has_refused(state, home, member) for member in members)]
    wish = Wish(AFFINITY, "its affinity group has been parted", {})
    for to in (*sorted(willing, key=lambda home: (-homes[home], home)), None):
        if isinstance(found := lead(mover, members, wish, to), PlanMove):
            mover.plan.attempt(state, found, mover.now)
            return True
    return False
