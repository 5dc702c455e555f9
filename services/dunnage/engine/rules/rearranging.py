"""Keeps unused slots and failover room on other nodes, so that something else fits where they were.

No workload moves for this, no reservation loses a slot, and no protected workload loses a standby.
Every search here is bounded by an `Effort`, and leaves the state as it was.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from dunnage.engine.model.shape import shape_of
from dunnage.engine.rules import Facts, cover, slot_layout
from dunnage.engine.rules.admission import Applicant, admit, why_refused_anywhere
from dunnage.engine.rules.cover import Holder
from dunnage.engine.rules.reservations import reserve, with_devices, without_workload
from dunnage.engine.rules.standby_search import Effort, simulate_covering
from dunnage.engine.scoring.node_rows import EVERY_ROW, Mask
from dunnage.engine.scoring.slot_room import slot_on
from dunnage.engine.scoring.steps.filters import gaps
from dunnage.engine.scoring.steps.set_aside import clashes
from dunnage.engine.state import State
from dunnage.engine.usage.standby import Domain
from dunnage_schemas.facts import Changes, ReservationUpdated
from dunnage_schemas.records import CapacityReservationRecord, Standby
from dunnage_schemas.reservations import Occupant, Reservation

# Nothing is rearranged in a fleet of more nodes than this, and no slots among more reservations than this.
_MOST_NODES, _MOST_RESERVATIONS = 1000, 32
# One search tries this many nodes, and takes this many steps.
_MOST_TRIED, _STEPS = 8, 512


class Shifts(NamedTuple):
    """The new standbys of some holders, and the new layouts of some reservations."""

    standbys: dict[Holder, tuple[Standby, ...]]
    layouts: dict[str, dict[str, int]]

    def facts(self, state: State) -> Facts:
        for holder, standby in sorted(self.standbys.items()):
            yield cover.kept(replace(cover.held(state, holder), standby=standby))
        for name, layout in sorted(self.layouts.items()):
            record = replace(state.capacity_reservations[name], nodes=layout)
            yield ReservationUpdated(reservation=name, changes=Changes(capacity_reservations={name: record}))

    def simulate(self, state: State) -> None:
        """Carry them out in the caller's speculation."""
        for fact in self.facts(state):
            state.change(fact.changes)


class Way(NamedTuple):
    """A node that admits a newcomer once the shifts are made."""

    node: str
    shifts: Shifts


def may_help(state: State) -> bool:
    has_room_aside = state.accounts.standbys.needs or state.accounts.slots.unused
    return bool(has_room_aside) and len(state.nodes) <= _MOST_NODES


def way_for(
    state: State, applicant: Applicant, among: Mask | None = None, effort: Effort | None = None
) -> Way | None:
    """For a newcomer that no node admits as things are. It tries the nodes that lack the least."""
    workload, effort = applicant.workload, effort or Effort()
    if not may_help(state) or why_refused_anywhere(state, applicant):
        return None
    effort.allow(_STEPS)
    effort.spend()
    with without_workload(state, workload.name):
        for node in _candidates(state, workload, among):
            for shifts in _tries(state, partial(_simulate_arrival, state, workload, node, effort), effort):
                with state.speculation():
                    shifts.simulate(state)
                    if admit(state, applicant, node).node:
                        return Way(node, shifts)
    return None


def way_on(state: State, applicant: Applicant, node: str) -> Way | None:
    """The ledger finds by this the same way that a planner found on the same state."""
    return way_for(state, applicant, state.columns.named([node])) if may_help(state) else None


def shifts_for_cover(state: State, domain: Domain, lacking: Sequence[Holder]) -> Shifts | None:
    """The shifts that give a standby to all the workloads of a domain that lack one."""
    if not may_help(state):
        return None
    effort = Effort(limit=_STEPS)

    def simulate() -> bool:
        return simulate_covering(state, domain, lacking, effort)

    return next((shifts for shifts in _tries(state, simulate, effort) if shifts.standbys), None)


def shifts_for_slots(state: State, slots: Sequence[Reservation], keeping: str) -> Shifts | None:
    """The shifts that make room for all these slots. The reservation `keeping` keeps those that it has."""
    effort, found = Effort(limit=_STEPS), Shifts({}, {})
    with state.speculation():
        for slot in slots:
            for node in _candidates(state, slot, None, keeping):
                arrival = partial(_simulate_arrival, state, slot, node, effort)
                if shifts := next(_tries(state, arrival, effort, keeping), None):
                    break
            else:
                return None
            shifts.simulate(state)
            state.put("reservations", slot.key, with_devices(state, replace(slot, node=node)))
            found = Shifts(found.standbys | shifts.standbys, found.layouts | shifts.layouts)
    return found


def _candidates(state: State, newcomer: Occupant, among: Mask | None, keeping: str = "") -> list[str]:
    """The nodes that would take a newcomer if no room were set aside."""
    shape = shape_of(newcomer)
    with state.speculation():
        _lift_slots(state, keeping)
        fitting = state.pipeline.fitting(shape._replace(urgent=True))
    nodes, rows = state.columns, np.flatnonzero(fitting if among is None else fitting & among)
    order = np.lexsort((nodes.name_order(rows), gaps(nodes, shape, EVERY_ROW)[rows]))
    return [nodes.name(row) for row in rows[order[:_MOST_TRIED]].tolist()]


def _movable_slots(state: State, keeping: str) -> list[CapacityReservationRecord]:
    names = state.accounts.slots.unused.keys() - {keeping}
    if len(names) > _MOST_RESERVATIONS:
        return []
    return [state.capacity_reservations[name] for name in sorted(names)]


def _lift_slots(state: State, keeping: str) -> list[CapacityReservationRecord]:
    """Take away the slots that no workload uses, in a speculation. Returns the records as they were."""
    records = _movable_slots(state, keeping)
    for record in records:
        state.put(
            "capacity_reservations", record.name, replace(record, nodes=slot_layout.in_use(state, record))
        )
    return records


def _tries(state: State, simulate: Callable[[], bool], effort: Effort, keeping: str = "") -> Iterator[Shifts]:
    """Yield the shifts that a change needs with the slots in place, and then with them laid out anew."""
    for lifting in (False, True) if _movable_slots(state, keeping) else (False,):
        if not effort.spend():
            return
        with state.speculation() as speculation:
            lifted = _lift_slots(state, keeping) if lifting else []
            if not (simulate() and effort.spend(len(lifted)) and _simulate_return(state, lifted)):
                continue
            shifts = _shifts_since(state, speculation.undo)
        yield shifts


def _simulate_return(state: State, lifted: Sequence[CapacityReservationRecord]) -> bool:
    """Lay out again as many slots as each had. Those with the least room to spare choose first."""
    for record in sorted(lifted, key=partial(slot_layout.room_to_spare, state)):
        assert record.met is not None
        count = sum(record.nodes.values())
        layout = slot_layout.lay_out(
            state, record, replace(record.met, count=count), record.size, yielding=True
        )
        if sum(layout.values()) < count:
            return False
        state.put("capacity_reservations", record.name, replace(record, nodes=layout))
    return True


def _shifts_since(state: State, undo: Collection[tuple[str, str, object]]) -> Shifts:
    """What differs from the records that a speculation has replaced, less those that it has added."""
    shifts = Shifts({}, {})
    for (table, key), old in {(table, key): old for table, key, old in reversed(list(undo))}.items():
        if old is None or (record := state.tables[table][key]) == old:
            continue
        if table == "capacity_reservations":
            shifts.layouts[key] = record.nodes
        else:
            shifts.standbys[table, key] = record.standby
    return shifts


def _simulate_arrival(state: State, newcomer: Occupant, node: str, effort: Effort) -> bool:
    """Charge a newcomer to a node, and find the standbys that it displaces, and its own, other nodes."""
    shape = shape_of(newcomer)
    if state.pipeline.refusal(shape._replace(urgent=True), node):
        return False
    row = state.columns.row_of[node]
    has_clash = any(rows[row] for rows in clashes(state.columns, shape))
    room = reserve(newcomer, "plan", node, slot=slot_on(state.columns, shape, node))
    state.put("reservations", room.key, with_devices(state, room))
    displaced = defaultdict[Domain, list[Holder]](list)
    for holder in sorted(set(cover.hosted(state, node) if has_clash else cover.squeezed_on(state, node))):
        for standby in cover.held(state, holder).standby:
            if standby.node == node:
                displaced[standby.key, standby.domain].append(holder)
    for key in cover.keys_for(state, room):
        displaced[cover.domain_of(state.nodes[node], key)].append(cover.holder_of(room))
    is_covered = all(simulate_covering(state, domain, each, effort) for domain, each in displaced.items())
    return is_covered and not any(cover.squeezed_on(state, node))
