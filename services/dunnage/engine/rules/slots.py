"""The rules of a capacity reservation: when it has slots, and which workloads count in them.

The review runs before a round's proposals, so a reservation has the first claim on any room that appears.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from functools import partial
from itertools import islice

from msgspec.structs import asdict, replace

from dunnage.engine.model.amounts import charge
from dunnage.engine.model.shape import has_traits, labels_of, selects, shape_of, terms_of
from dunnage.engine.rules import Facts, plain_objects, quotas, rearranging, slot_layout
from dunnage.engine.rules.reservations import wanted_slot
from dunnage.engine.rules.retries import Retries
from dunnage.engine.rules.status import set_obstacles
from dunnage.engine.scoring import slot_room
from dunnage.engine.state import State
from dunnage.engine.usage.slots import fits_slot
from dunnage_schemas.base import as_reported
from dunnage_schemas.codec import encode
from dunnage_schemas.facts import Changes, RecordsKept, ReservationUpdated
from dunnage_schemas.kinds import RESERVATIONS
from dunnage_schemas.model import CapacityReservation
from dunnage_schemas.quantities import NOTHING, Resources
from dunnage_schemas.records import CapacityReservationRecord, WorkloadRecord

# A round of the service tries again for this many reservations that lack slots.
_RETRIES = 8
# Other room makes way for at most this many slots, and the service looks into that no more often than this.
_MOST_SOUGHT, _SEARCH_EVERY = 32, timedelta(seconds=10)
# A reservation's record is one fact, which must fit in a message of 1 MiB.
_MOST_BYTES = 400_000


class _Memory:
    def __init__(self) -> None:
        # Each record as it was last reviewed, and the generations of the policy and of the rows by then.
        self.records: dict[str, CapacityReservationRecord] = {}
        self.generation = self.policy = self.rows = -1
        self.next_change: datetime | None = None
        self.lacking: set[str] = set()
        self.retries = Retries()
        self.searched_at: dict[str, datetime] = {}


def observe(state: State, report: CapacityReservation, now: datetime) -> Facts:
    def record_of(report: CapacityReservation, old: CapacityReservationRecord | None) -> CapacityReservation:
        return (
            replace(old, **asdict(report)) if old else CapacityReservationRecord(**asdict(report), since=now)
        )

    return plain_objects.observe(state, RESERVATIONS, report, now, record_of)


def start_of(record: CapacityReservationRecord) -> datetime:
    return record.start or record.since


def is_in_force(record: CapacityReservationRecord, now: datetime) -> bool:
    return not (record.start and now < record.start) and not (record.until and record.until <= now)


def phase_of(record: CapacityReservationRecord, now: datetime) -> str:
    """A `pending` reservation is in force, and the ledger has yet to look for its slots."""
    # The record comes before the clock, since it may be that of an earlier time.
    if record.reason:
        return "short" if record.met else "unmet"
    if record.met:
        return "held"
    if is_in_force(record, now):
        return "pending"
    return "scheduled" if record.start and now < record.start else "expired"


def wanted_terms(record: CapacityReservationRecord) -> CapacityReservation:
    """What a reservation asks of the nodes."""
    terms = as_reported(record, CapacityReservation)
    return replace(terms, start=None, until=None, uid=None, version=None, source=None)


def joined_by(state: State, workload: WorkloadRecord, *, has_waited: bool) -> str | None:
    """The reservation in which a workload counts that is first seen on a node, if any."""
    if workload.project not in state.accounts.slots.sizes or workload.node not in state.nodes:
        return None
    nodes, shape = state.columns, shape_of(workload)._replace(slot=None)
    here = slot_room.slot_on(nodes, shape, workload.node)
    for name in sorted(slot_room.usable(nodes, shape), key=lambda name: name != here):
        record = state.capacity_reservations[name]
        assert record.met is not None
        if (has_waited or _is_new(workload, record)) and _may_join(state, workload, record.met, record.size):
            return name
    return None


def _is_new(workload: WorkloadRecord, record: CapacityReservationRecord) -> bool:
    """What ran before a reservation began takes none of it, since the room is meant to be in addition."""
    return (workload.created_at or workload.arrived_at) >= start_of(record)


def _may_join(state: State, workload: WorkloadRecord, terms: CapacityReservation, size: Resources) -> bool:
    node, charged = state.nodes.get(workload.node or ""), charge(workload)
    if node is None or workload.daemon or not fits_slot(charged, size):
        return False
    used = state.accounts.slots.used_in_all.get(terms.name, {})
    has_room = all(
        used.get(name, 0) + charged.get(name, 0) <= each * terms.count for name, each in size.items()
    )
    return (
        has_room and selects(terms_of(terms.selector), labels_of(node)) and has_traits(terms.traits, (), node)
    )


def review(state: State, now: datetime, *, bounded: bool) -> Facts:
    """With `bounded`, it leaves some of the reservations that lack slots to the next rounds."""
    memory, records = state.memory(_Memory), state.capacity_reservations
    if state.undecidable or not (records or memory.records or state.accounts.slots.users):
        return
    precedence, due = partial(_precedence, state), _due(state, memory, now)
    memory.lacking &= records.keys()
    due.update(
        islice(memory.retries.due(state, memory.lacking, precedence, now), _RETRIES if bounded else None)
    )
    for name in sorted(due & records.keys(), key=precedence):
        record, joining = _settled(state, records[name], now)
        if record.reason and (shifts := _shifts_for(state, memory, records[name], now, bounded=bounded)):
            yield from shifts.facts(state)
            record, joining = _settled(state, records[name], now)
        for workload in joining:
            yield RecordsKept(changes=Changes(workloads={workload.name: workload}))
        if record != records[name]:
            yield ReservationUpdated(reservation=name, changes=Changes(capacity_reservations={name: record}))
        (memory.lacking.add if record.reason else memory.lacking.discard)(name)
    if has_changed := memory.generation != state.generation(RESERVATIONS.table):
        yield from set_obstacles(state, "reservation", _obstacles(state))
        memory.records, memory.generation = dict(records), state.generation(RESERVATIONS.table)
    if has_changed or (memory.next_change and memory.next_change <= now):
        times = (time for record in records.values() for time in (record.start, record.until) if time)
        memory.next_change = min((time for time in times if time > now), default=None)
    yield from _release_users(state, everyone=has_changed)
    memory.rows, memory.policy = state.columns.generation, state.generation("policy")
    if memory.lacking:
        memory.retries.note_room(state)


def _precedence(state: State, name: str) -> tuple[object, ...]:
    """Room that was promised comes first, and then the oldest request."""
    record = state.capacity_reservations[name]
    return record.met is None, start_of(record), name


def simulate_moving(state: State, reservations: Iterable[str]) -> set[str]:
    """Move slots off closed nodes as the review would, in a speculation. Returns the nodes that changed."""
    changed = set[str]()
    for name in sorted(reservations, key=partial(_precedence, state)):
        record = state.capacity_reservations[name]
        assert record.met is not None
        layout = slot_layout.lay_out(state, record, record.met, record.size)
        changed.update(node for node, _ in layout.items() ^ record.nodes.items())
        state.put("capacity_reservations", name, replace(record, nodes=layout))
    return changed


def _due(state: State, memory: _Memory, now: datetime) -> set[str]:
    """The reservations that have changed, have begun or ended, or have something on a node that changed."""
    records, slots, nodes = state.capacity_reservations, state.accounts.slots, state.columns
    if memory.policy != state.generation("policy") or (memory.next_change and memory.next_change <= now):
        return set(records)
    due = set[str]()
    if memory.generation != state.generation(RESERVATIONS.table):
        due.update(name for name, record in records.items() if memory.records.get(name) is not record)
    if memory.rows != nodes.generation:
        changed = {*nodes.names(nodes.present & (nodes.row_generations > memory.rows))}
        for node in changed | (slots.on_node.keys() - state.nodes.keys()):
            due.update(slots.on_node.of(node))
        due.update(name for name, by_node in slots.used.items() if not changed.isdisjoint(by_node.keys()))
    return due


def _settled(
    state: State, record: CapacityReservationRecord, now: datetime
) -> tuple[CapacityReservationRecord, list[WorkloadRecord]]:
    """The record with the slots that it can have now, and the workloads that come to count in them."""
    if not is_in_force(record, now):
        return replace(slot_layout.holding(record, None, NOTHING, {}), reason=None), []
    wanted, refusal = wanted_terms(record), None
    if wanted != record.met:
        size = slot_layout.size_of(state, wanted)
        with state.speculation():
            joining = list(_join(state, record, wanted, size))
            layout = slot_layout.lay_out(state, record, wanted, size)
            refusal = why_over_quota(state, wanted) or _why_short(state, record, wanted, size, layout)
        if refusal is None:
            return replace(slot_layout.holding(record, wanted, size, layout), reason=None), joining
    if record.met is None:
        return replace(record, reason=f"it cannot be met, and holds nothing: {refusal}"), []
    layout = slot_layout.lay_out(state, record, record.met, record.size)
    reason = refusal and f"its change cannot be met, so its earlier terms still hold: {refusal}"
    if lost := _why_short(state, record, record.met, record.size, layout):
        reason = f"it has lost room: {lost}"
    return replace(record, nodes=layout, reason=reason), []


def _shifts_for(
    state: State, memory: _Memory, record: CapacityReservationRecord, now: datetime, *, bounded: bool
) -> rearranging.Shifts | None:
    """How other room that is set aside could make way for the slots that a reservation lacks."""
    terms, last = wanted_terms(record), memory.searched_at.get(record.name)
    if not rearranging.may_help(state) or (bounded and last and abs(now - last) < _SEARCH_EVERY):
        return None
    memory.searched_at = {name: at for name, at in memory.searched_at.items() if name in memory.lacking}
    memory.searched_at[record.name] = now
    size = record.size if terms == record.met else slot_layout.size_of(state, terms)
    with state.speculation():
        list(_join(state, record, terms, size))
        layout = slot_layout.lay_out(state, record, terms, size)
        if not 0 < (lacking := terms.count - sum(layout.values())) <= _MOST_SOUGHT:
            return None
        if terms != record.met and why_over_quota(state, terms):
            return None
        state.put("capacity_reservations", record.name, slot_layout.holding(record, terms, size, layout))
        slots = [wanted_slot(terms, size, f"{record.name}/{number}") for number in range(lacking)]
        return rearranging.shifts_for_slots(state, slots, record.name)


def _join(
    state: State, record: CapacityReservationRecord, terms: CapacityReservation, size: Resources
) -> Iterator[WorkloadRecord]:
    """Count in a reservation, oldest first, the workloads that came since it began and count in no other."""
    own = state.accounts.neighbours.of_project(terms.project)
    free = (each for each in own if each.slot not in state.capacity_reservations)
    for workload in sorted((each for each in free if _is_new(each, record)), key=lambda each: each.arrival):
        if _may_join(state, workload, terms, size):
            state.put("workloads", workload.name, joined := replace(workload, slot=record.name))
            yield joined


def _why_short(
    state: State,
    record: CapacityReservationRecord,
    terms: CapacityReservation,
    size: Resources,
    layout: dict[str, int],
) -> str | None:
    if (found := sum(layout.values())) < terms.count:
        why = slot_layout.why_no_more(state, record, terms, size, layout)
        return f"there is room for {found} of its {terms.count} slots; for one more, {why}"
    if layout != record.nodes and len(encode(layout)) > _MOST_BYTES:
        return "its slots would be on more nodes than one record can name; make several reservations"
    return None


def why_over_quota(state: State, terms: CapacityReservation) -> str | None:
    """Why a project could not use all these slots, beside its workloads and its other reservations."""
    slots = state.accounts.slots
    for quota in map(state.quotas.__getitem__, sorted(state.quotas_by_project.of(terms.project))):
        total = Counter(quotas.used(state, quota, staying=True))
        for name in {name for project in quota.projects for name in slots.sizes.get(project, ())} - {
            terms.name
        }:
            for unused in slots.unused.get(name, {}).values():
                total.update(unused)
        used = slots.used_in_all.get(terms.name, {})
        for name, amount in terms.requests.items():
            more = amount * terms.count - used.get(name, 0)
            if more > 0 and total[name] + more > quota.max.get(name, total[name] + more):
                return (
                    f"{quotas.OVER}{quota.name} would go over its max of {Resources({name: quota.max[name]})}"
                )
    return None


def _release_users(state: State, *, everyone: bool) -> Facts:
    """Let go of the workloads whose reservation has ended or, with `everyone`, is now another project's."""
    for name in sorted(state.accounts.slots.users):
        record = state.capacity_reservations.get(name)
        project = record.met.project if record and record.met else None
        users = sorted(state.accounts.slots.users[name]) if everyone or project is None else ()
        for workload in map(state.workloads.__getitem__, users):
            if project is None or workload.project != project:
                yield RecordsKept(changes=Changes(workloads={workload.name: replace(workload, slot=None)}))


def _obstacles(state: State) -> dict[str, str]:
    records = state.capacity_reservations.values()
    return {
        each.name: f"the reservation {each.name} is short, since {each.reason}"
        for each in records
        if each.reason
    }
