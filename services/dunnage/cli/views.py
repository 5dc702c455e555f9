"""What `get -o json` and `export` show of the records: the reported fields, and what was decided."""

from typing import Any

from msgspec.structs import asdict, replace

from dunnage.engine.amounts import limits, occupied, watermarks
from dunnage.engine.mobility import in_order
from dunnage.engine.plan import strictest
from dunnage.engine.sizing import members, size_of, standstill
from dunnage.engine.state import State
from dunnage.runtime.tasks import now
from dunnage_schemas.base import Schema, as_reported
from dunnage_schemas.codec import to_builtins
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.model import Node, Pool, Workload
from dunnage_schemas.proposals import Note, PlanMove
from dunnage_schemas.quantities import Resources
from dunnage_schemas.records import NodeRecord, PoolRecord, WorkloadRecord

View = dict[str, Any]


def _view(record: NodeRecord | WorkloadRecord | PoolRecord, kind: type[Schema], **more: object) -> View:
    given = {key: value for key, value in more.items() if value is not None}
    return {"name": record.name, **to_builtins(as_reported(record, kind)), **given}


def node_view(state: State, node: NodeRecord) -> View:
    account, offered = state.accounts.of(node.name), limits(node)
    nothing = dict.fromkeys(offered, 0)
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
        workloads=len(account.residents) + len(account.daemons),
        drain=node.drain,
        machine=node.machine,
        packLeft=strictest(node.marks),
        marks=node.marks or None,
    )


def workload_view(state: State, workload: WorkloadRecord) -> View:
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
        heldUntil=workload.hold.until if workload.hold else None,
    )


def listed_workloads(state: State) -> list[WorkloadRecord]:
    """By name, less those that are gone and only hold a move's room."""
    return [workload for _, workload in sorted(state.workloads.items()) if workload.state != "departed"]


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


def move_views(state: State) -> list[View]:
    """Real moves, oldest first, and then those that a worker would make in `act` mode."""
    moves = in_order(state.moves.values())
    views: list[View] = [to_builtins(replace(move, explanation=None)) | {"proposed": False} for move in moves]
    for key, note in sorted(state.notes.items()):
        if isinstance(move := note.proposed, PlanMove):
            where = {"id": key, "workload": move.workload, "from": move.source, "to": move.to}
            views.append(
                where | {"state": "proposed", "reason": move.reason, "cause": move.cause, "proposed": True}
            )
    return views


def note_view(note: Note) -> View:
    view: View = to_builtins(replace(note, proposed=None))
    return view | {"proposed": note.proposed is not None}


def _exported_node(node: NodeRecord) -> Node:
    drained = node.drain is not None and node.drain.by == "operator"
    cordoned, keep = node.cordoned or drained, node.keep or drained
    reported: View = asdict(as_reported(node, Node)) | {"cordoned": cordoned, "keep": keep}
    del reported["shows"]
    return Node(**reported)


def _exported_workload(workload: WorkloadRecord) -> Workload:
    if workload.hold:
        return replace(as_reported(workload, Workload), node=None, devices={})
    migrating = workload.migrating or workload.move is not None
    return replace(
        as_reported(workload, Workload), migrating=migrating, reserved=workload.held or workload.reserved
    )


def exported(state: State) -> FleetFile:
    """The fleet as a file, in which a workload has `reserved` all that it may hold. Holds are left out."""
    reported = (one for one in listed_workloads(state) if one.seen or not one.hold)
    workloads = sorted(reported, key=lambda workload: workload.arrival)
    return FleetFile(
        nodes=tuple(_exported_node(node) for _, node in sorted(state.nodes.items()) if not node.removing),
        workloads=tuple(map(_exported_workload, workloads)),
        pools=tuple(replace(as_reported(pool, Pool), size=None) for _, pool in sorted(state.pools.items())),
        metrics=tuple(metric for _, metric in sorted(state.metrics.items())),
        policy=state.policy if state.tables["policy"] else None,
    )
