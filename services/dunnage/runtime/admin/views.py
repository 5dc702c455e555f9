"""What the commands and the HTTP API show of the records: the reported fields, and what was decided.

A view is a dict. The struct above each function lists its fields for the OpenAPI document.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from operator import attrgetter
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType, field
from msgspec.structs import asdict, astuple, replace

from dunnage.engine.model.amounts import limits, occupied, watermarks
from dunnage.engine.model.shape import shape_of
from dunnage.engine.planners import Plan
from dunnage.engine.planners.dry_run import strictest
from dunnage.engine.planners.scheduler.ladder import Ladder
from dunnage.engine.rules import freed_room
from dunnage.engine.rules.holds import second_name
from dunnage.engine.rules.mobility import history, in_order
from dunnage.engine.rules.pool_size import members, size_of, why_frozen
from dunnage.engine.rules.rejections import why_back_off, with_rejections
from dunnage.engine.rules.reservations import without_workload
from dunnage.engine.rules.slots import phase_of
from dunnage.engine.scoring.explain import decide
from dunnage.engine.state import State
from dunnage.runtime.base.tasks import now
from dunnage.runtime.metrics import tenancy
from dunnage.runtime.store.dead_letters import StoredLetter
from dunnage_schemas import records
from dunnage_schemas.base import Devices, Schema, as_reported
from dunnage_schemas.codec import to_builtins
from dunnage_schemas.facts import DeadLetter
from dunnage_schemas.kinds import KINDS, NODES, POOLS, RESERVATIONS, ObjectKind
from dunnage_schemas.model import CapacityReservation, Mark, Node, PackState, Pool, Quota, Workload
from dunnage_schemas.proposals import Note, PlanMove
from dunnage_schemas.quantities import Resources
from dunnage_schemas.records import (
    CapacityReservationRecord,
    Explanation,
    Move,
    NodeRecord,
    PoolRecord,
    WorkloadRecord,
)
from dunnage_schemas.reservations import Reservation

T = TypeVar("T")
View = dict[str, Any]
Viewer = Callable[[Any], View]
BY_NAME = attrgetter("name")
Natural = Annotated[int, Meta(ge=0)]
_Time = Annotated[datetime, Meta(tz=True)]
WorkloadState = Literal["pending", "unschedulable", "placed", "running", "expected"]
MoveState = Literal["planned", "running", records.Outcome, "proposed"]
ReservationState = Literal["scheduled", "pending", "held", "short", "unmet", "expired"]
# The explanation that outlives a victim's record starts with these words.
_EVICTED = "it was evicted"


class ListType(NamedTuple):
    """Something that `get` lists and that has a route under `/v1`."""

    summary: str
    view_type: type
    records: Callable[[State], Sequence[Any]]
    view: Callable[[State, Any], View]


def listing(state: State, plural: str) -> tuple[Sequence[Any], Viewer]:
    """Returns one of `LISTS` in order, and how to show a record, so that a page costs only its own views."""
    listed = LISTS[plural]
    return listed.records(state), partial(listed.view, state)


def by_key(table: Mapping[str, T]) -> list[T]:
    return [table[key] for key in sorted(table)]


def _plain_view(_: State, record: Schema) -> View:
    """Shows every field that has a value, for a kind with no view of its own."""
    fields = zip(record.__struct_encode_fields__, astuple(record), strict=True)
    view: View = to_builtins({key: value for key, value in fields if value is not None})
    return {"name": view["name"], **view}


def _view(
    record: NodeRecord | WorkloadRecord | PoolRecord | CapacityReservationRecord,
    kind: type[Schema],
    **more: object,
) -> View:
    given = {key: value for key, value in more.items() if value is not None}
    return {"name": record.name, **to_builtins(as_reported(record, kind)), **given}


class NodeView(Node, frozen=True, kw_only=True):
    limit: Resources
    reserved: Resources
    migrating: Resources
    over_budget: bool
    workloads: Natural
    # Room that is kept for waiting workloads and may not be free yet. It is no part of `reserved`.
    freeing: Resources | UnsetType = UNSET
    # The parts of `reserved` that nothing uses yet: free slots of reservations, and failover room.
    free_slots: Resources | UnsetType = UNSET
    failover: Resources | UnsetType = UNSET
    watermark: Resources | UnsetType = UNSET
    drain: records.Drain | UnsetType = UNSET
    machine: str | UnsetType = UNSET
    pack_left: PackState | UnsetType = UNSET
    marks: dict[str, Mark] | UnsetType = UNSET
    overcommit_due: dict[str, float] | UnsetType = UNSET
    rejections: list[records.Rejection] | UnsetType = UNSET


def node_view(state: State, node: NodeRecord) -> View:
    account, offered = state.accounts.of(node.name), limits(node)
    nothing = dict.fromkeys(offered, 0)
    holds = sum(state.reservations[key].purpose in ("hold", "second-hold") for key in account.reservations)
    return _view(
        node,
        Node,
        devices=node.devices,
        labels=node.labels,
        traits=node.traits,
        taints=node.taints,
        overcommit=node.overcommit,
        overcommitDue=node.overcommit_due or None,
        ready=node.ready,
        cordoned=node.cordoned or node.drain is not None,
        limit=Resources(offered),
        reserved=Resources(nothing | tenancy.reserved_on(state, node.name)),
        freeing=Resources(tenancy.being_freed(state, node.name)) or None,
        freeSlots=Resources(Counter(account.set_aside) - Counter(account.standby)) or None,
        failover=Resources(account.standby) or None,
        migrating=Resources(nothing | account.migrating),
        watermark=Resources(watermarks(node, state.policy.watermark)) or None,
        overBudget=bool(state.overloaded_resources(node)),
        workloads=len(account.residents) + len(account.daemons) + holds,
        drain=node.drain,
        machine=node.machine,
        packLeft=strictest(node.marks),
        marks=node.marks or None,
        rejections=list(node.rejections.values()) or None,
    )


def shown_workloads(state: State) -> list[WorkloadRecord]:
    """The workloads as users see them, among which a second hold is an `expected` workload of its own."""
    keys = state.reservations_by_purpose.of("second-hold")
    return [*state.workloads.values(), *(_as_workload(state.reservations[key]) for key in keys)]


def _hold_shown_as(state: State, name: str) -> Reservation | None:
    taker = name.removesuffix(second_name(""))
    second_hold = state.reservation("second-hold", taker) if taker != name else None
    return state.reservation("hold", name) or second_hold


def _as_workload(second_hold: Reservation) -> WorkloadRecord:
    fields = asdict(replace(as_reported(second_hold, Workload), name=second_name(second_hold.name)))
    return WorkloadRecord(**fields, state="expected", arrival=0, arrived_at=now())


class WorkloadView(Workload, frozen=True, kw_only=True):
    state: WorkloadState
    reason: str | UnsetType = UNSET
    held: Resources | UnsetType = UNSET
    move: str | UnsetType = UNSET
    held_until: _Time | UnsetType = UNSET
    # The reservation in whose slots it counts, and the node on which it would restart for each failover key.
    reservation: str | UnsetType = UNSET
    standby: dict[str, str] | UnsetType = UNSET
    eviction: records.Eviction | UnsetType = UNSET


def workload_view(state: State, workload: WorkloadRecord) -> View:
    """Shows a record of `shown_workloads`. Of the state, it reads only the notes and the reservations."""
    hold = _hold_shown_as(state, workload.name) if workload.state == "expected" else None
    reason, obstacle = workload.reason, state.notes.get(f"autoscaler/obstacle/workload/{workload.name}")
    outlook = obstacle.text if obstacle else None
    if (bought := state.reservation("purchase", workload.name)) and bought.party:
        outlook = f"room is reserved for it on {bought.node or f'a new node of {bought.party.pool}'}"
    if (room := state.reservation("freed", workload.name)) and not workload.foreign:
        reason = freed_room.described(room)
    if workload.eviction:
        reason = f"it is being evicted, since {workload.eviction.reason}"
        outlook = "it has not ended in time" if workload.overdue else None
    return _view(
        workload,
        Workload,
        state=workload.state,
        reason="; ".join(filter(None, (reason, outlook))) or None,
        devices=workload.devices,
        reserved=workload.reserved or (occupied(workload) if workload.node else None),
        held=workload.held,
        priority=workload.priority,
        migratable=workload.migratable,
        migrating=workload.migrating or workload.move is not None,
        move=workload.move,
        reservation=workload.slot,
        standby={each.key: each.node for each in workload.standby} or None,
        heldUntil=hold.until if hold else None,
        eviction=workload.eviction,
    )


def listed_workloads(workloads: Iterable[WorkloadRecord]) -> list[WorkloadRecord]:
    return sorted(workloads, key=BY_NAME)


class PoolView(Pool, frozen=True, kw_only=True):
    size: Natural
    target: Natural
    back_off_until: _Time | UnsetType = UNSET
    unjoined: list[str] | UnsetType = UNSET
    error: str | UnsetType = UNSET


def pool_view(state: State, pool: PoolRecord) -> View:
    return _view(
        pool,
        Pool,
        min=pool.min,
        size=len(members(state, pool.name)),
        target=size_of(state, pool),
        backOffUntil=pool.back_off_until,
        unjoined=sorted(pool.unjoined) or None,
        error=why_frozen(state, pool, now()) or pool.error,
    )


class QuotaView(Quota, frozen=True, kw_only=True):
    used: Resources
    borrowed: Resources
    waiting: Resources
    waiting_workloads: Natural


def quota_view(use: tenancy.QuotaUse) -> View:
    """`used`, `borrowed` and `waiting` have every resource that the quota names, even at 0."""
    quota = use.quota
    nothing = dict.fromkeys((*quota.guaranteed, *quota.max), 0)
    amounts = {"used": use.used, "borrowed": use.borrowed, "waiting": use.waiting}
    return {
        **to_builtins(quota),
        "guaranteed": quota.guaranteed,
        "max": quota.max,
        "weight": quota.weight,
        **{key: Resources(nothing | amount) for key, amount in amounts.items()},
        "waitingWorkloads": use.waiting_workloads,
    }


class ReservationView(CapacityReservation, frozen=True, kw_only=True):
    state: ReservationState
    # How many slots it has, in all and on each node, and what its workloads use of them.
    slots: Natural
    nodes: dict[str, int]
    used: Resources
    workloads: Natural
    reason: str | UnsetType = UNSET


def reservation_view(state: State, record: CapacityReservationRecord) -> View:
    slots = state.accounts.slots
    used = slots.used_in_all.get(record.name, {})
    return _view(
        record,
        CapacityReservation,
        count=record.count,
        state=phase_of(record, now()),
        slots=sum(record.nodes.values()),
        nodes=record.nodes,
        used=Resources({name: used.get(name, 0) for name in record.requests}),
        workloads=len(slots.users.of(record.name)),
        reason=record.reason,
    )


class GangView(Struct, rename="camel"):
    name: str
    state: tenancy.GangState
    min: Natural
    members: Natural
    started: Natural
    project: str | UnsetType = UNSET
    topology_key: str | UnsetType = UNSET
    reason: str | UnsetType = UNSET


def gang_view(state: State, status: tenancy.GangStatus) -> View:
    reason = None
    if status.state == "evicting":
        reason = next(member.eviction.reason for member in status.members if member.eviction)
    elif status.state == "waiting" and status.first_waiting:
        reason = waiting_reason(state, status.first_waiting)
    view = {
        "name": status.name,
        "project": status.project,
        "state": status.state,
        "min": status.min,
        "members": len(status.members),
        "started": status.started,
        "topologyKey": next(member.gang.topology_key for member in status.members if member.gang),
        "reason": reason,
    }
    return {name: value for name, value in view.items() if value is not None}


class MoveView(Struct):
    id: str
    workload: str
    source: str = field(name="from")
    to: str
    state: MoveState
    reason: str
    cause: str
    proposed: bool
    method: records.Method = "live"
    detail: str | UnsetType = UNSET
    overrun: bool = False


def move_view(move: Move | tuple[str, Note]) -> View:
    """Shows a real move, or the key and note of a move that a worker would make in `act` mode."""
    if isinstance(move, Move):
        view: View = to_builtins(replace(move, explanation=None))
        return view | {"proposed": False}
    key, plan = move[0], move[1].proposed
    assert isinstance(plan, PlanMove)
    where = {"id": key, "workload": plan.workload, "from": plan.source, "to": plan.to}
    where |= {"method": "restart"} if plan.cause == records.DEAD_NODE else {}
    return where | {"state": "proposed", "reason": plan.reason, "cause": plan.cause, "proposed": True}


class NoteView(Struct):
    worker: str
    about: str
    name: str
    text: str
    proposed: bool


def note_view(note: Note) -> View:
    view: View = to_builtins(replace(note, proposed=None))
    return view | {"proposed": note.proposed is not None}


class DeadLetterView(DeadLetter, frozen=True, kw_only=True):
    number: Natural
    at: _Time


def letter_view(stored: StoredLetter) -> View:
    return {"number": stored.number, "at": stored.at, **to_builtins(stored.letter)}


class RungView(Struct):
    name: Literal["wait", "move", "evict", "grow", "hold"]
    taken: bool
    reason: str


class ExplanationView(Struct, rename="camel"):
    workload: str
    state: Literal[WorkloadState, "asked", "evicted"]
    node: str | None
    devices: Devices
    reason: str
    decision: Explanation | None
    now: Explanation | None
    answer: Explanation | None
    ladder: list[RungView]
    eviction: records.Eviction | None
    earlier_eviction: records.Eviction | None
    moves: list[Move]
    notes: list[NoteView]


def explanation_view(state: State, workload: str) -> View | None:
    """Says why a workload is where it is.

    Its state is `asked` if another scheduler only asked about it, and `evicted` for a victim that is gone.
    """
    decision = state.explanations.get(workload)
    view: View = {
        "workload": workload,
        "state": "asked",
        "node": None,
        "devices": {},
        "ladder": (),
        "eviction": None,
        "earlierEviction": None,
    }
    if workload in state.workloads:
        record = state.workloads[workload]
    elif hold := _hold_shown_as(state, workload):
        record = _as_workload(hold)
    else:
        rest: View = {"decision": decision, "now": None, "answer": decision, "moves": (), "notes": ()}
        if decision and decision.reason.startswith(_EVICTED):
            rest |= {"state": "evicted", "answer": None}
        return view | {"reason": decision.reason} | rest if decision else None
    if record.eviction:
        reason = workload_view(state, record)["reason"]
    elif record.node:
        reason = decision.reason if decision else "the platform reported it there; Dunnage did not choose"
    else:
        reason = waiting_reason(state, record)
    notes = {
        key: note for key, note in state.notes.items() if (note.about, note.name) == ("workload", workload)
    }
    current = None if record.node else _decided_now(state, record)
    is_stuck = current and not record.foreign and (record.state == "unschedulable" or not current.winner)
    return view | {
        "state": record.state,
        "node": record.node,
        "devices": record.devices,
        "reason": reason,
        "decision": decision,
        "now": current,
        "ladder": _ladder(state, record) if is_stuck else (),
        "eviction": record.eviction,
        "earlierEviction": record.earlier_eviction,
        "answer": state.explanations.get(second_name(workload)),
        "moves": history(state, workload),
        "notes": list(map(note_view, by_key(notes))),
    }


def headline(view: View) -> str:
    """The reason of an `explanation_view`, with what the workload lacks now in place of what it lacked."""
    reason: str = view["reason"]
    decision, current = view["decision"], view["now"]
    is_still_stuck = current and not current.winner and decision and decision.nodes and not decision.winner
    return reason.replace(decision.reason, current.reason) if is_still_stuck else reason


def _decided_now(state: State, workload: WorkloadRecord) -> Explanation:
    shape = with_rejections(state, workload, shape_of(workload))
    with without_workload(state, workload.name):
        return decide(state.pipeline, workload.name, shape)


def _ladder(state: State, workload: WorkloadRecord) -> list[View]:
    with state.speculation():
        return [rung._asdict() for rung in Ladder(state, Plan(), now()).rungs(workload)]


def waiting_reason(state: State, workload: WorkloadRecord) -> str:
    reason = why_back_off(state, workload, now()) or workload_view(state, workload).get("reason")
    return reason or state.undecidable or "no scheduler has placed it yet"


def _all_moves(state: State) -> list[Move | tuple[str, Note]]:
    proposed = ((key, note) for key, note in state.notes.items() if isinstance(note.proposed, PlanMove))
    return [*in_order(state.moves.values()), *sorted(proposed)]


def _list_of(kind: ObjectKind, view_type: type, view: Callable[[State, Any], View]) -> ListType:
    summary = f"The {kind.plural}, by name."
    return ListType(summary, view_type, lambda state: by_key(state.tables[kind.table]), view)


# Every kind of object has a plain list, unless it is given its own here.
LISTS = {kind.plural: _list_of(kind, kind.report, _plain_view) for kind in KINDS} | {
    "nodes": _list_of(NODES, NodeView, node_view),
    "pools": _list_of(POOLS, PoolView, pool_view),
    "quotas": ListType(
        "The quotas, by name, with what each uses, borrows and waits for.",
        QuotaView,
        lambda state: tenancy.quota_uses(state, sorted(state.quotas)),
        lambda _, use: quota_view(use),
    ),
    "reservations": _list_of(RESERVATIONS, ReservationView, reservation_view),
    "gangs": ListType("The gangs, by name and then by project.", GangView, tenancy.gang_statuses, gang_view),
    "workloads": ListType(
        "The workloads, by name.",
        WorkloadView,
        lambda state: listed_workloads(shown_workloads(state)),
        workload_view,
    ),
    "moves": ListType(
        "The moves, oldest first, and then those that observe mode would make.",
        MoveView,
        _all_moves,
        lambda _, move: move_view(move),
    ),
    "notes": ListType(
        "The workers' obstacles, and what observe mode would do.",
        NoteView,
        lambda state: by_key(state.notes),
        lambda _, note: note_view(note),
    ),
}
