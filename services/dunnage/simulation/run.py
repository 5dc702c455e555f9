"""Runs one policy through a scenario.

At each moment the platform first reports all that happened, and then the scheduler runs. The other planners
take a pass at every interval, and when a move ends. A run that repeats a log also takes the passes that the
log shows, and its descheduler takes no others.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import replace as with_fields

from msgspec.structs import replace

from dunnage.engine.planners.autoscaler import Autoscaler
from dunnage.engine.planners.consolidation import reopen_all
from dunnage.engine.planners.descheduler import Descheduler, plan_drains
from dunnage.engine.planners.evacuation import plan_evacuation
from dunnage.engine.planners.overcommit import plan_overcommit
from dunnage.engine.planners.packleft import plan_pack_left
from dunnage.engine.planners.scheduler import Scheduler
from dunnage.engine.state import State
from dunnage.simulation.bound import fewest_nodes
from dunnage.simulation.clock import Clock
from dunnage.simulation.conduct import PACED
from dunnage.simulation.measures import Meter
from dunnage.simulation.platform import Platform
from dunnage.simulation.results import Result
from dunnage.simulation.scenario import Scenario
from dunnage_schemas.policy import Policy
from dunnage_schemas.proposals import Action, Reserve, Resize
from dunnage_schemas.records import Drainer

# A watch is shown the time in seconds and the state, whenever the fleet has come to rest.
Watch = Callable[[float, State], None]
# Jobs that still wait are given up once none has run for so long, beyond an interval and a boot.
_PATIENCE = 3600


def simulate(scenario: Scenario, name: str, policy: Policy, watch: Watch = lambda *_: None) -> Result:
    return Run(scenario, policy).result(name, scenario.timing.until, watch)


def _is_growth(action: Action) -> bool:
    return isinstance(action, Reserve) or (
        isinstance(action, Resize) and action.add > 0 and not action.replaces
    )


class Run:
    def __init__(self, scenario: Scenario, policy: Policy) -> None:
        self._timing, self._policy, self._clock = scenario.timing, policy, Clock()
        self._scenario = scenario
        jobs = {stay.workload.name for stay in scenario.stays if stay.duration is not None}
        self._meter = Meter(self._clock, jobs)
        self._platform = Platform(scenario, policy, self._clock, self._meter.read)
        self._state, self._carry_out = self._platform.state, self._platform.carry_out
        conduct = self._conduct = scenario.conduct
        overcommitting = conduct is None or conduct.acts("overcommit", self._timing.until)
        # The times of each worker's logged passes that are still to come.
        self._logged = {worker: deque(conduct.passes[worker] if conduct else ()) for worker in PACED}
        self._scheduler, self._autoscaler = Scheduler(), Autoscaler(overcommitting=overcommitting)
        self._descheduler, self._from_log = Descheduler(), bool(scenario.cues)
        # The nodes' generation when the ratios were last set, so that a node from a log gets its own at once.
        self._rated_at = -1
        # The next moment, and how many intervals have had their pass.
        self._moment, self._passes = 0.0, 0
        if not self._from_log:
            self._warm_up()
        self._platform.warming_up = self._meter.warming_up = False

    def measure(self, watch: Watch) -> Meter:
        """Runs to the end of the scenario."""
        while self._moment <= self._timing.until:
            self._step(watch)
        return self._meter

    def finish_jobs(self, watch: Watch) -> float:
        """Runs past the scenario's end while jobs are left that can run. Returns the time when it stops."""
        self.measure(watch)
        timing, platform, busy_at = self._timing, self._platform, self._timing.until
        patience = _PATIENCE + timing.interval + timing.boot_time
        while platform.jobs and (platform.due or self._moment <= busy_at + patience):
            busy_at = self._moment if platform.due else busy_at
            self._step(watch)
        return max(timing.until, self._clock.seconds)

    def result(self, name: str, until: float, watch: Watch = lambda *_: None) -> Result:
        """Runs on to `until`, so that runs whose jobs finished at different times cover the same stretch."""
        self._timing = replace(self._timing, until=until)
        bound = fewest_nodes(with_fields(self._scenario, timing=self._timing), self._policy)
        return self.measure(watch).result(name, bound)

    def _step(self, watch: Watch) -> None:
        moment, interval, moves_ended = self._moment, self._timing.interval, self._platform.moves_ended
        self._clock.advance(moment)
        if self._from_log and self._rated_at != self._state.generation("nodes", "policy"):
            self._set_ratios()
        self._unless_logged_soon("scheduler")
        for worker, times in self._logged.items():
            if times and moment >= times[0]:
                times.popleft()
                self._run(worker)
        on_the_interval = moment >= self._passes * interval
        if on_the_interval or self._platform.moves_ended > moves_ended:
            self._passes += on_the_interval
            self._take_pass()
        self._meter.sample(self._state)
        watch(moment, self._state)
        logged = (times[0] for times in self._logged.values() if times)
        self._moment = min(self._clock.upcoming, self._passes * interval, *logged)

    def _warm_up(self) -> None:
        """Places what is there at the start, on nodes that boot at once. Nothing is moved."""
        while True:
            self._clock.advance(0)
            self._set_ratios()
            self._schedule()
            actions = self._autoscaler.plan(self._state, self._clock.now).actions
            self._carry_out(list(filter(_is_growth, actions)))
            if self._clock.upcoming > 0:
                break
        self._platform.observe(self._policy)

    def _schedule(self) -> None:
        while self._carry_out(self._scheduler.plan(self._state, self._clock.now).actions):
            pass

    def _take_pass(self) -> None:
        state, now = self._state, self._clock.now
        if state.undecidable:
            return
        self._set_ratios()
        is_any_fenced = any(state.nodes[name].fenced for name in state.flagged.of("unready"))
        if is_any_fenced and self._acts("evacuation"):
            self._carry_out(plan_evacuation(state, now).actions)
        if state.nodes_by_drainer.of("operator"):
            self._carry_out(plan_drains(state, now).actions)
        if self._conduct is None:
            self._run("descheduler")
        for worker in "autoscaler", "packleft", "scheduler":
            self._unless_logged_soon(worker)

    def _unless_logged_soon(self, worker: str) -> None:
        """Runs a worker, unless the log has a pass of it within an interval."""
        times = self._logged[worker]
        if not (times and times[0] <= self._clock.seconds + self._timing.interval):
            self._run(worker)

    def _run(self, worker: str) -> None:
        state = self._state
        if worker == "scheduler":
            self._schedule()
        elif worker == "descheduler":
            self._consolidating_pass("descheduler", self._descheduler)
        elif worker == "autoscaler":
            self._consolidating_pass("autoscaler", self._autoscaler)
        elif (state.policy.pack_left or state.policy.assignment_groups) and self._acts(worker):
            self._carry_out(plan_pack_left(state).actions)

    def _acts(self, worker: str) -> bool:
        return self._conduct is None or self._conduct.acts(worker, self._clock.seconds)

    def _consolidating_pass(self, worker: Drainer, planner: Descheduler | Autoscaler) -> None:
        state, now = self._state, self._clock.now
        if not state.undecidable:
            plan = planner.plan(state, now).actions if self._acts(worker) else reopen_all(state, worker)
            self._carry_out(plan)

    def _set_ratios(self) -> None:
        # Ratios also have to be taken back when a logged policy drops its rules.
        has_ratios = self._state.policy.overcommit or self._rated_at >= 0
        if has_ratios and self._acts("overcommit") and not self._state.undecidable:
            self._carry_out(plan_overcommit(self._state, self._clock.now).actions)
            self._rated_at = self._state.generation("nodes", "policy")
