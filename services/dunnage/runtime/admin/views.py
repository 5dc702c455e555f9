"""What the commands and the HTTP API show of the records: the reported fields, and what was decided."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import StrEnum
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import asdict, replace

from dunnage.engine.model.amounts import limits, occupied, watermarks
from dunnage.engine.model.shape import shape_of
from dunnage.engine.planners.dry_run import strictest
from dunnage.engine.rules.holds import second_name
from dunnage.engine.rules.mobility import history, in_order
from dunnage.engine.rules.pool_size import members, size_of, standstill
from dunnage.engine.rules.rejections import why_back_off, with_rejections
from dunnage.engine.rules.reservations import as_expected
from dunnage.engine.scoring.explain import decide
from dunnage.engine.state import State
from dunnage.runtime.base.tasks import now
from dunnage.runtime.store.dead_letters import StoredLetter
from dunnage_schemas.base import Schema, as_reported
from dunnage_schemas.codec import to_builtins
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.model import Node, Pool, Workload
from dunnage_schemas.proposals import Note, PlanMove
from dunnage_schemas.quantities import Resources
from dunnage_schemas.records import Move, NodeRecord, PoolRecord, WorkloadRecord
from dunnage_schemas.reservations import Reservation

T = TypeVar("T")
View = dict[str, Any]
BY_NAME = attrgetter("name")


class Kind(StrEnum):
    nodes = "nodes"
    workloads = "workloads"
    moves = "moves"
    pools = "pools"
    notes = "notes"


class Listing(NamedTuple):
    """Records in order, and how to show one, so that a page costs only its own views."""

    records: Sequence[Any]
    view: Callable[[Any], View]


def listing(state: State, kind: Kind, project: str | None = None) -> Listing:
    match kind:
        case Kind.nodes:
            return Listing(_by_key(state.nodes), partial(node_view, state))
        case Kind.workloads:
            return Listing(listed_workloads(shown_workloads(state), project), partial(workload_view, state))
        case Kind.pools:
            return Listing(_by_key(state.pools), partial(pool_view, state))
        case Kind.moves:
            proposed = (one for one in state.notes.items() if isinstance(one[1].proposed, PlanMove))
            return Listing([*in_order(state.moves.values()), *sorted(proposed)], move_view)
        case Kind.notes:
            return Listing(_by_key(state.notes), note_view)


def _by_key(table: Mapping[str, T]) -> list[T]:
    return [table[key] for key in sorted(table)]


def _view(record: NodeRecord | WorkloadRecord | PoolRecord, kind: type[Schema], **more: object) -> View:
    given = {key: value for key, value in more.items() if value is not None}
    return {"name": record.name, **to_builtins(as_reported(record, kind)), **given}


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
        reserved=Resources(nothing | account.reserved),
        migrating=Resources(nothing | account.migrating),
        watermark=Resources(watermarks(node, state.policy.watermark)) or None,
        overBudget=bool(state.over_budget(node)),
        workloads=len(account.residents) + len(account.daemons) + holds,
        drain=node.drain,
        machine=node.machine,
        packLeft=strictest(node.marks),
        marks=node.marks or None,
        rejections=list(node.rejections.values()) or None,
    )


def shown_workloads(state: State) -> list[WorkloadRecord]:
    """The workloads as users see them. An `expected` one is on its held node, and so is a second hold."""
    shown = state.workloads.copy()
    shown.update({name: as_expected(state, shown[name]) for name in state.flagged.of("expected")})
    keys = state.reservations_by_purpose.of("second-hold")
    return [*shown.values(), *(_as_workload(state.reservations[key]) for key in keys)]


def shown_workload(state: State, name: str) -> WorkloadRecord | None:
    if name in state.workloads:
        return as_expected(state, state.workloads[name])
    hold = _hold_shown_as(state, name)
    return _as_workload(hold) if hold else None


def _hold_shown_as(state: State, name: str) -> Reservation | None:
    taker = name.removesuffix(second_name(""))
    return state.reservation("hold", name) or (
        state.reservation("second-hold", taker) if taker != name else None
    )


def _as_workload(second_hold: Reservation) -> WorkloadRecord:
    fields = asdict(replace(as_reported(second_hold, Workload), name=second_name(second_hold.name)))
    return WorkloadRecord(**fields, state="expected", arrival=0, arrived_at=now())


def workload_view(state: State, workload: WorkloadRecord) -> View:
    """Shows a record of `shown_workloads`. Of the state, it reads only the notes and the reservations."""
    hold = _hold_shown_as(state, workload.name) if workload.state == "expected" else None
    reason, obstacle = workload.reason, state.notes.get(f"autoscaler/obstacle/workload/{workload.name}")
    return _view(
        workload,
        Workload,
        state=workload.state,
        reason=f"{reason}; {obstacle.text}" if reason and obstacle else reason,
        devices=workload.devices,
        reserved=workload.reserved or (occupied(workload) if workload.node else None),
        held=workload.held,
        priority=workload.priority,
        migratable=workload.migratable,
        migrating=workload.migrating or workload.move is not None,
        move=workload.move,
        heldUntil=hold.until if hold else None,
    )


def listed_workloads(workloads: Iterable[WorkloadRecord], project: str | None = None) -> list[WorkloadRecord]:
    return sorted((workload for workload in workloads if project in (None, workload.project)), key=BY_NAME)


def pool_view(state: State, pool: PoolRecord) -> View:
    return _view(
        pool,
        Pool,
        min=pool.min,
        size=len(members(state, pool.name)),
        target=size_of(state, pool),
        backOffUntil=pool.back_off_until,
        unjoined=sorted(pool.unjoined) or None,
        error=standstill(state, pool, now()) or pool.error,
    )


def move_view(move: Move | tuple[str, Note]) -> View:
    """A real move, or a note with its key, of one that a worker would make in `act` mode."""
    if isinstance(move, Move):
        view: View = to_builtins(replace(move, explanation=None))
        return view | {"proposed": False}
    key, plan = move[0], move[1].proposed
    assert isinstance(plan, PlanMove)
    where = {"id": key, "workload": plan.workload, "from": plan.source, "to": plan.to}
    return where | {"state": "proposed", "reason": plan.reason, "cause": plan.cause, "proposed": True}


def note_view(note: Note) -> View:
    view: View = to_builtins(replace(note, proposed=None))
    return view | {"proposed": note.proposed is not None}


def letter_view(kept: StoredLetter) -> View:
    return {"number": kept.number, "at": kept.at, **to_builtins(kept.letter)}


def explanation_view(state: State, workload: str) -> View | None:
    """Why a workload is where it is. Its state is `asked` if another scheduler's question is all we know."""
    record, decision = shown_workload(state, workload), state.explanations.get(workload)
    view: View = {"workload": workload, "state": "asked", "node": None, "devices": {}}
    if record is None:
        if decision is None:
            return None
        rest = {"decision": decision, "now": None, "answer": decision, "moves": (), "notes": ()}
        return view | {"reason": decision.reason} | rest
    if record.node:
        reason = decision.reason if decision else "the platform reported it there; Dunnage did not choose"
    else:
        reason = waiting_reason(state, record)
    shape = with_rejections(state, record, shape_of(record))
    notes = (one for one in state.notes.items() if (one[1].about, one[1].name) == ("workload", workload))
    return view | {
        "state": record.state,
        "node": record.node,
        "devices": record.devices,
        "reason": reason,
        "decision": decision,
        "now": None if record.node else decide(state.pipeline, workload, shape),
        "answer": state.explanations.get(second_name(workload)),
        "moves": history(state, workload),
        "notes": [note_view(note) for _, note in sorted(notes)],
    }


def waiting_reason(state: State, workload: WorkloadRecord) -> str:
    reason: str | None = workload_view(state, workload).get("reason")
    return (
        why_back_off(state, workload, now())
        or reason
        or state.undecidable
        or "no scheduler has placed it yet"
    )


def _exported_node(node: NodeRecord) -> Node:
    drained = node.drain is not None and node.drain.by == "operator"
    cordoned, keep = node.cordoned or drained, node.keep or drained
    reported: View = asdict(as_reported(node, Node)) | {"cordoned": cordoned, "keep": keep}
    del reported["shows"]
    return Node(**reported)


def _exported_workload(workload: WorkloadRecord) -> Workload:
    migrating = workload.migrating or workload.move is not None
    return replace(
        as_reported(workload, Workload), migrating=migrating, reserved=workload.held or workload.reserved
    )


def exporter(state: State) -> Callable[[], FleetFile]:
    """Takes the state as it is now, and leaves the long part to a function that any thread may call."""
    nodes, workloads, pools, metrics = (
        dict(state.nodes),
        dict(state.workloads),
        dict(state.pools),
        dict(state.metrics),
    )
    policy = state.policy if state.tables["policy"] else None

    def export() -> FleetFile:
        reported = (
            workload for workload in _by_key(workloads) if workload.seen or workload.state != "expected"
        )
        return FleetFile(
            nodes=tuple(_exported_node(node) for node in _by_key(nodes) if not node.removing),
            workloads=tuple(map(_exported_workload, sorted(reported, key=lambda one: one.arrival))),
            pools=tuple(replace(as_reported(pool, Pool), size=None) for pool in _by_key(pools)),
            metrics=tuple(_by_key(metrics)),
            policy=policy,
        )

    return export


def exported(state: State) -> FleetFile:
    """The fleet as a file, in which a workload has `reserved` all that it may hold. Holds are left out."""
    return exporter(state)()
