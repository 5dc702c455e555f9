"""Foresees what the autoscaler can do for a waiting unit, by that planner's own rules and limits."""

from datetime import datetime

from dunnage.engine.planners.autoscaler.allowance import Allowance
from dunnage.engine.planners.autoscaler.growth import Growth
from dunnage.engine.planners.autoscaler.growth.candidates import why_barred
from dunnage.engine.planners.autoscaler.simulated_nodes import SimulatedNodes
from dunnage.engine.planners.gang_placement import Unit
from dunnage.engine.planners.scheduler.preemption import Preemptor
from dunnage.engine.planners.scheduler.reach import Reaches
from dunnage.engine.rules.pool_size import templates_of
from dunnage.engine.state import State
from dunnage_schemas.proposals import FreeRoom, Resize


def pool_for(state: State, unit: Unit, now: datetime) -> str | None:
    """A pool that is buying a node for a unit, or that the autoscaler is about to grow for it."""
    for room in (state.reservation("purchase", member.name) for member in unit.members):
        if room and room.party:
            return room.party.pool
    if only_observes(state) or not Growth.is_called_for(state):
        return None
    return Growth(state, now, overcommitting=False).pool_for(unit.members)


def only_observes(state: State) -> bool:
    """Whether the autoscaler has left a note of a resize in place of making it."""
    notes = (state.notes[key] for key in state.notes_by_worker.of("autoscaler"))
    return any(isinstance(note.proposed, Resize) for note in notes)


def why_two_rungs(state: State, unit: Unit, now: datetime) -> str | None:
    """Why a gang waits that would fit after evictions together with the new nodes of one pool.

    The victims' room cannot be kept while nodes boot unless they are evicted, and a launch may fail. So
    whichever came first might be in vain.
    """
    allowance = Allowance(state, now)
    for name, pool in sorted(state.pools.items()):
        most = 0 if why_barred(state, pool, unit.members[0], now) else min(allowance.of(pool)[0], unit.need)
        for domain in range(len(templates_of(pool))) if most else ():
            with state.speculation():
                simulator = SimulatedNodes(state, overcommitting=False)
                new = {simulator.add(pool, domain) for _ in range(most)}
                found = Preemptor(state, Reaches()).plan(unit, evicting=True)
            if isinstance(found, FreeRoom) and found.victims:
                count = len(new & {spot.node for spot in found.spots})
                nodes = "a node" if count == 1 else f"{count} nodes"
                return (
                    f"its gang would fit if the pool {name} adds {nodes} and {found.reason}, "
                    "but a gang does not get both, since either might be in vain"
                )
    return None
