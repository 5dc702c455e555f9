"""Turns a log into the events that came from outside, leaving out all that the fleet's policy caused."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from math import inf
from typing import Generic, NamedTuple, TypeVar

from msgspec.structs import replace

from dunnage.engine.model.claims import unassigned
from dunnage.engine.rules.reservations import departed
from dunnage.engine.rules.slots import wanted_terms
from dunnage.engine.state import State
from dunnage.files.tables.records import Stay
from dunnage.simulation.scenario import Cue, Expendable, Sighting
from dunnage_schemas import inbound
from dunnage_schemas.base import Schema, as_reported
from dunnage_schemas.facts import (
    CURRENT,
    Changes,
    Fact,
    MoveAdvanced,
    MoveFinished,
    PoolResized,
    WorkloadEvicted,
)
from dunnage_schemas.model import Node, Pool, Showing, Workload
from dunnage_schemas.policy import Policy, PolicyExtension
from dunnage_schemas.records import NodeRecord, WorkloadRecord

R = TypeVar("R", Node, Workload)


class _When(NamedTuple):
    order: int
    seconds: float


@dataclass(eq=False)
class _Life(Generic[R]):
    """One node or workload, with each report that differs from the one before."""

    reports: list[tuple[_When, R]] = field(default_factory=list)
    end: _When | None = None

    def add(self, when: _When, report: R) -> None:
        if not self.reports or self.reports[-1][1] != report:
            self.reports.append((when, report))


@dataclass(eq=False)
class _WorkloadLife(_Life[Workload]):
    # Its name in the simulation, which it keeps when a move replaces it.
    name: str = ""
    sighting: Sighting | None = None
    # It was evicted and then removed, and nothing has replaced it. Nobody knows how long it would have run.
    cut_short: bool = False


@dataclass(eq=False)
class _NodeLife(_Life[Node]):
    # It came in a listing, or before any workload, so it may have been there all along.
    found: bool = False
    pool: str | None = None
    drained: inbound.CordonRequest | inbound.DrainRequest | None = None
    drains: list[tuple[_When, Schema]] = field(default_factory=list)


class Script:
    """Collects the events. Call `before` and `after` around applying each fact to `state`."""

    def __init__(self, state: State) -> None:
        self._state, self._order, self._seconds = state, count(), 0.0
        self._others: list[tuple[_When, Schema]] = []
        # These hold every life, and then those that have not ended by their names in the log.
        self._workloads: dict[_WorkloadLife, None] = {}
        self._nodes: list[_NodeLife] = []
        self._live_workloads: dict[str, _WorkloadLife] = {}
        self._live_nodes: dict[str, _NodeLife] = {}
        self._names: set[str] = set()
        # The workloads whose part a successor has taken, and those of this fact that Dunnage had advised on.
        self._replaced: set[str] = set()
        self._advised: set[str] = set()
        # The lineage and life of each victim that has neither come back nor been replaced, by its name.
        self._victims: dict[str, tuple[str | None, _WorkloadLife]] = {}
        self._pools: dict[str, Pool] = {}
        # For each pool, when it became known and when it was first resized.
        self._known_at: dict[str, int] = {}
        self._resized_at: dict[str, int] = {}
        self._halted = self._paused = False
        # The fleet's own policies and its pauses, which only a run that repeats the log follows.
        self._orders: list[tuple[_When, Schema]] = []

    def before(self, fact: Fact) -> None:
        self._advised = {name for name in fact.changes.workloads if name in self._state.explanations}
        if isinstance(fact, MoveAdvanced) and fact.successor:
            self._succeed(fact.workload, fact.successor, fact.changes)
        elif isinstance(fact, MoveFinished) and departed(self._state, fact.workload):
            self._forget(fact.workload)
        elif isinstance(fact, WorkloadEvicted) and (life := self._live_workloads.get(fact.workload)):
            self._victims[fact.workload] = self._state.workloads[fact.workload].lineage, life
        elif isinstance(fact, PoolResized):
            self._resized_at.setdefault(fact.pool, next(self._order))

    def after(self, changes: Changes, seconds: float, *, opening: bool = False) -> None:
        self._seconds = seconds
        if self._halted != bool(self._state.undecidable):
            self._halted = not self._halted
            self._add_event(inbound.SyncStart() if self._halted else inbound.SyncFinish())
        if self._paused != self._state.status.paused:
            self._paused = not self._paused
            self._orders.append(
                (self._now(), inbound.PauseRequest() if self._paused else inbound.ResumeRequest())
            )
        for key, policy in changes.policy.items():
            if key == CURRENT:
                self._orders.append((self._now(), policy or Policy()))
            else:
                self._add_event(_extension(key, policy or Policy()))
        for name, node in changes.nodes.items():
            self._follow_node(name, node, opening)
        for name, pool in changes.pools.items():
            self._follow_pool(name, pool and as_reported(pool, Pool))
        for name, volume in changes.volumes.items():
            self._add_event(
                replace(volume, uid=None, version=None) if volume else inbound.VolumeRemoval(name=name)
            )
        for name, quota in changes.quotas.items():
            self._add_event(
                replace(quota, uid=None, version=None, source=None)
                if quota
                else inbound.QuotaRemoval(name=name)
            )
        for name, budget in changes.budgets.items():
            self._add_event(
                replace(budget, uid=None, version=None) if budget else inbound.BudgetRemoval(name=name)
            )
        for name, reservation in changes.capacity_reservations.items():
            # The run has a calendar of its own, so the reservation comes and goes as its dates made it.
            is_in_force = reservation and (reservation.met or reservation.reason)
            self._add_event(
                wanted_terms(reservation)
                if reservation and is_in_force
                else inbound.ReservationRemoval(name=name)
            )
        for name, workload in changes.workloads.items():
            self._follow_workload(name, workload, opening)
        for metric in filter(None, changes.metrics.values()):
            self._add_event(replace(metric, at=None))

    def cues(self, *, as_logged: bool) -> list[Cue]:
        """`as_logged` adds the policies, the pauses and every node of a pool that was never resized."""
        told = [*self._others, *self._node_reports(as_logged), *self._workload_reports()]
        told += self._orders if as_logged else ()
        return [Cue(when.seconds, report) for when, report in sorted(told, key=lambda timed: timed[0])]

    def stays(self) -> Iterator[Stay]:
        """Yields a stay for each stretch in which a workload did not change."""
        for life in self._workloads:
            ends = (*(when for when, _ in life.reports[1:]), life.end)
            for (start, report), end in zip(life.reports, ends, strict=True):
                yield Stay(report, start.seconds, end.seconds if end else None)

    def __len__(self) -> int:
        return len(self._workloads)

    def _now(self) -> _When:
        return _When(next(self._order), self._seconds)

    def _add_event(self, report: Schema) -> None:
        self._others.append((self._now(), report))

    def _follow_pool(self, name: str, pool: Pool | None) -> None:
        if pool is None:
            self._pools.pop(name, None)
            self._add_event(inbound.PoolRemoval(name=name))
        elif self._pools.get(name) != (pool := replace(pool, uid=None, version=None, size=None, fault=None)):
            self._pools[name] = pool
            self._known_at.setdefault(name, next(self._order))
            self._add_event(pool)

    def _follow_node(self, name: str, record: NodeRecord | None, opening: bool) -> None:
        life = self._live_nodes.get(name)
        if record is None:
            if life:
                self._live_nodes.pop(name).end = self._now()
            return
        if life is None:
            if record.removing:
                return
            found = opening or self._halted or not self._state.workloads
            life = self._live_nodes[name] = _NodeLife(found=found)
            self._nodes.append(life)
        life.pool = record.pool or life.pool
        life.add(self._now(), _untouched(record))
        request: inbound.CordonRequest | inbound.DrainRequest | None = None
        if (drain := record.drain) and drain.stays:
            request = inbound.CordonRequest(node=name)
        elif drain and drain.by == "operator":
            request = inbound.DrainRequest(node=name, cold=drain.cold)
        if life.drained != request:
            life.drained = request
            life.drains.append((self._now(), request or inbound.UndrainRequest(node=name)))

    def _node_reports(self, as_logged: bool) -> Iterator[tuple[_When, Schema]]:
        """Yields the nodes' events. A pool gets only its first nodes, and the policy decides their fate."""
        for life in self._nodes:
            (start, first), pool = life.reports[0], life.pool or ""
            if pool not in self._known_at or (as_logged and pool not in self._resized_at):
                yield from (*life.reports, *life.drains)
                if life.end:
                    yield life.end, inbound.NodeRemoval(name=first.name)
            elif start.order < (self._resized_at.get(pool, inf) if life.found else self._known_at[pool]):
                reports = (node for _, node in life.reports)
                usable = (node for node in reports if node.ready and not (node.cordoned or node.fault))
                yield start, replace(next(usable, first), pool=pool)
                yield from life.drains

    def _follow_workload(self, name: str, record: WorkloadRecord | None, opening: bool) -> None:
        life = self._live_workloads.get(name)
        if record is None:
            if life and name in self._victims:
                self._live_workloads.pop(name).cut_short = True
                return
            if life:
                life.end = life.end or self._now()
            if not departed(self._state, name):
                self._replaced.discard(name)
                self._forget(name)
            return
        if name in self._replaced:
            return
        if record.daemon and record.node is None:
            return
        if life and not record.eviction:
            self._victims.pop(name, None)
        if (life := life or self._take_over(record)) is None:
            life = self._live_workloads[name] = _WorkloadLife(name=self._unused(name))
            self._workloads[life] = None
            if record.node and (opening or (record.state == "running" and name not in self._advised)):
                known, crowd = record.node in self._state.nodes, self._state.accounts.of(record.node).reserved
                seen = replace(_unplaced(record, life.name), node=record.node, devices=record.devices)
                life.sighting = Sighting(workload=seen, crowd=dict(crowd) if known else None)
        life.add(self._now(), _unplaced(record, life.name, life.reports[0][1] if life.reports else None))

    def _take_over(self, record: WorkloadRecord) -> _WorkloadLife | None:
        """A new workload with a victim's name or lineage goes on with its life, as that victim come back."""
        victims = self._victims.items() if record.lineage else ()
        kin = (name for name, (lineage, _) in victims if lineage == record.lineage)
        if (name := record.name if record.name in self._victims else next(kin, None)) is None:
            return None
        life = self._live_workloads[record.name] = self._victims.pop(name)[1]
        if not life.cut_short:
            del self._live_workloads[name]
            self._replaced.add(name)
        life.cut_short = False
        return life

    def _unused(self, name: str) -> str:
        while name in self._names:
            name += "+"
        self._names.add(name)
        return name

    def _forget(self, name: str) -> None:
        if life := self._live_workloads.pop(name, None):
            self._names.remove(life.name)

    def _succeed(self, name: str, successor: str, changes: Changes) -> None:
        """A workload that a move replaced would have gone on running under another policy."""
        if (life := self._live_workloads.pop(name, None)) is None:
            return
        if successor in self._live_workloads:
            del self._workloads[self._live_workloads[successor]]
            self._forget(successor)
        if successor != name and changes.workloads.get(name):
            self._replaced.add(name)
        life.end, self._live_workloads[successor] = None, life

    def _workload_reports(self) -> Iterator[tuple[_When, Schema]]:
        for life in self._workloads:
            (start, first), *later = life.reports
            yield start, life.sighting or first
            if life.cut_short:
                yield start, Expendable(name=life.name)
            yield from later
            if life.end:
                yield life.end, inbound.WorkloadRemoval(name=life.name)


def _extension(key: str, stored: Policy) -> PolicyExtension:
    return PolicyExtension(
        source=key.removeprefix("from/"),
        assignment_groups=stored.assignment_groups,
        pipelines=stored.pipelines,
        steal=stored.steal,
        spread_over=stored.spread_over,
        template_defaults=stored.autoscaler.template_defaults,
        daemons=stored.autoscaler.daemons,
    )


def _untouched(record: NodeRecord) -> Node:
    """Returns the node without the ratios and marks that Dunnage gave it."""
    node = as_reported(record, Node)
    return replace(
        node, uid=None, version=None, overcommit=record.own_ratios, writable_ratios=None, shows=Showing()
    )


def _unplaced(record: WorkloadRecord, name: str, first: Workload | None = None) -> Workload:
    """Returns what a workload asks for, without its node and without any grant after its arrival."""
    return replace(
        unassigned(as_reported(record, Workload)),
        name=name,
        uid=None,
        version=None,
        node=None,
        reserved=(first or record).reserved,
        migrating=False,
        unconfirmed=False,
        ending=False,
        foreign=False,
        nominated=None,
        lineage=None,
        past_moves=(),
        details={},
    )
