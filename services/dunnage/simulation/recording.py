"""Measures what really happened in a stretch of a fleet's log, and replays it under other policies."""

from datetime import datetime
from statistics import median

from msgspec import Raw

from dunnage.engine.state import State
from dunnage.files.storage.formats import read_fact
from dunnage.simulation.bound import fewest_of
from dunnage.simulation.clock import Clock
from dunnage.simulation.conduct import Conduct
from dunnage.simulation.measures import Meter
from dunnage.simulation.results import Result
from dunnage.simulation.run import Run, Watch
from dunnage.simulation.scenario import Scenario, Timing
from dunnage.simulation.script import Script
from dunnage_schemas.base import with_zone
from dunnage_schemas.codec import decode
from dunnage_schemas.facts import Changes, Event, Fact, MoveFinished, NodeUpdated, WorkloadPlaced
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.policy import Policy

# A short log gets about this many passes of the planners, though no more than one a second.
_PASSES = 1000


class Recording:
    """Give it every fact with `read`, and then call `finish` once."""

    def __init__(self, state: State, start: datetime | None) -> None:
        """Without `start`, the recording starts at the time of the first fact."""
        self.state, self.start, self.first_revision = state, start, state.revision
        self._clock = Clock()
        self._meter, self._script = Meter(self._clock), Script(state)
        self._meter.warming_up = False
        self._boots: list[float] = []
        self._moves: list[float] = []
        self._starts: list[float] = []
        # When each workload that has yet to run was placed.
        self._placed_at: dict[str, float] = {}
        self._conduct = Conduct(state)
        workloads = sorted(state.workloads.values(), key=lambda workload: workload.arrival)
        opening = Changes(
            policy={**state.tables["policy"]},
            nodes={**dict(sorted(state.nodes.items()))},
            pools={**dict(sorted(state.pools.items()))},
            volumes={**dict(sorted(state.volumes.items()))},
            quotas={**dict(sorted(state.quotas.items()))},
            budgets={**dict(sorted(state.budgets.items()))},
            capacity_reservations={**dict(sorted(state.capacity_reservations.items()))},
            workloads={workload.name: workload for workload in workloads},
            reservations={**state.reservations},
            metrics={**state.metrics},
        )
        self._note(Fact(changes=opening), opening=True)

    @property
    def seconds(self) -> float:
        return self._clock.seconds

    @property
    def workloads(self) -> int:
        return len(self._script)

    def read(self, logged: bytes) -> None:
        event = decode(logged, Event[Raw])
        fact = read_fact(logged)[1]
        self.reach(event.time)
        self._time(fact, with_zone(event.time) or event.time)
        self._conduct.read(fact, self.seconds)
        self._script.before(fact)
        self.state.apply(fact)
        self._note(fact)

    def reach(self, at: datetime) -> None:
        """Advances the time. It never goes back, though the clock of a later ledger may."""
        at = with_zone(at) or at
        self.start = with_zone(self.start) or at
        if (seconds := (at - self.start).total_seconds()) > self.seconds:
            self._meter.sample(self.state)
            self._clock.advance(seconds)

    def timing(self) -> Timing:
        """Returns the timing, with the median boot, move and start of the log where it has any."""
        usual = Timing(until=self.seconds)
        return Timing(
            until=self.seconds,
            boot_time=round(median(self._boots), 3) if self._boots else usual.boot_time,
            move_time=round(median(self._moves), 3) if self._moves else usual.move_time,
            start_time=round(median(self._starts), 3) if self._starts else usual.start_time,
            interval=min(usual.interval, max(1, self.seconds // _PASSES)),
        )

    def finish(self, name: str) -> Result:
        """Ends the recording, and returns what really happened."""
        self._meter.sample(self.state)
        return self._result(name, self._meter)

    def simulate(self, name: str, policy: Policy | None, timing: Timing, watch: Watch) -> Result:
        """Without a policy, the run follows the log's policies and pauses, and the real fleet's conduct."""
        cues, conduct = self._script.cues(as_logged=policy is None), None if policy else self._conduct
        run = Run(Scenario(FleetFile(), (), timing, cues, conduct), policy or Policy())
        return self._result(name, run.measure(watch))

    def _result(self, name: str, meter: Meter) -> Result:
        return meter.result(name, fewest_of(list(meter.shapes), self._script.stays(), self.seconds))

    def _note(self, fact: Fact, *, opening: bool = False) -> None:
        self._meter.read(fact)
        self._script.after(fact.changes, self.seconds, opening=opening)

    def _time(self, fact: Fact, at: datetime) -> None:
        """Notes how long a start, a move or a launch took, if the fact ends one."""
        if isinstance(fact, WorkloadPlaced):
            self._placed_at[fact.workload] = self.seconds
        for name in fact.changes.workloads.keys() & self._placed_at.keys():
            if (workload := fact.changes.workloads[name]) and workload.state == "running":
                self._starts.append(self.seconds - self._placed_at[name])
            if not (workload and workload.state == "placed"):
                del self._placed_at[name]
        if isinstance(fact, MoveFinished) and fact.outcome == "succeeded" and fact.id in self.state.moves:
            self._moves.append(max(0, (at - self.state.moves[fact.id].planned_at).total_seconds()))
        for name, pool in fact.changes.pools.items() if isinstance(fact, NodeUpdated) else ():
            if pool and (old := self.state.pools.get(name)):
                joined = (since for machine, since in old.unjoined.items() if machine not in pool.unjoined)
                for since in (*old.launches[: max(0, len(old.launches) - len(pool.launches))], *joined):
                    self._boots.append(max(0, (at - since).total_seconds()))
