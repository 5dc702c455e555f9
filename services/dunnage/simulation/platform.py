"""An ideal platform: nothing fails, workloads start at once, and boots and moves take set times."""

from collections import Counter, defaultdict
from functools import partial

from msgspec.structs import asdict, replace

from dunnage.files.traces import Stay
from dunnage.simulation.clock import Clock
from dunnage.simulation.ledger import Ledger
from dunnage.simulation.scenario import Scenario
from dunnage_schemas import facts
from dunnage_schemas.base import as_reported
from dunnage_schemas.inbound import MoveFinish, NodeRemoval, PoolConfirmation, WorkloadRemoval
from dunnage_schemas.model import Node, Workload
from dunnage_schemas.proposals import StartMove


class Platform:
    def __init__(self, scenario: Scenario, clock: Clock, ledger: Ledger) -> None:
        # During the warm-up, nodes take no time to boot.
        self.warming_up = True
        self.moves_ended = 0
        self._clock, self._ledger, self._timing = clock, ledger, scenario.timing
        self._booting: dict[str, list[str]] = defaultdict(list)
        self._launched: Counter[str] = Counter()
        fleet = scenario.fleet
        self._given_names = {node.name for node in fleet.nodes}
        for report in (*fleet.nodes, *fleet.pools, *(replace(one, at=None) for one in fleet.metrics)):
            ledger.observe(report)
        for pool in fleet.pools:
            self._launch(pool.name)
        for stay in scenario.stays:
            clock.at(stay.start, partial(self._arrive, stay))

    def carry_out(self) -> None:
        """Do what the facts logged since the last call ask for."""
        ledger = self._ledger
        while ledger.unread:
            match fact := ledger.unread.popleft():
                case facts.WorkloadPlaced() | facts.WorkloadGranted():
                    ledger.observe(as_reported(ledger.state.workloads[fact.workload], Workload))
                case facts.MovePlanned():
                    ledger.propose(StartMove(id=fact.id))
                case facts.MoveStarted():
                    self._clock.at(self._clock.seconds + self._timing.move_time, partial(self._land, fact.id))
                case facts.PoolResized():
                    for name in fact.remove:
                        ledger.observe(NodeRemoval(name=name))
                    ledger.observe(PoolConfirmation(pool=fact.pool, size=fact.target))
                    self._launch(fact.pool)

    def _arrive(self, stay: Stay) -> None:
        self._ledger.observe(stay.workload)
        if stay.end is not None:
            self._clock.at(stay.end, partial(self._ledger.observe, WorkloadRemoval(name=stay.workload.name)))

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
            template = self._ledger.state.pools[pool].template
            self._ledger.observe(Node(**asdict(template), name=name, pool=pool))
