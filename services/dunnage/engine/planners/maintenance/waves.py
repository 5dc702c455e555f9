"""Chooses the nodes that are emptied together.

The least loaded nodes go first, since each gives back more room than it takes. A node joins a wave only if
that costs nothing: its workloads go to nodes that need no more maintenance, overload none and are as well
spread as before, and all room that the fleet keeps is still there. If no node is that cheap, one gets a wave
to itself.
"""

from datetime import datetime
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from dunnage.engine.planners import Plan
from dunnage.engine.planners.demand import demand_met
from dunnage.engine.planners.maintenance.emptying import SimulatedDrains
from dunnage.engine.rules import failover
from dunnage.engine.rules.judge import attempt
from dunnage.engine.rules.maintenance import at_stage, why_unwell
from dunnage.engine.state import State
from dunnage_schemas.maintenance import Stage
from dunnage_schemas.proposals import AdvanceTurn
from dunnage_schemas.records import Move

# The search for a wave ends once so many nodes could not join it.
_MOST_MISSES = 8


class Wave(NamedTuple):
    nodes: list[str]
    moves: list[Move]


class _Trial(NamedTuple):
    """What it costs to empty a node."""

    node: str
    moves: list[Move]
    # What the fleet has to do without while the node is out, in words that can follow "since".
    loss: str | None
    # How many of the moves will need another, leave a service worse spread or overload their destination.
    detours: int


def begin_wave(state: State, plan: Plan, now: datetime) -> Wave:
    """Add the next wave to a plan, and leave its nodes empty in `state`.

    If no node can be emptied, the wave is empty and the nodes that were due end as stuck.
    """
    roll = state.status.maintenance
    assert roll is not None
    search, wave = _Search(state, now), Wave([], [])
    costly, blocked, misses = list[_Trial](), dict[str, str](), 0
    for name in _in_line(state):
        if len(wave.nodes) == roll.at_once or misses == _MOST_MISSES:
            break
        with state.speculation() as speculation:
            trial = search.attempt(name, is_first=not wave.nodes)
            if isinstance(trial, str):
                if wave.nodes:
                    misses += 1
                else:
                    blocked[name] = trial
            elif trial.loss or trial.detours:
                costly.append(trial)
                misses += 1
            else:
                speculation.commit()
                _join(wave, plan, trial)
    if costly and not wave.nodes:
        trial = min(costly, key=lambda trial: (trial.loss is not None, trial.detours))
        search.attempt(trial.node, is_first=True)
        state.put("turns", trial.node, replace(state.turns[trial.node], reason=trial.loss))
        _join(wave, plan, trial)
    for name, obstacle in blocked.items():
        if not (wave.nodes and state.turns[name].reason):
            stage: Stage = "due" if wave.nodes else "stuck"
            plan.attempt(state, AdvanceTurn(node=name, was="due", stage=stage, reason=obstacle), now)
    for name in () if wave.nodes else at_stage(state, "due"):
        gone = AdvanceTurn(node=name, was="due", stage="skipped", reason="it has left the fleet")
        plan.attempt(state, gone, now)
    return wave


def _join(wave: Wave, plan: Plan, trial: _Trial) -> None:
    wave.nodes.append(trial.node)
    wave.moves.extend(trial.moves)
    plan.actions.append(AdvanceTurn(node=trial.node, was="due", stage="emptying", reason=trial.loss))


def _in_line(state: State) -> list[str]:
    """The nodes that are due, least loaded first. Those that were passed over before come last."""
    nodes = state.columns
    rows = np.flatnonzero(nodes.due)
    load = np.zeros(len(rows))
    for column in map(nodes.resource, ("cpu", "memory", *nodes.device_resources)):
        load = np.maximum(load, (column.reserved - column.overhead)[rows] / max(column.limit.max(), 1))
    order = np.lexsort((nodes.name_order(rows), nodes.population[rows], load))
    names = (name for name in map(nodes.name, rows[order].tolist()) if not state.nodes[name].removing)
    return sorted(names, key=lambda name: state.turns[name].reason is not None)


class _Search:
    """Tries nodes for one wave. The operator's other drains get their room first."""

    def __init__(self, state: State, now: datetime) -> None:
        self._state, self._now, self._drains = state, now, SimulatedDrains(state, now)
        for name in sorted(state.nodes_by_drainer.of("operator")):
            self._drains.empty(name)
        self._demand_met, self._uncovered = demand_met(state), len(failover.lacking(state))

    def attempt(self, name: str, *, is_first: bool) -> _Trial | str:
        """Close and empty a node in the state. Returns what that costs, or why it cannot be done.

        Only the first node of a wave may have a cost, so for the others nothing is moved aside.
        """
        state = self._state
        if obstacle := why_unwell(state.nodes[name]):
            return obstacle
        if not attempt(state, AdvanceTurn(node=name, was="due", stage="emptying"), self._now):
            return "it cannot be closed"
        moves, concessions, obstacle = self._drains.empty(name, making_room=is_first)
        due = state.turns_by_stage.of("due")
        again = sum(move.to in due or move.source != name for move in moves)
        return obstacle or _Trial(name, moves, self._loss(), again + concessions)

    def _loss(self) -> str | None:
        state = self._state
        if demand_met(state) < self._demand_met:
            return "its room is needed for waiting workloads or headroom"
        if len(failover.lacking(state)) > self._uncovered:
            return "its room is needed for failover"
        return None if state.columns.open.any() else "no other node takes workloads"
