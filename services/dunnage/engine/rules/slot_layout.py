"""Chooses the nodes for a capacity reservation's slots.

Slots go first where the reservation's workloads are, then stay where they were, and the rest go to the
nodes that the pipeline ranks highest. So a layout that still holds is found again unchanged.
"""

from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from dunnage.engine.model.amounts import charge
from dunnage.engine.model.shape import Shape, shape_of
from dunnage.engine.rules.reservations import wanted_slot
from dunnage.engine.scoring.explain import decide
from dunnage.engine.scoring.node_rows import EVERY_ROW, Ints, Scores
from dunnage.engine.state import State
from dunnage_schemas.model import CapacityReservation
from dunnage_schemas.quantities import WHOLE, Resources
from dunnage_schemas.records import CapacityReservationRecord


def size_of(state: State, terms: CapacityReservation) -> Resources:
    """What a slot takes. Three shares of 0.4 need two devices, so each counts as half of one."""

    def rounded(amount: int) -> int:
        return WHOLE // (WHOLE // amount) if amount < WHOLE else -(-amount // WHOLE) * WHOLE

    devices = state.columns.device_resources
    asked = ((name, amount) for name, amount in terms.requests.items() if amount)
    return Resources({name: rounded(amount) if name in devices else amount for name, amount in asked})


def shape_for(terms: CapacityReservation, size: Resources) -> Shape:
    return shape_of(wanted_slot(terms, size, ""))


def lay_out(
    state: State,
    record: CapacityReservationRecord,
    terms: CapacityReservation,
    size: Resources,
    *,
    yielding: bool = False,
) -> dict[str, int]:
    """How many slots each node gets under these terms. They are fewer than `count` if room is short.

    Failover room gives way to the slots that a node has already, unless those are `yielding`.
    """
    nodes, pipeline, shape = state.columns, state.pipeline, shape_for(terms, size)
    is_open = pipeline.fitting(shape._replace(alone=True))
    # A cordon keeps new workloads off a node, so only the slots that are in use may stay there.
    may_stay = pipeline.fitting(shape._replace(alone=True, tolerates_cordon=True))
    present = nodes.by_row(record.nodes).astype(np.int64) * (size == record.size)
    needed, fitting, keepable = _counts(state, record.name, size)
    keepable = fitting if yielding else np.maximum(fitting, np.minimum(present, keepable))
    layout = np.zeros(len(nodes), np.int64)

    def add(wanted: Ints, preference: Ints | Scores) -> None:
        rows = np.flatnonzero(wanted > layout)
        rows = rows[np.lexsort((nodes.name_order(rows), -preference[rows]))]
        left = terms.count - int(layout.sum())
        layout[rows] += np.diff(np.minimum(np.cumsum(wanted[rows] - layout[rows]), left), prepend=0)

    add(np.minimum(needed, present) * may_stay, needed)
    add(np.minimum(needed, keepable) * may_stay, needed)
    add(np.minimum(present, keepable) * is_open, present)
    if layout.sum() < terms.count:
        ranking, scores = pipeline.rank(shape), np.full(len(nodes), -np.inf)
        scores[ranking.rows] = ranking.totals
        add(np.minimum(keepable, terms.count) * is_open, scores)
    return dict(sorted((nodes.name(row), layout.item(row)) for row in np.flatnonzero(layout).tolist()))


def in_use(state: State, record: CapacityReservationRecord) -> dict[str, int]:
    """The part of a layout that the reservation's workloads need."""
    needed, row_of = _counts(state, record.name, record.size)[0], state.columns.row_of
    layout = {
        node: min(count, needed.item(row_of[node])) for node, count in record.nodes.items() if node in row_of
    }
    return {node: count for node, count in layout.items() if count}


def room_to_spare(state: State, record: CapacityReservationRecord) -> int:
    """For how many more slots than it has the nodes that suit a reservation have room."""
    assert record.met is not None
    is_open = state.pipeline.fitting(shape_for(record.met, record.size)._replace(alone=True))
    return int(_counts(state, record.name, record.size)[1][is_open].sum()) - sum(record.nodes.values())


def _counts(state: State, name: str, size: Resources) -> tuple[Ints, Ints, Ints]:
    """How many slots each row's users need, how many fit there, and how many if failover room gives way."""
    nodes, slots = state.columns, state.accounts.slots
    needed, fitting, keepable = [], [], []
    for resource, amount in size.items():
        column = nodes.resource(resource)
        used = nodes.amounts(("used", name), slots.used.get(name, {}), resource, EVERY_ROW)
        unused = nodes.amounts(("unused", name), slots.unused.get(name, {}), resource, EVERY_ROW)
        room = column.limit - column.reserved + unused + used
        if resource in nodes.device_resources:
            devices = column.unused + (unused - column.set_aside) // WHOLE - (-used // WHOLE)
            room = np.where(column.devices > 0, np.minimum(room, devices * WHOLE), room)
        needed.append(-(-used // amount))
        fitting.append(room // amount)
        keepable.append((room + column.standby + _being_freed(state, resource)) // amount)
    return np.max(needed, axis=0), np.min(fitting, axis=0).clip(0), np.min(keepable, axis=0).clip(0)


def _being_freed(state: State, resource: str) -> Ints:
    """This room is charged on top of the workloads that still have it, and is no reason for a slot to go."""
    nodes = state.columns
    freed = np.zeros(len(nodes), np.int64)
    for room in map(state.reservations.__getitem__, state.reservations_by_purpose.of("freed")):
        if room.node in nodes.row_of:
            freed[nodes.row_of[room.node]] += charge(room).get(resource, 0)
    return freed


def why_no_more(
    state: State,
    record: CapacityReservationRecord,
    terms: CapacityReservation,
    size: Resources,
    layout: Mapping[str, int],
) -> str:
    with state.speculation():
        state.put("capacity_reservations", record.name, holding(record, terms, size, layout))
        return decide(state.pipeline, record.name, shape_for(terms, size)).reason


def holding(
    record: CapacityReservationRecord,
    terms: CapacityReservation | None,
    size: Resources,
    layout: Mapping[str, int],
) -> CapacityReservationRecord:
    return replace(record, met=terms, size=size, nodes=dict(layout))
