"""A fleet at one revision: its tables of records, and the indexes that are derived from them.

This package may import `scoring`, `usage` and `model`.
"""

from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

from dunnage.engine.model.amounts import is_leaving, limits, resource_names
from dunnage.engine.model.indexes import Index, count
from dunnage.engine.model.policies import in_force
from dunnage.engine.scoring.columns import Columns
from dunnage.engine.scoring.pipeline import Pipeline
from dunnage.engine.state.explanations import Explanations
from dunnage.engine.state.interning import Interner
from dunnage.engine.state.tables import Tables
from dunnage.engine.usage.accounts import Accounts
from dunnage.engine.usage.backlog import Backlog
from dunnage.engine.usage.gangs import GangKey, gang_of
from dunnage_schemas.claims import Volume
from dunnage_schemas.facts import CURRENT, TABLES
from dunnage_schemas.maintenance import Stage, Turn
from dunnage_schemas.model import Budget, Metric, Quota, Template
from dunnage_schemas.policy import Policy
from dunnage_schemas.proposals import Note
from dunnage_schemas.quantities import WHOLE
from dunnage_schemas.records import (
    CapacityReservationRecord,
    HeldRemoval,
    MetricRecord,
    Move,
    NodeRecord,
    Party,
    PoolRecord,
    Status,
    Tombstone,
    WorkloadRecord,
)
from dunnage_schemas.reservations import Occupant, Purpose, Reservation, reservation_key

_NO_STATUS = Status()


class State(Tables):
    def __init__(self) -> None:
        self.nodes: dict[str, NodeRecord] = {}
        self.workloads: dict[str, WorkloadRecord] = {}
        self.reservations: dict[str, Reservation] = {}
        self.explanations = Explanations()
        self.moves: dict[str, Move] = {}
        self.pools: dict[str, PoolRecord] = {}
        self.volumes: dict[str, Volume] = {}
        self.quotas: dict[str, Quota] = {}
        self.budgets: dict[str, Budget] = {}
        self.capacity_reservations: dict[str, CapacityReservationRecord] = {}
        self.metrics: dict[str, MetricRecord] = {}
        self.notes: dict[str, Note] = {}
        self.tombstones: dict[str, Tombstone] = {}
        self.receipts: dict[str, datetime] = {}
        self.removals: dict[str, HeldRemoval] = {}
        self.turns: dict[str, Turn] = {}
        super().__init__({name: vars(self).get(name, {}) for name in TABLES})

        self.accounts = Accounts(self.workloads, self.reservations)
        self.backlog = Backlog()
        # Workloads that are `placed`, `expected`, `resizing` (wish differs from grant), `granted`
        # (unconfirmed), `always-migrate`, `detached` (so that a successor starts), `ending`, `evicted` or
        # `stranded` (they fit nowhere, and have been given devices). Also nodes that are `starting` (new and
        # unproven), and the keys of reservations that are `delivered` (their node has come) or `evicting`.
        # Also nodes that are `unready`, and the ids of unfinished moves that are `restarting`.
        self.flagged = Index[str]()
        # The protected workloads that stay on a node, by how many standby nodes they have.
        self.protected = Index[int]()
        self.workloads_by_lineage = Index[str]()
        self.workloads_by_gang = Index[GangKey]()
        self.quotas_by_project = Index[str]()
        self.reservations_by_taker = Index[str]()
        self.reservations_by_purpose = Index[Purpose]()
        # The workloads that wait for each node that is being bought.
        self.parties = Index[Party]()
        self.nodes_by_pool = Index[str]()
        self.nodes_by_drainer = Index[str]()
        self.nodes_by_rejected = Index[str]()
        self.turns_by_stage = Index[Stage]()
        self.moves_by_state = Index[str]()
        self.moves_by_workload = Index[str]()
        # Each is under its source and its destination.
        self.moves_by_node = Index[str]()
        # The moves that lead an affinity group, under each member. They are also flagged as `leading`.
        self.moves_by_companion = Index[str]()
        self.metrics_by_owner = Index[tuple[str, str]]()
        self.notes_by_worker = Index[str]()
        # The names of the objects whose removal is held, by their kind and whether an event named them.
        self.held = Index[tuple[str, bool]]()
        # How many devices the nodes have, and on how many each workload is recorded, in all.
        self.devices_offered = self.devices_held = 0

        self._columns = Columns(self.nodes, self.accounts)
        self._interner = Interner(self.nodes, self.workloads)
        self._pipelines: dict[str | None, Pipeline] = {}

    @property
    def status(self) -> Status:
        status: Status = self.tables["status"].get(CURRENT, _NO_STATUS)
        return status

    @property
    def policy(self) -> Policy:
        """The fleet's own policy, with what other sources add to it."""
        return self._columns.policy

    @property
    def resource_names(self) -> dict[str, int]:
        """How many nodes and pool templates name each resource."""
        return self._columns.known_resources

    @property
    def columns(self) -> Columns:
        self._columns.refresh()
        return self._columns

    @property
    def pipeline(self) -> Pipeline:
        """The policy's pipeline, over this state's nodes."""
        return self.pipeline_named(None)

    def pipeline_named(self, name: str | None) -> Pipeline:
        """Any pipeline that the policy can name. Raises `UnknownStep`."""
        if name not in self._pipelines:
            self._pipelines[name] = Pipeline(self._columns, name)
        return self._pipelines[name]

    @property
    def undecidable(self) -> str | None:
        """Why no decision may be made now, if so."""
        status = self.status
        if status.syncs or not status.synced:
            return "the fleet is syncing"
        return f"the fleet is stale: nothing was heard for {status.stale_after}" if status.stale else None

    @property
    def braked(self) -> str | None:
        """Why removals are in doubt, so that no pool may shrink, if they are."""
        return " and ".join(brake.reason for _, brake in sorted(self.status.brakes.items())) or None

    def reservation(self, purpose: Purpose, taker: str) -> Reservation | None:
        if taker not in self.reservations_by_taker:
            return None
        return self.reservations.get(reservation_key(purpose, taker))

    def residents(self, node: str) -> Iterator[WorkloadRecord]:
        """The workloads on a node, daemons apart, in no particular order."""
        return map(self.workloads.__getitem__, self.accounts.of(node).residents)

    def active_moves(self) -> list[Move]:
        ids = (*self.moves_by_state.of("planned"), *self.moves_by_state.of("running"))
        return [self.moves[move_id] for move_id in sorted(ids)]

    def overloaded_resources(self, node: NodeRecord) -> list[str]:
        """The resources of which more is reserved on a node, or on one of its devices, than there is.

        Room that is being freed does not count, since its taker starts only once it is free. Nor does room
        that is only set aside.
        """
        account, offered = self.accounts.of(node.name), limits(node)
        if freed := [key for key in account.reservations if self.reservations[key].freeing]:
            with self.speculation():
                for key in freed:
                    self.put("reservations", key, None)
                return self.overloaded_resources(node)
        used = ((name, amount - account.set_aside.get(name, 0)) for name, amount in account.reserved.items())
        over = {name for name, amount in used if amount > offered.get(name, 0)}
        for (name, number), share in account.devices.items():
            if share > WHOLE or number >= node.devices.get(name, number + 1):
                over.add(name)
        return sorted(over)

    def keep(self, table: str, key: str, record: Any) -> None:
        if table == "explanations":
            key = self._interner.name(key)
        elif table == "workloads" and record is not None:
            self._interner.enter(key, record)
        elif table == "nodes" and record is not None:
            self._interner.enter_node(record)
        self.put(table, key, record)

    def _replace(self, table: str, key: str, record: Any) -> Any:
        records, index = self.tables[table], _INDEXERS.get(table)
        old = records.get(key)
        if index and old is not None:
            index(self, key, old, False)
        if record is None:
            records.pop(key, None)
        else:
            records[key] = record
            if index:
                index(self, key, record, True)
        if table == "policy":
            self._pipelines = {}
            self._columns.follow(in_force(records))
        return old

    def _index_node(self, name: str, node: NodeRecord, present: bool) -> None:
        self._columns.enter(name, present)
        self._index_offer(node, present)
        self.devices_offered += sum(node.devices.values()) * (1 if present else -1)
        self.nodes_by_pool.set_member(node.pool, name, present)
        drainer = node.drain.by if node.drain and node.is_emptying else None
        self.nodes_by_drainer.set_member(drainer, name, present)
        if node.joining_since or node.on_trial_since or node.unusable:
            self.flagged.set_member("starting", name, present)
        if not node.ready:
            self.flagged.set_member("unready", name, present)
        for owner in node.rejections:
            self.nodes_by_rejected.set_member(owner, name, present)

    def _index_pool(self, _name: str, pool: PoolRecord, present: bool) -> None:
        self._index_offer(pool.template, present)

    def _index_offer(self, offer: Template, present: bool) -> None:
        for resource in resource_names(offer):
            count(self.resource_names, resource, 1 if present else -1)

    def _index_workload(self, name: str, workload: WorkloadRecord, present: bool) -> None:
        if workload.devices:
            self.devices_held += sum(map(len, workload.devices.values())) * (1 if present else -1)
        self.workloads_by_lineage.set_member(workload.lineage, name, present)
        if workload.gang:
            self.workloads_by_gang.set_member(gang_of(workload), name, present)
        if workload.service:
            self.accounts.neighbours.enter_replica(name, workload.service, present)
        self.accounts.profiles.enter(workload, 1 if present else -1)
        self.accounts.selections.enter(workload, 1 if present else -1)
        if workload.state in ("placed", "expected"):
            self.flagged.set_member(workload.state, name, present)
        if workload.node is None:
            (self.backlog.add if present else self.backlog.remove)(workload)
            if workload.state == "unschedulable" and any(claim.given for claim in workload.device_claims):
                self.flagged.set_member("stranded", name, present)
            return
        if workload.state == "expected":
            # Its hold is charged in its place.
            return
        self._charge(workload, workload.node, present)
        if workload.protected and not (workload.daemon or is_leaving(workload)):
            self.protected.set_member(len(workload.standby), name, present)
        if workload.reserved is not None and workload.reserved != workload.requests and not workload.foreign:
            self.flagged.set_member("resizing", name, present)
        if workload.held is not None:
            self.flagged.set_member("granted", name, present)
        if workload.always_migrate:
            self.flagged.set_member("always-migrate", name, present)
        if workload.ending:
            self.flagged.set_member("ending", name, present)
        if workload.eviction:
            self.flagged.set_member("evicted", name, present)
        if workload.detached_for:
            self.flagged.set_member("detached", name, present)

    def _index_reservation(self, key: str, reservation: Reservation, present: bool) -> None:
        self.reservations_by_taker.set_member(reservation.name, key, present)
        self.reservations_by_purpose.set_member(reservation.purpose, key, present)
        if reservation.node is None:
            self.parties.set_member(reservation.party, reservation.name, present)
            return
        if reservation.party:
            self.flagged.set_member("delivered", key, present)
        if reservation.freeing and reservation.freeing.victims:
            self.flagged.set_member("evicting", key, present)
        self._charge(reservation, reservation.node, present)

    def _charge(self, occupant: Occupant, node: str, present: bool) -> None:
        self.accounts.enter(occupant, node, 1 if present else -1)
        self._columns.touch(node)
        for standby in occupant.standby:
            self._columns.touch(standby.node)

    def _index_slots(self, _name: str, record: CapacityReservationRecord, present: bool) -> None:
        self.accounts.enter_slots(record, 1 if present else -1)
        for node in record.nodes:
            self._columns.touch(node)

    def _index_volume(self, _name: str, volume: Volume, present: bool) -> None:
        self.accounts.holdings.enter_volume(volume, present)

    def _index_quota(self, name: str, quota: Quota, present: bool) -> None:
        for project in quota.projects:
            self.quotas_by_project.set_member(project, name, present)

    def _index_move(self, move_id: str, move: Move, present: bool) -> None:
        self.moves_by_state.set_member(move.state, move_id, present)
        self.moves_by_workload.set_member(move.holder, move_id, present)
        if move.method == "restart" and move.finished_at is None:
            self.flagged.set_member("restarting", move_id, present)
        if move.companions:
            self.flagged.set_member("leading", move_id, present)
            for name in {move.holder, *move.companions}:
                self.moves_by_companion.set_member(name, move_id, present)
        for node in (move.source, move.to):
            self.moves_by_node.set_member(node, move_id, present)

    def _index_metric(self, key: str, metric: Metric, present: bool) -> None:
        if metric.workload:
            self.metrics_by_owner.set_member(("workload", metric.workload), key, present)
        elif metric.node:
            self.metrics_by_owner.set_member(("node", metric.node), key, present)
            self._columns.measure(metric.node, metric, present)

    def _index_turn(self, node: str, turn: Turn, present: bool) -> None:
        self.turns_by_stage.set_member(turn.stage, node, present)
        if turn.stage == "due":
            self._columns.set_due(node, present)

    def _index_note(self, key: str, note: Note, present: bool) -> None:
        self.notes_by_worker.set_member(note.worker, key, present)

    def _index_removal(self, _key: str, removal: HeldRemoval, present: bool) -> None:
        self.held.set_member((removal.kind, removal.named), removal.name, present)


# These are unbound, since bound methods would form a cycle that keeps a dropped state in memory.
_INDEXERS: dict[str, Callable[[State, str, Any, bool], None]] = {
    "nodes": State._index_node,
    "workloads": State._index_workload,
    "reservations": State._index_reservation,
    "pools": State._index_pool,
    "volumes": State._index_volume,
    "quotas": State._index_quota,
    "capacity_reservations": State._index_slots,
    "moves": State._index_move,
    "metrics": State._index_metric,
    "turns": State._index_turn,
    "notes": State._index_note,
    "removals": State._index_removal,
}
