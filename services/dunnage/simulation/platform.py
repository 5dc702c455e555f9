"""Simulates a platform on which starts, boots and moves take set times.

Nothing fails, but for the moves of a run that repeats a log.
It reports to the engine's own ledger, which needs no servers. An evicted workload ends after its grace period
and then waits again. A job that is placed again runs its whole duration anew.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial

from msgspec.structs import replace

from dunnage.engine.model.amounts import limits
from dunnage.engine.model.policies import unbraked
from dunnage.engine.rules import judge
from dunnage.engine.rules.ledger import Ledger
from dunnage.engine.rules.pool_size import next_domain
from dunnage.engine.rules.prediction import Predictor
from dunnage.engine.state import State
from dunnage.files.tables.records import Stay
from dunnage.simulation.clock import Clock
from dunnage.simulation.scenario import Expendable, Scenario, Sighting
from dunnage_schemas import facts
from dunnage_schemas.base import Schema, as_reported
from dunnage_schemas.inbound import MoveFinish, NodeRemoval, PoolConfirmation, PoolRemoval, WorkloadRemoval
from dunnage_schemas.model import Node, Workload
from dunnage_schemas.policy import Brakes, Policy
from dunnage_schemas.proposals import Action, StartMove
from dunnage_schemas.records import NodeRecord, WorkloadRecord

# Looking for old records costs a pass over them all, and hardly matters to a run.
_EXPIRE_EVERY = timedelta(minutes=10)
Reader = Callable[[facts.Fact], None]


class Platform:
    def __init__(self, scenario: Scenario, policy: Policy, clock: Clock, reader: Reader) -> None:
        """`reader` is given each fact at once. The platform itself acts on them in `carry_out`."""
        self.state = State()
        # During the warm-up, nodes take no time to boot.
        self.warming_up = True
        self.moves_ended = 0
        self._failure_share = scenario.conduct.failure_share if scenario.conduct else 0
        # The duration of each job that has arrived and not left, and when each one that runs will be done.
        self.jobs: dict[str, float] = {}
        self.due: dict[str, float] = {}
        self._expendable: set[str] = set()
        # The fleet file's budgets, and the budgets of each victim that has ended and waits again.
        self._budgets = {budget.name: budget for budget in scenario.fleet.budgets}
        self._down: dict[str, tuple[str, ...]] = {}
        self._clock, self._reader, self._timing = clock, reader, scenario.timing
        self._ledger = Ledger(clock.now, _EXPIRE_EVERY)
        self._unread: deque[facts.Fact] = deque()
        self._booting: dict[str, list[str]] = defaultdict(list)
        self._launched: Counter[str] = Counter()
        fleet = scenario.fleet
        given = [*fleet.nodes, *(cue.report for cue in scenario.cues if isinstance(cue.report, Node))]
        self._given_names = {node.name for node in given}
        metrics = (replace(metric, at=None) for metric in fleet.metrics)
        reservations = (replace(each, start=None, until=None) for each in fleet.reservations)
        objects = *fleet.nodes, *fleet.pools, *fleet.volumes, *fleet.quotas, *fleet.budgets, *reservations
        for report in (policy if scenario.cues else unbraked(policy), *objects, *metrics):
            self.observe(report)
        for pool in fleet.pools:
            self._launch(pool.name)
        for stay in scenario.stays:
            clock.at(stay.start, partial(self._arrive, stay))
        for cue in scenario.cues:
            clock.at(cue.seconds, partial(self._play, cue.report))

    def observe(self, event: Schema) -> None:
        """Reports an event. A trace is true, so no removal is held, and only a policy's own brakes apply."""
        if isinstance(event, Policy):
            own = replace(event, brakes=replace(event.brakes, share=1))
            event = unbraked(event) if event.brakes == Brakes() else own
        self._judge([event], ())

    def carry_out(self, actions: Sequence[Action]) -> bool:
        """Proposes actions, and does what the facts since the last call ask for.

        Returns whether anything was logged. What is refused is decided again later, as on a live fleet.
        """
        revision = self.state.revision
        self._judge((), actions)
        while self._unread:
            match fact := self._unread.popleft():
                case facts.WorkloadPlaced() if delay := self._timing.start_time:
                    self._clock.at(
                        self._clock.seconds + delay, partial(self._confirm, fact.workload, fact.node)
                    )
                case facts.WorkloadPlaced():
                    self._confirm(fact.workload, fact.node)
                case facts.WorkloadGranted():
                    self.observe(as_reported(self.state.workloads[fact.workload], Workload))
                case facts.WorkloadEvicted():
                    self._evict(self.state.workloads[fact.workload])
                case facts.MovePlanned():
                    self._judge((), [StartMove(id=fact.id)])
                case facts.MoveStarted():
                    self._clock.at(self._clock.seconds + self._timing.move_time, partial(self._land, fact.id))
                case facts.PoolResized():
                    for name in fact.remove:
                        self._remove(name)
                    self.observe(PoolConfirmation(pool=fact.pool, size=fact.target))
                    self._launch(fact.pool)
        return self.state.revision > revision

    def _judge(self, events: Sequence[Schema], actions: Sequence[Action]) -> None:
        for fact in self._ledger.judge(self.state, self._clock.now, events, actions).facts:
            self._unread.append(fact)
            self._reader(fact)

    def _arrive(self, stay: Stay) -> None:
        name = stay.workload.name
        self.observe(stay.workload)
        if stay.duration is not None:
            self.jobs[name] = stay.duration
        if stay.workload.node:
            self._start(name)
        if stay.end is not None:
            self._clock.at(stay.end, partial(self._leave, name))

    def _confirm(self, name: str, node: str) -> None:
        """Reports that a placed workload runs, unless it has gone meanwhile."""
        if (workload := self.state.workloads.get(name)) and workload.node == node:
            self.observe(as_reported(workload, Workload))
            self._start(name)

    def _start(self, name: str) -> None:
        self._count_down(name, ())
        if name in self.jobs:
            self.due[name] = self._clock.seconds + self.jobs[name]
            self._clock.at(self.due[name], partial(self._complete, name))

    def _complete(self, name: str) -> None:
        """A job that was interrupted is due later, or not at all."""
        if self.due.get(name) == self._clock.seconds:
            self._leave(name)

    def _leave(self, name: str) -> None:
        self.jobs.pop(name, None)
        self.due.pop(name, None)
        self.observe(WorkloadRemoval(name=name))
        self._count_down(name, ())

    def _evict(self, victim: WorkloadRecord) -> None:
        if victim.grace_period:
            self._clock.at(
                self._clock.seconds + victim.grace_period.total_seconds(), partial(self._end, victim)
            )
        else:
            self._end(victim)

    def _end(self, victim: WorkloadRecord) -> None:
        """Ends a victim, unless it has left, lost its node or been spared meanwhile."""
        record = self.state.workloads.get(victim.name)
        if record is None or not (record.eviction and victim.eviction):
            return
        if record.eviction.revision != victim.eviction.revision:
            return
        if record.name in self._expendable:
            self._leave(record.name)
        else:
            self._requeue(record)
            self._count_down(record.name, record.budgets)

    def _requeue(self, workload: WorkloadRecord) -> None:
        self.due.pop(workload.name, None)
        self.observe(replace(as_reported(workload, Workload), node=None, devices={}, ending=False))

    def _count_down(self, name: str, budgets: tuple[str, ...]) -> None:
        """Notes which budgets lack a workload, and reports how many more evictions those allow."""
        changed = {*self._down.pop(name, ()), *budgets} & self._budgets.keys()
        if budgets:
            self._down[name] = budgets
        for budget in map(self._budgets.__getitem__, sorted(changed)):
            down = sum(budget.name in names for names in self._down.values())
            self.observe(replace(budget, allowed=max(0, budget.allowed - down)))

    def _play(self, report: Schema) -> None:
        """Repeats a log's event, except for workloads' nodes and nodes' ratios, which this run decides."""
        match report:
            case Sighting():
                self._sight(report)
                return
            case Expendable():
                self._expendable.add(report.name)
                return
            case WorkloadRemoval():
                self._expendable.discard(report.name)
            case NodeRemoval():
                self._remove(report.name)
                return
            case Workload() if old := self.state.workloads.get(report.name):
                report = replace(report, node=old.node, devices=old.devices, reserved=old.reserved)
            case Workload() if report.daemon or report.name in self._expendable:
                return
            case Node() if node := self.state.nodes.get(report.name):
                decided = (name for name in node.overcommit_before if name not in report.devices)
                ratios = {name: node.overcommit[name] for name in decided}
                report = replace(report, overcommit=report.overcommit | ratios)
            case PoolRemoval():
                self._booting.pop(report.name, None)
        self.observe(report)

    def _sight(self, sighting: Sighting) -> None:
        """Reports a workload on its node, unless that is missing or would be more overloaded than it was."""
        workload, crowd = sighting.workload, sighting.crowd
        node = self.state.nodes.get(workload.node or "")
        if crowd is None or (node and (workload.daemon or self._has_room(node, workload, crowd))):
            self.observe(workload)
        elif not workload.daemon:
            self.observe(replace(workload, node=None, devices={}))

    def _has_room(self, node: NodeRecord, workload: Workload, crowd: dict[str, int]) -> bool:
        offered = limits(node)
        with self.state.speculation():
            judge.observe(self.state, workload, self._clock.now)
            reserved = self.state.accounts.of(node.name).reserved
            return not node.removing and all(
                amount <= max(offered.get(name, 0), crowd.get(name, 0)) for name, amount in reserved.items()
            )

    def _remove(self, name: str) -> None:
        """Removes a node with its daemons. Its other workloads wait for a new one."""
        self.observe(NodeRemoval(name=name))
        for workload in [self.state.workloads[key] for key in sorted(self.state.accounts.of(name).names)]:
            if workload.daemon:
                self.observe(WorkloadRemoval(name=workload.name))
            else:
                self._requeue(workload)
        for move in self.state.active_moves():
            if move.to == name:
                self.observe(MoveFinish(id=move.id, outcome="failed"))

    def _land(self, move: str) -> None:
        """The moves that are to fail are spaced evenly."""
        before, after = (round((self.moves_ended + more) * self._failure_share) for more in (0, 1))
        self.observe(MoveFinish(id=move, outcome="failed" if after > before else "succeeded"))
        self.moves_ended += 1

    def _launch(self, pool: str) -> None:
        """Boots as many nodes as the pool is waiting for. If it has given some up, the oldest go."""
        booting, wanted = self._booting[pool], len(self.state.pools[pool].launches)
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
            record = self.state.pools[pool]
            prediction = Predictor(self.state).of(record, next_domain(self.state, record))
            self._judge([replace(prediction.node(name), pool=pool), *prediction.daemons_on(name)], ())
