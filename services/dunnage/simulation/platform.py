"""An ideal platform: nothing fails, workloads start at once, and boots and moves take set times."""

from collections import Counter, defaultdict
from functools import partial

from msgspec.structs import replace

from dunnage.engine.model.amounts import limits
from dunnage.engine.rules import judge
from dunnage.engine.rules.pool_size import launched, naming_labels
from dunnage.files.tables.records import Stay
from dunnage.simulation.clock import Clock
from dunnage.simulation.ledger import Ledger
from dunnage.simulation.scenario import Scenario, Sighting
from dunnage_schemas import facts
from dunnage_schemas.base import Schema, as_reported
from dunnage_schemas.inbound import MoveFinish, NodeRemoval, PoolConfirmation, PoolRemoval, WorkloadRemoval
from dunnage_schemas.model import Node, Workload
from dunnage_schemas.proposals import StartMove
from dunnage_schemas.records import NodeRecord


class Platform:
    def __init__(self, scenario: Scenario, clock: Clock, ledger: Ledger) -> None:
        # During the warm-up, nodes take no time to boot.
        self.warming_up = True
        self.moves_ended = 0
        self._clock, self._ledger, self._timing = clock, ledger, scenario.timing
        self._booting: dict[str, list[str]] = defaultdict(list)
        self._launched: Counter[str] = Counter()
        fleet = scenario.fleet
        given = [*fleet.nodes, *(cue.report for cue in scenario.cues if isinstance(cue.report, Node))]
        self._given_names, self._naming = {node.name for node in given}, naming_labels(given)
        for report in (*fleet.nodes, *fleet.pools, *(replace(one, at=None) for one in fleet.metrics)):
            ledger.observe(report)
        for pool in fleet.pools:
            self._launch(pool.name)
        for stay in scenario.stays:
            clock.at(stay.start, partial(self._arrive, stay))
        for cue in scenario.cues:
            clock.at(cue.seconds, partial(self._play, cue.report))

    def carry_out(self) -> None:
        """Do what the facts logged since the last call ask for."""
        ledger = self._ledger
        while ledger.unread:
            match fact := ledger.unread.popleft():
                case facts.WorkloadPlaced() | facts.WorkloadGranted():
                    ledger.observe(as_reported(ledger.state.workloads[fact.workload], Workload))
                case facts.MovePlanned():
                    ledger.propose([StartMove(id=fact.id)])
                case facts.MoveStarted():
                    self._clock.at(self._clock.seconds + self._timing.move_time, partial(self._land, fact.id))
                case facts.PoolResized():
                    for name in fact.remove:
                        self._remove(name)
                    ledger.observe(PoolConfirmation(pool=fact.pool, size=fact.target))
                    self._launch(fact.pool)

    def _arrive(self, stay: Stay) -> None:
        self._ledger.observe(stay.workload)
        if stay.end is not None:
            self._clock.at(stay.end, partial(self._ledger.observe, WorkloadRemoval(name=stay.workload.name)))

    def _play(self, report: Schema) -> None:
        """Report what a log did, but for where workloads are and the ratios, which this run decides."""
        state = self._ledger.state
        match report:
            case Sighting():
                self._sight(report)
                return
            case NodeRemoval():
                self._remove(report.name)
                return
            case Workload() if old := state.workloads.get(report.name):
                report = replace(report, node=old.node, devices=old.devices, reserved=old.reserved)
            case Workload(daemon=True):
                return
            case Node() if node := state.nodes.get(report.name):
                ratios = {
                    name: node.overcommit[name]
                    for name in node.overcommit_before
                    if name not in report.devices
                }
                report = replace(report, overcommit=report.overcommit | ratios)
            case PoolRemoval():
                self._booting.pop(report.name, None)
        self._ledger.observe(report)

    def _sight(self, sighting: Sighting) -> None:
        """It keeps its node, unless that is missing here or would be more overloaded than it was."""
        state, workload, crowd = self._ledger.state, sighting.workload, sighting.crowd
        node = state.nodes.get(workload.node or "")
        if crowd is None or (node and (workload.daemon or self._has_room(node, workload, crowd))):
            self._ledger.observe(workload)
        elif not workload.daemon:
            self._ledger.observe(replace(workload, node=None, devices={}))

    def _has_room(self, node: NodeRecord, workload: Workload, crowd: dict[str, int]) -> bool:
        state, offered = self._ledger.state, limits(node)
        with state.speculation():
            judge.observe(state, workload, self._clock.now)
            reserved = state.accounts.of(node.name).reserved
            return not node.removing and all(
                amount <= max(offered.get(name, 0), crowd.get(name, 0)) for name, amount in reserved.items()
            )

    def _remove(self, name: str) -> None:
        """Its daemons go with a node, and its other workloads need a new one."""
        state = self._ledger.state
        self._ledger.observe(NodeRemoval(name=name))
        for workload in [state.workloads[one] for one in sorted(state.accounts.of(name).names)]:
            if workload.daemon:
                self._ledger.observe(WorkloadRemoval(name=workload.name))
            else:
                self._ledger.observe(replace(as_reported(workload, Workload), node=None, devices={}))
        for move in state.active_moves():
            if move.to == name:
                self._ledger.observe(MoveFinish(id=move.id, outcome="failed"))

    def _land(self, move: str) -> None:
        self._ledger.observe(MoveFinish(id=move, outcome="succeeded"))
        self.moves_ended += 1

    def _launch(self, pool: str) -> None:
        """Boot as many nodes as the pool is waiting for. If it has given some up, the oldest go."""
        booting, wanted = self._booting[pool], len(self._ledger.state.pools[pool].launches)
        del booting[: max(0, len(booting) - wanted)]
        ready_at = self._clock.seconds + (0 if self.warming_up else self._timing.boot_time)
        while len(booting) < wanted:
            self._launched[pool] += 1
            if (name := f"{pool}-{self._launched[pool]}") not in self._given_names:
                booting.append(name)
                self._clock.at(ready_at, partial(self._register, pool, name))

    def _register(self, pool: str, name: str) -> None:
        if name in self._booting[pool]:
            self._booting[pool].remove(name)
            state = self._ledger.state
            node = launched(state.pools[pool].template, name, state.policy, self._naming)
            self._ledger.observe(replace(node, pool=pool))
