"""What every worker would do to a fleet, with waiting periods over and budgets unlimited.

The planners' actions go through the ledger's own rules, and an ideal platform carries each out at once.
Of the nodes that are bought, only those that replace others come up.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from itertools import count
from typing import Any

from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import replace

from dunnage.engine.model.policies import unbraked
from dunnage.engine.planners import Obstacles, Plan
from dunnage.engine.planners.autoscaler import Autoscaler
from dunnage.engine.planners.demand import simulate_placements, waiting
from dunnage.engine.planners.descheduler import Descheduler
from dunnage.engine.planners.descheduler.waiting import make_room_for
from dunnage.engine.planners.direct_moves import without_stopovers
from dunnage.engine.planners.evacuation import plan_evacuation
from dunnage.engine.planners.gang_placement import unit_of
from dunnage.engine.planners.grants import grant
from dunnage.engine.planners.maintenance import simulate_maintenance
from dunnage.engine.planners.mover import Mover
from dunnage.engine.planners.overcommit import mapped_ratios, plan_overcommit
from dunnage.engine.planners.packleft import plan_pack_left
from dunnage.engine.planners.prices import Prices
from dunnage.engine.planners.scheduler import decide_all
from dunnage.engine.planners.scheduler.ladder import Ladder
from dunnage.engine.planners.summary import Estimate, Summary, by_cause, count_workloads, measure
from dunnage.engine.rules import Refused, freed_room
from dunnage.engine.rules.ledger import Ledger
from dunnage.engine.rules.pool_size import next_domain
from dunnage.engine.rules.prediction import Predictor
from dunnage.engine.rules.reservations import needs_room
from dunnage.engine.rules.slots import phase_of
from dunnage.engine.rules.status import LEDGER
from dunnage.engine.state import State
from dunnage.engine.usage.backlog import rank_of
from dunnage_schemas.base import Devices
from dunnage_schemas.facts import CURRENT, Changes
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.inbound import GrantConfirmation, MaintenanceRequest, MoveFinish
from dunnage_schemas.model import Mark, PackState, Scaling
from dunnage_schemas.policy import Balance, MoveLimits, Policy
from dunnage_schemas.proposals import Action, AtomicPlan, FreeRoom, Park, Place, PlanMove, Resize, SetRatios
from dunnage_schemas.quantities import Duration, Resources
from dunnage_schemas.records import Method, PoolRecord, WorkloadRecord

# It is told the stage of the work, how much of that is done, and how much there is if that is known.
Progress = Callable[[str, int, int | None], None]

# With more migratable workloads than this, an estimate that nobody asked for would take too long.
MOST_TO_ESTIMATE = 10_000
_UNLIMITED = 1_000_000
_NO_WAIT: dict[str, Any] = {"unneeded_for": Duration(), "delay_after_growth": Duration()}


class NewRatios(Struct):
    node: str
    ratios: dict[str, float]


class NewGrant(Struct):
    workload: str
    reserved: Resources


class Placement(Struct):
    workload: str
    node: str
    devices: Devices


class Refusal(Struct):
    workload: str
    reason: str


class NewMove(Struct, omit_defaults=True):
    workload: str
    source: str = field(name="from")
    to: str
    reason: str
    method: Method = "live"
    # The wave of the maintenance that it belongs to, counted from 1.
    wave: int | UnsetType = UNSET


class NewEviction(Struct):
    workload: str
    node: str
    taker: str | None = field(name="for")
    reason: str


class Slot(Struct):
    name: str
    node: str


class Scale(Struct):
    pool: str
    add: int
    remove: list[str]


class NodeState(Struct):
    node: str
    state: PackState


class Outcome(Struct, rename="camel"):
    """The output of `dunnage plan`."""

    overcommit: list[NewRatios] = []
    grants: list[NewGrant] = []
    placements: list[Placement] = []
    unschedulable: list[Refusal] = []
    moves: list[NewMove] = []
    evictions: list[NewEviction] = []
    reservations: list[Slot] = []
    scale: list[Scale] = []
    pack_left: list[NodeState] = []
    waves: list[list[str]] = []
    # What stands in some worker's way.
    notes: list[str] = []
    summary: Summary | None = None


def strictest(marks: dict[str, Mark]) -> PackState | None:
    states = {mark.pack_left for mark in marks.values()}
    order: tuple[PackState, ...] = ("Deny", "Avoid", "Use")
    return next((state for state in order if state in states), None)


def load(fleet: FleetFile, now: datetime) -> State:
    """The state that applying a fleet file to an empty fleet gives."""
    state = State()
    Ledger(now).judge(state, now, fleet.reports())
    return state


def _accept(state: State, actions: list[Action], now: datetime) -> None:
    """No time passes in a dry run, so each round can be that of a new ledger."""
    for refusal in Ledger(now).judge(state, now, proposals=actions).refusals:
        raise Refused(refusal)


def plan_fleet(
    fleet: FleetFile,
    now: datetime,
    progress: Progress = lambda *_: None,
    maintain: MaintenanceRequest | None = None,
    prices: Mapping[str, float] = {},
    *,
    estimate: bool = False,
) -> Outcome:
    """With `estimate`, the summary also says what consolidation would save if the policy has it off."""
    state, outcome = load(_without_waits(fleet, now), now), Outcome()
    before = measure(state, prices)
    obstacles = _settle(state, outcome, now)
    dead = _restart(state, outcome, now)
    _place(state, outcome, now, progress)
    troubles = _maintain(state, maintain, outcome, now) if maintain else []
    staying, scaling = _rearrange(state, outcome, now, partial(progress, "Planning moves"))
    obstacles |= staying | scaling | dead
    for refusal in outcome.unschedulable:
        if node := state.workloads[refusal.workload].node:
            refusal.reason += f"; it fits on {node} once the moves are done"
        elif obstacle := obstacles.pop(("workload", refusal.workload), None):
            refusal.reason += f"; {obstacle}"
    _accept(state, plan_pack_left(state).actions, now)
    marked = {name: strictest(node.marks) for name, node in sorted(state.nodes.items())}
    outcome.pack_left = [NodeState(name, pack_state) for name, pack_state in marked.items() if pack_state]
    for name, reservation in sorted(state.capacity_reservations.items()):
        outcome.reservations += [Slot(name, node) for node in Counter(reservation.nodes).elements()]
    outcome.notes = [
        *(state.notes[key].text for key in sorted(state.notes_by_worker.of(LEDGER))),
        *_about_dates(state, now),
        *troubles,
        *obstacles.values(),
    ]
    consolidates, (workloads, migratable) = state.policy.consolidate, count_workloads(state)
    causes = by_cause(state, staying) if consolidates else []
    outcome.summary = Summary(
        before, measure(state, prices), len(outcome.moves), consolidates, workloads, migratable, causes
    )
    if estimate and not consolidates and 0 < migratable <= MOST_TO_ESTIMATE:
        outcome.summary.with_consolidation = _estimate(state, prices, now, progress)
    return outcome


def _about_dates(state: State, now: datetime) -> Iterator[str]:
    for name, record in sorted(state.capacity_reservations.items()):
        if (phase := phase_of(record, now)) == "scheduled":
            yield f"the reservation {name} holds nothing yet, since it begins at {record.start}"
        elif phase == "expired":
            yield f"the reservation {name} holds nothing, since it ended at {record.until}"


def _estimate(state: State, prices: Prices, now: datetime, progress: Progress) -> Estimate:
    state.put("policy", CURRENT, replace(state.tables["policy"][CURRENT], consolidate=True))
    staying, _ = _rearrange(state, further := Outcome(), now, partial(progress, "Trying consolidation"))
    return Estimate(measure(state, prices), len(further.moves), by_cause(state, staying))


def load_settled(fleet: FleetFile, now: datetime) -> State:
    """A fleet file's state with its ratios and grants settled, as `plan_fleet` begins with."""
    state = load(_without_waits(fleet, now), now)
    _settle(state, Outcome(), now)
    return state


def _settle(state: State, outcome: Outcome, now: datetime) -> dict[tuple[str, str], str]:
    """Set the nodes' ratios and the workloads' grants. Returns what is in the way."""
    ratios = plan_overcommit(state, now)
    _accept(state, ratios.actions, now)
    for action in ratios.actions:
        assert isinstance(action, SetRatios)
        if (held := state.nodes[action.node]).overcommit_due:
            written = replace(held, overcommit=held.overcommit | held.overcommit_due, overcommit_due={})
            state.put("nodes", held.name, written)
        outcome.overcommit.append(NewRatios(action.node, action.ratios))
    outcome.grants = [NewGrant(*granted) for granted in _settle_grants(state, now).items()]
    return ratios.obstacles


def _without_waits(fleet: FleetFile, now: datetime) -> FleetFile:
    policy = fleet.policy or Policy()
    budgets: dict[str, Any] = dict.fromkeys(
        ("per_fleet", "per_node", "per_group", "restarts_per_fleet"), _UNLIMITED
    )
    moves = MoveLimits(**budgets, cool_down=Duration())
    pools = tuple(
        replace(pool, scaling=replace(pool.scaling or Scaling(), **_NO_WAIT)) for pool in fleet.pools
    )
    fleet = replace(fleet, policy=replace(unbraked(policy), moves=moves), pools=pools)
    return _as_lasting(fleet, policy.balance, now) if policy.balance else fleet


def _as_lasting(fleet: FleetFile, balance: Balance, now: datetime) -> FleetFile:
    """A file has no history, so a fresh sample counts as lasting, and as showing the file's workloads."""
    assert fleet.policy is not None
    metrics = tuple(
        replace(metric, at=None)
        if metric.name == balance.metric and metric.at and now - metric.at <= balance.max_age
        else metric
        for metric in sorted(fleet.metrics, key=lambda metric: metric.at or now)
    )
    return replace(
        fleet, policy=replace(fleet.policy, balance=replace(balance, after=Duration())), metrics=metrics
    )


def _settle_grants(state: State, now: datetime) -> dict[str, Resources]:
    """Decreases are confirmed at once, so that increases can have their room."""
    granted: dict[str, Resources] = {}
    while True:
        plan = Plan()
        grant(state, plan, now)
        if not plan.actions:
            return granted
        for name in sorted(state.flagged.of("granted")):
            workload = state.workloads[name]
            assert workload.reserved is not None
            granted[name] = workload.reserved
            Ledger(now).judge(state, now, [GrantConfirmation(workload=name, reserved=workload.reserved)])


def _restart(state: State, outcome: Outcome, now: datetime) -> Obstacles:
    """Restart the workloads of fenced nodes. Returns the notes on all dead nodes."""
    plan = plan_evacuation(state, now)
    if plan.actions:
        _accept(state, plan.actions, now)
        moves = (action for action in plan.actions if isinstance(action, PlanMove))
        outcome.moves += [
            NewMove(each.workload, each.source, each.to, each.reason, method="restart") for each in moves
        ]
        _finish_moves(state, now)
    return plan.obstacles


def _place(state: State, outcome: Outcome, now: datetime, progress: Progress) -> None:
    """Room that is made for a workload comes at once. It may leave some for those decided before."""
    ours = (workload for workload in map(state.workloads.__getitem__, state.backlog.names()))
    queue = sorted(
        (each for each in ours if not each.foreign), key=lambda each: (-rank_of(each), each.arrival)
    )
    names, reasons, evictions = [each.name for each in queue], dict[str, str](), -1
    while evictions < len(outcome.evictions):
        waiting = [each for each in map(state.workloads.get, names) if each and not each.node]
        is_first, evictions = evictions < 0, len(outcome.evictions)
        for number in _decide(state, waiting, outcome, reasons, now):
            progress("Placing", number if is_first else len(names), len(names))
    # One that was placed here and then evicted never ran, so it only waits.
    asked = set(names)
    undone = {each.workload: each.reason for each in outcome.evictions if each.workload in asked}
    outcome.evictions = [each for each in outcome.evictions if each.workload not in undone]
    outcome.placements = [each for each in outcome.placements if each.workload not in undone]
    for record in (each for each in queue if each.name in undone):
        state.put("workloads", record.name, record)
    for name in names:
        if not state.workloads[name].node:
            reason = undone.get(name) or _why_waiting(state, state.workloads[name], reasons)
            outcome.unschedulable.append(Refusal(name, reason))


def _decide(
    state: State, waiting: list[WorkloadRecord], outcome: Outcome, reasons: dict[str, str], now: datetime
) -> Iterator[int]:
    """Yields how many have been decided, and notes why any of them waits."""
    plan = Plan()
    for number, name in enumerate(decide_all(state, plan, now, waiting), 1):
        if plan.actions and not state.workloads[name].node and _make_room(state, name, plan, outcome, now):
            Ladder(state, plan, now, frees_room=False).decide(state.workloads[name])
        for action in (part for each in plan.actions for part in _parts(each)):
            if isinstance(action, Place):
                record = state.workloads[action.workload]
                state.put("workloads", record.name, replace(record, state="running"))
                outcome.placements.append(Placement(record.name, action.node, record.devices))
            elif isinstance(action, Park):
                reasons[action.workload] = action.explanation.reason
        plan.actions.clear()
        yield number


def _parts(action: Action) -> Sequence[Action]:
    return action.actions if isinstance(action, AtomicPlan) else [action]


def _why_waiting(state: State, workload: WorkloadRecord, reasons: dict[str, str]) -> str:
    if (room := state.reservation("freed", workload.name)) and room.freeing:
        return freed_room.described(room)
    return reasons.get(workload.name) or workload.reason or "it was not decided"


def _make_room(state: State, name: str, plan: Plan, outcome: Outcome, now: datetime) -> bool:
    """Carry out the evictions that were planned for a workload, or else the moves that would help it."""
    freeing = next((action for action in plan.actions if isinstance(action, FreeRoom)), None)
    if freeing and freeing.victims:
        for victim in (state.workloads[each] for unit in freeing.victims for each in unit.workloads):
            assert victim.node is not None
            assert victim.eviction is not None
            outcome.evictions.append(
                NewEviction(victim.name, victim.node, victim.eviction.taker, victim.eviction.reason)
            )
            state.put("workloads", victim.name, None)
        for spot in freeing.spots:
            freed_room.take_away(state, freed_room.on_their_way_out(state, spot.node))
    elif not freeing and state.policy.make_room and needs_room(state, name):
        units, moved = [unit_of(state, state.workloads[name])], len(outcome.moves)
        while True:
            make_room_for(Mover(state, moving := Plan(), now), units)
            if not moving.actions:
                return len(outcome.moves) > moved
            moves = (action for action in moving.actions if isinstance(action, PlanMove))
            outcome.moves += [NewMove(move.workload, move.source, move.to, move.reason) for move in moves]
            _finish_moves(state, now)
            units = []
    return freeing is not None


def _finish_moves(state: State, now: datetime) -> None:
    Ledger(now).judge(
        state, now, [MoveFinish(id=move.id, outcome="succeeded") for move in state.active_moves()]
    )


def _maintain(state: State, request: MaintenanceRequest, outcome: Outcome, now: datetime) -> list[str]:
    """Returns the notes on the nodes that are stuck, and on the waves that have a price."""
    waves, notes = simulate_maintenance(state, replace(request, at_once=request.at_once or _UNLIMITED), now)
    for number, wave in enumerate(waves, 1):
        outcome.waves.append(sorted(wave.nodes))
        outcome.moves += [
            NewMove(each.workload, each.source, each.to, each.reason, each.method, number)
            for each in wave.moves
        ]
    return notes


def _boot(state: State, pool: PoolRecord, now: datetime) -> None:
    """Bring up a node that replaces others, so that the plan goes on to their moves and their removal."""
    name = next(name for number in count(1) if (name := f"new-{pool.name}-{number}") not in state.nodes)
    prediction = Predictor(state).of(pool, next_domain(state, pool))
    node = replace(prediction.node(name), pool=pool.name)
    node = replace(node, overcommit=node.overcommit | mapped_ratios(node, state.policy.overcommit))
    Ledger(now).judge(state, now, [node, *prediction.daemons_on(name), *prediction.volumes_on(name)])


def _rearrange(
    state: State, outcome: Outcome, now: datetime, progress: Callable[[int, None], None]
) -> tuple[Obstacles, Obstacles]:
    """Run the descheduler to rest, then the autoscaler, until neither acts. Returns what hinders each."""
    descheduler, autoscaler = Descheduler(), Autoscaler(overcommitting=True)
    scale = {name: Scale(name, 0, []) for name in sorted(state.pools)}
    start, moves = Changes(nodes={**state.nodes}, workloads={**state.workloads}), list[PlanMove]()
    while True:
        progress(len(moves), None)
        plan = moving = descheduler.plan(state, now)
        if not plan.actions:
            plan = autoscaler.plan(state, now)
        if not plan.actions:
            break
        _accept(state, plan.actions, now)
        for action in plan.actions:
            if isinstance(action, PlanMove):
                moves.append(action)
            elif isinstance(action, Resize):
                scale[action.pool].add += action.add
                scale[action.pool].remove += action.remove
                if action.replaces:
                    _boot(state, state.pools[action.pool], now)
        _finish_moves(state, now)
        _settle_grants(state, now)
        simulate_placements(state, waiting(state))
    if len({move.workload for move in moves}) < len(moves):
        with state.speculation():
            state.change(start)
            moves = without_stopovers(state, moves)
    outcome.moves += [NewMove(move.workload, move.source, move.to, move.reason) for move in moves]
    outcome.scale = [change for change in scale.values() if change.add or change.remove]
    return moving.obstacles, plan.obstacles
