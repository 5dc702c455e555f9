"""One policy's run through a scenario.

At each moment the platform first reports all that happened, and then the scheduler runs. The other planners
take a pass at every interval, and when a move ends.
"""

from collections.abc import Callable

from dunnage.engine.model.policies import unbraked
from dunnage.engine.planners import Plan
from dunnage.engine.planners.autoscaler import Autoscaler
from dunnage.engine.planners.descheduler import Descheduler, plan_drains
from dunnage.engine.planners.overcommit import plan_overcommit
from dunnage.engine.planners.packleft import plan_pack_left
from dunnage.engine.planners.scheduler import Scheduler
from dunnage.engine.state import State
from dunnage.simulation.bound import fewest_nodes
from dunnage.simulation.clock import Clock
from dunnage.simulation.ledger import Ledger
from dunnage.simulation.measures import Meter
from dunnage.simulation.platform import Platform
from dunnage.simulation.results import Result
from dunnage.simulation.scenario import Scenario
from dunnage_schemas.policy import Policy
from dunnage_schemas.proposals import Resize

# Is shown the time in seconds and the state, whenever the fleet has come to rest.
Watch = Callable[[float, State], None]


def simulate(scenario: Scenario, name: str, policy: Policy, watch: Watch = lambda *_: None) -> Result:
    return measure(scenario, policy, watch).result(name, fewest_nodes(scenario, policy))


def measure(scenario: Scenario, policy: Policy, watch: Watch) -> Meter:
    return _Run(scenario, policy).finish(watch)


class _Run:
    def __init__(self, scenario: Scenario, policy: Policy) -> None:
        self._timing, self._clock = scenario.timing, Clock()
        self._meter = Meter(self._clock)
        self._ledger = Ledger(self._clock, self._meter.read)
        self._policy = policy
        self._ledger.observe(policy if scenario.cues else unbraked(policy))
        self._state = self._ledger.state
        self._platform = Platform(scenario, self._clock, self._ledger)
        self._scheduler, self._autoscaler = Scheduler(), Autoscaler(overcommitting=True)
        self._descheduler, self._from_log = Descheduler(), bool(scenario.cues)
        # The nodes' generation when the ratios were last set, so that a node from a log gets its own at once.
        self._rated_at = -1

    def finish(self, watch: Watch) -> Meter:
        clock, timing, platform = self._clock, self._timing, self._platform
        if not self._from_log:
            self._warm_up()
        platform.warming_up = self._meter.warming_up = False
        moment, passes = 0.0, 0
        while moment <= timing.until:
            moves_ended = platform.moves_ended
            clock.advance(moment)
            if self._from_log and self._rated_at != self._state.generation("nodes", "policy"):
                self._set_ratios()
            self._schedule()
            on_the_interval = moment >= passes * timing.interval
            if on_the_interval or platform.moves_ended > moves_ended:
                passes += on_the_interval
                self._take_pass()
            self._meter.sample(self._state)
            watch(moment, self._state)
            moment = min(clock.upcoming, passes * timing.interval)
        return self._meter

    def _warm_up(self) -> None:
        """Place what is there at the start, on nodes that boot at once. Nothing is moved."""
        while True:
            self._clock.advance(0)
            self._set_ratios()
            self._schedule()
            growth = self._autoscaler.plan(self._state, self._clock.now).actions
            self._submit(Plan([action for action in growth if isinstance(action, Resize) and action.add]))
            if self._clock.upcoming > 0:
                break
        self._ledger.observe(self._policy)

    def _schedule(self) -> None:
        while self._submit(self._scheduler.plan(self._state, self._clock.now)):
            pass

    def _take_pass(self) -> None:
        state, now = self._state, self._clock.now
        if state.undecidable:
            return
        self._set_ratios()
        if state.nodes_by_drainer.of("operator"):
            self._submit(plan_drains(state, now))
        self._submit(self._descheduler.plan(state, now))
        self._submit(self._autoscaler.plan(state, now))
        if state.policy.pack_left or state.policy.assignment_groups:
            self._submit(plan_pack_left(state))
        self._schedule()

    def _set_ratios(self) -> None:
        if self._state.policy.overcommit and not self._state.undecidable:
            self._submit(plan_overcommit(self._state, self._clock.now))
            self._rated_at = self._state.generation("nodes", "policy")

    def _submit(self, plan: Plan) -> bool:
        """Whether anything came of a plan."""
        revision = self._state.revision
        self._ledger.propose(plan.actions)
        self._platform.carry_out()
        return self._state.revision > revision
