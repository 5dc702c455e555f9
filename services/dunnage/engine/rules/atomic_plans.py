"""Placements and moves that the ledger accepts all together or not at all.

One fact reserves the room of them all, and the ordinary facts of each then consume it. So every prefix of
the log is a valid state, and a ledger that takes over in between finishes the plan from the state.
A large plan's room takes several facts, and the plan is dropped unless the last of those was logged.
"""

from datetime import datetime

from msgspec.structs import replace

from dunnage.engine.model.claims import keeping
from dunnage.engine.rules import Facts, Refused, freed_room, gangs, moves, placements
from dunnage.engine.rules.mobility import why_cancel
from dunnage.engine.rules.reservations import ended, reserve
from dunnage.engine.state import State
from dunnage.engine.usage.gangs import gang_of
from dunnage_schemas.facts import Changes, PlanCommitted, RecordsKept
from dunnage_schemas.proposals import AtomicPlan, Place, PlanMove
from dunnage_schemas.reservations import Reservation

_PER_FACT = 32


def commit(state: State, plan: AtomicPlan, now: datetime) -> Facts:
    """Each action is judged on the state that those before it would leave."""
    reservations: dict[str, Reservation | None] = {}
    with state.speculation():
        # The members of a gang may go elsewhere than where room was being freed for them.
        workloads = filter(None, (state.workloads.get(action.workload) for action in plan.actions))
        units = {gang_of(workload) or workload.name: workload for workload in workloads}
        for freed in [each for workload in units.values() for each in freed_room.rooms_of(state, workload)]:
            state.put("reservations", freed.key, None)
            reservations[freed.key] = None
        for order, action in enumerate(plan.actions):
            # A successor gives up the room that it had, since a later action may count on it.
            reservations |= ended(state, action.workload)
            try:
                if isinstance(action, Place):
                    facts = placements.place(state, action, now, together=True)
                else:
                    facts = moves.plan(state, action, now)
                for fact in facts:
                    state.apply(fact)
            except Refused as refusal:
                raise Refused(f"{action.workload}: {refusal}") from None
            placing = isinstance(action, Place)
            room = state.workloads[action.workload] if placing else state.reservation("move", action.workload)
            assert room is not None
            reservation = reserve(room, "plan", room.node, devices=room.devices, action=action, order=order)
            followers = len(plan.actions) - order - 1
            reservations[reservation.key] = keeping(
                replace(reservation, followers=followers, slot=room.slot, standby=room.standby), room
            )
        # The next round reviews every planned move, and must not find that a later action has spoiled one.
        for action in plan.actions:
            workload = state.workloads[action.workload]
            if isinstance(action, PlanMove) and (why := why_cancel(state, workload, action.to, action.cause)):
                raise Refused(f"{action.workload}: {why}")
            if isinstance(action, Place) and gangs.lacking(state, workload):
                raise Refused(f"{action.workload}: too few of its gang would start")
    entries = list(reservations.items())
    *first, last = (dict(entries[at : at + _PER_FACT]) for at in range(0, len(entries), _PER_FACT))
    for part in first:
        yield RecordsKept(changes=Changes(reservations=part))
    names = tuple(action.workload for action in plan.actions)
    yield PlanCommitted(workloads=names, reason=plan.reason, changes=Changes(reservations=last))
    yield from finish(state, now)


def finish(state: State, now: datetime) -> Facts:
    """Log what is left of a committed plan. It is not judged again, so nothing else may come before this."""
    rooms = (state.reservations[key] for key in state.reservations_by_purpose.of("plan"))
    for reservation in (left := sorted(rooms, key=lambda reservation: reservation.order)):
        if left[-1].followers:
            yield RecordsKept(changes=Changes(reservations={reservation.key: None}))
        elif isinstance(action := reservation.action, Place):
            yield placements.placed(state, action, now, reservation)
        elif action:
            yield moves.planned(state, action, now, reservation)
