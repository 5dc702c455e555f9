"""The rules of a rolling maintenance: the operator's requests, and each node's way through its stages.

A node in a wave is under an operator's drain, so all that holds for drains holds for it.
"""

from datetime import datetime, timedelta
from typing import get_args

from msgspec.structs import replace

from dunnage.engine.rules import Facts, Refused, node_controls
from dunnage.engine.rules.identity import forget
from dunnage.engine.rules.status import set_status
from dunnage.engine.state import State
from dunnage_schemas.facts import Changes, Fact, MaintenanceAdvanced
from dunnage_schemas.inbound import MaintenanceEnd, MaintenanceReport, MaintenanceRequest, UndrainRequest
from dunnage_schemas.maintenance import Maintenance, Stage, Turn
from dunnage_schemas.proposals import AdvanceTurn
from dunnage_schemas.records import Drain, NodeRecord

IN_WAVE: tuple[Stage, ...] = ("emptying", "out", "returning")
_CLOSED: tuple[Stage, ...] = ("emptying", "out")
# For so long, a repeated request is taken for a restart of its sender, and maintains no node again.
_REMEMBERED = timedelta(hours=24)


def at_stage(state: State, *stages: Stage) -> list[str]:
    return sorted(name for stage in stages for name in state.turns_by_stage.of(stage))


def is_under_way(state: State) -> bool:
    """Whether some node is in a wave or waits for one."""
    return any(stage in state.turns_by_stage for stage in ("due", *IN_WAVE))


def progress_of(state: State) -> str:
    """How many nodes are at each stage, in words."""
    counts = ((stage, len(state.turns_by_stage.of(stage))) for stage in get_args(Stage))
    stages = ", ".join(f"{count:,} {stage}" for stage, count in counts if count)
    return f"{len(state.turns):,} node{'s' * (len(state.turns) != 1)}: {stages}"


def why_not_back(state: State, name: str) -> str | None:
    """Why a node that the operator has given back takes no workloads yet, if it does not."""
    node = state.nodes.get(name)
    if node is None:
        return "it is not in the fleet"
    if node.cordoned and not state.turns[name].was_cordoned:
        return "it is cordoned"
    return why_unwell(node)


def waiting_for(state: State) -> dict[str, str]:
    """The nodes that were given back and take no workloads, each with the reason.

    A node that fails again after it was done holds up the next wave too, since the work may have broken it.
    """
    done = at_stage(state, "done") if "due" in state.turns_by_stage else []
    waits = {name: "it is not ready" for name in done if name in state.nodes and not state.nodes[name].ready}
    return waits | {name: why for name in at_stage(state, "returning") if (why := why_not_back(state, name))}


def needs_its_room(state: State) -> bool:
    """Whether a wave is being emptied, or the next is about to be."""
    stages = state.turns_by_stage
    return "emptying" in stages or ("due" in stages and "out" not in stages and not waiting_for(state))


def why_unwell(node: NodeRecord) -> str | None:
    if not node.ready:
        return "it is not ready"
    return f"something on it could not be read: {node.fault}" if node.fault else None


def drain_for(state: State, name: str) -> Drain | None:
    """The drain that the maintenance has on a node, also on one that has left the fleet and comes back."""
    turn = state.turns.get(name)
    return _drain(state, turn) if turn and turn.stage in _CLOSED and state.status.maintenance else None


def _drain(state: State, turn: Turn) -> Drain:
    roll, node = state.status.maintenance, state.nodes.get(turn.node)
    assert roll is not None
    if turn.was_drained and node and node.drain:
        return replace(
            node.drain, retries_after=roll.revision, cold=node.drain.cold or roll.cold, stays=False
        )
    reason = f"it is its turn in the maintenance of {roll.selection}"
    return Drain(by="operator", reason=reason, retries_after=roll.revision, cold=roll.cold)


def request(state: State, asked: MaintenanceRequest, now: datetime) -> Facts:
    """Begin a maintenance, or go on with the same one and try its stuck nodes again."""
    old = state.status.maintenance
    is_same = old is not None and (old.key, old.value) == (asked.key, asked.value)
    if old and is_same and not _is_long_over(state, now):
        yield from _resume(state, old, asked, now)
        return
    if old and is_under_way(state):
        raise Refused(f"the maintenance of {old.selection} is under way, and has to end first")
    if state.undecidable:
        raise Refused(state.undecidable)
    nodes = state.columns
    if not (names := nodes.names(nodes.present & nodes.domains(asked.key).having((asked.value,)))):
        raise Refused(f"no node has the label {asked.selection}")
    yield from _forget(state, "an earlier maintenance is forgotten")
    for name in names:
        yield _advanced(Turn(node=name, stage="due", since=now))
    # This comes last, so that a ledger which takes over halfway begins anew.
    roll = Maintenance(
        key=asked.key,
        value=asked.value,
        at_once=asked.at_once or 1,
        cold=bool(asked.cold),
        revision=state.revision,
    )
    yield from _set(state, roll, f"the maintenance of {roll.selection} began")


def _is_long_over(state: State, now: datetime) -> bool:
    if is_under_way(state) or "stuck" in state.turns_by_stage:
        return False
    return all(now - turn.since > _REMEMBERED for turn in state.turns.values())


def _resume(state: State, old: Maintenance, asked: MaintenanceRequest, now: datetime) -> Facts:
    cold = old.cold if asked.cold is None else asked.cold
    roll = replace(old, at_once=asked.at_once or old.at_once, cold=cold, revision=state.revision)
    yield from _set(state, roll, f"the maintenance of {roll.selection} was requested again")
    for name in at_stage(state, "emptying"):
        if (node := state.nodes.get(name)) and not node.removing:
            yield node_controls.closed(node, _drain(state, state.turns[name]))
    for name in at_stage(state, "stuck"):
        yield _advanced(Turn(node=name, stage="due", since=now))


def report(state: State, told: MaintenanceReport, now: datetime) -> Facts:
    """The operator has finished with a node, or leaves it out. One that is skipped while out stays closed."""
    turn = state.turns.get(told.node)
    if turn is None or state.status.maintenance is None:
        raise Refused("it is not part of a maintenance")
    if told.outcome == "skipped":
        if turn.stage != "skipped":
            skipped = replace(turn, stage="skipped", since=now, reason="an operator skipped it")
            yield from _with(skipped, _reopening(state, turn) if turn.stage == "emptying" else None)
    elif turn.stage not in ("returning", "done"):
        yield from _with(replace(turn, stage="returning", since=now, reason=None), _reopening(state, turn))


def undrain(state: State, asked: UndrainRequest, now: datetime) -> Facts:
    """Undraining a node that is out gives it back. One that is still being emptied is skipped."""
    yield from node_controls.undrain(state, asked, now)
    if (turn := state.turns.get(asked.node)) and turn.stage in _CLOSED:
        told = MaintenanceReport(node=asked.node, outcome="done" if turn.stage == "out" else "skipped")
        yield from report(state, told, now)


def end(state: State, _request: MaintenanceEnd, _now: datetime) -> Facts:
    """Forget the maintenance. A node that is out stays drained, since the operator may be working on it."""
    for name in at_stage(state, "emptying"):
        if reopening := _reopening(state, state.turns[name]):
            yield reopening
    yield from _forget(state, "an operator ended the maintenance")


def advance(state: State, proposal: AdvanceTurn, now: datetime) -> Facts:
    name, roll = proposal.node, state.status.maintenance
    old = state.turns.get(name)
    if roll is None or old is None or old.stage != proposal.was:
        raise Refused(f"it is no longer {proposal.was}")
    turn = replace(old, stage=proposal.stage, since=now, reason=proposal.reason)
    if turn.stage == "emptying":
        yield from _begin(state, roll, turn)
    elif turn.stage == "out" and not state.accounts.of(name).empty:
        raise Refused("it is not empty")
    elif turn.stage == "done" and (obstacle := why_not_back(state, name)):
        raise Refused(obstacle)
    else:
        yield from _with(turn, None if turn.stage == "out" else _reopening(state, old))


def _begin(state: State, roll: Maintenance, turn: Turn) -> Facts:
    node, stages = state.nodes.get(turn.node), state.turns_by_stage
    if state.status.paused:
        raise Refused("the fleet is paused")
    if node is None or node.removing:
        raise Refused("it is leaving the fleet")
    if sum(len(stages.of(stage)) for stage in IN_WAVE) >= roll.at_once:
        raise Refused("the wave is full")
    was_drained = node.drain is not None and node.drain.by == "operator"
    turn = replace(turn, was_cordoned=node.cordoned, was_drained=was_drained)
    yield from _with(turn, node_controls.closed(node, _drain(state, turn)))


def _reopening(state: State, turn: Turn) -> Fact | None:
    """The fact that lifts the maintenance's own drain from a node, if it has that."""
    node = state.nodes.get(turn.node)
    if node is None or node.drain is None or node.removing or turn.stage not in _CLOSED or turn.was_drained:
        return None
    return node_controls.reopened(node, "its turn in the maintenance has ended", None)


def _with(turn: Turn, about_node: Fact | None) -> Facts:
    """A node is closed or opened in the same fact as its stage changes, so that the two always agree."""
    if about_node:
        yield replace(about_node, changes=replace(about_node.changes, turns={turn.node: turn}))
    yield _advanced(turn)


def _advanced(turn: Turn) -> MaintenanceAdvanced:
    changes = Changes(turns={turn.node: turn})
    return MaintenanceAdvanced(node=turn.node, stage=turn.stage, reason=turn.reason, changes=changes)


def _set(state: State, roll: Maintenance | None, reason: str) -> Facts:
    return set_status(state, replace(state.status, maintenance=roll), reason)


def _forget(state: State, reason: str) -> Facts:
    if state.status.maintenance:
        yield from _set(state, None, reason)
    yield from forget("turns", list(state.turns))
