"""Settles grants, and then places waiting workloads: daemons first, then by priority and then by age.

A workload is due when it is pending, or when it is unschedulable and a node now fits it. That follows from
the state alone, so replicas agree on it. They share out new workloads of one priority; wherever order
matters, because priorities differ or a retry is due, the first replica decides alone. One replica decides
all workloads that are spread or kept together, since it must know where each went.
Tenants take turns in `fair_order`, and the `ladder` decides each workload.

This package may import the modules of `planners`, the autoscaler, and every lower layer of the engine.
"""

import heapq
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import islice

import numpy as np
from msgspec.structs import replace

from dunnage.engine.model.shape import Shape, shape_of
from dunnage.engine.model.stopwatch import Stopwatch
from dunnage.engine.planners import ALONE, Plan, Share
from dunnage.engine.planners.grants import grant
from dunnage.engine.planners.scheduler import batches
from dunnage.engine.planners.scheduler.batches import BATCH, Queues
from dunnage.engine.planners.scheduler.fair_order import in_fair_order
from dunnage.engine.planners.scheduler.holding import held_rooms
from dunnage.engine.planners.scheduler.ladder import Ladder
from dunnage.engine.planners.scheduler.placing import without_nodes
from dunnage.engine.planners.scheduler.reach import Reaches
from dunnage.engine.planners.ways import STEPS_A_PASS, Ways
from dunnage.engine.rules import placements, quotas
from dunnage.engine.rules.admission import Applicant, why_refused_anywhere
from dunnage.engine.rules.freed_room import precedence_of
from dunnage.engine.rules.gangs import why_not_alone
from dunnage.engine.rules.rejections import with_rejections
from dunnage.engine.rules.retries import Retries
from dunnage.engine.rules.workloads import arriving
from dunnage.engine.scoring.explain import decide
from dunnage.engine.state import State
from dunnage.engine.usage.backlog import QueueKey, queue_key, rank_of
from dunnage_schemas.model import Workload
from dunnage_schemas.proposals import Action, Park, Place
from dunnage_schemas.records import Explanation, WorkloadRecord


def plan_all_placements(state: State, now: datetime) -> Plan:
    """Every grant that would be made, and then what would become of every waiting workload."""
    plan = Plan()
    with state.speculation():
        grant(state, plan, now)
        waiting = [state.workloads[name] for name in state.backlog.names()]
        for _ in decide_all(state, plan, now, [each for each in waiting if not each.foreign]):
            pass
    return plan


def decide_all(state: State, plan: Plan, now: datetime, waiting: Sequence[WorkloadRecord]) -> Iterator[str]:
    """Decide workloads as if they were new, in this order but for tenants' turns. Yields each one's name."""
    ladder, keys = Ladder(state, plan, now, waiting), [queue_key(workload) for workload in waiting]
    for key in in_fair_order(state, ([key] for key in keys)) if state.quotas else keys:
        workload = state.workloads.get(key.name)
        if workload and not (workload.node or key.name in ladder.decided):
            ladder.decide(replace(workload, state="pending") if workload.state != "pending" else workload)
        yield key.name


@dataclass(slots=True)
class _Misfit:
    """When an unschedulable shape was last found to fit nowhere."""

    # The generations of the whole state, and of its columns.
    generation: int
    rows_generation: int
    context: Hashable


class Scheduler:
    """Plans batches of placements. Its memory only saves it from retrying unschedulable shapes in vain."""

    def __init__(self, stopwatch: Stopwatch | None = None) -> None:
        self._stopwatch = stopwatch
        self._state = State()
        self._misfits: dict[Shape, _Misfit] = {}
        self._reasons_checked = -1
        self._reaches, self._retries = Reaches(), Retries()

    def _bind(self, state: State) -> None:
        if state is not self._state:
            self._state, self._misfits, self._reasons_checked = state, {}, -1
            self._reaches, self._retries = Reaches(), Retries()

    def _unsettled(self) -> Queues:
        """The queues of unschedulable workloads, except those for which nothing can be done or said now."""
        state, queues = self._state, self._state.backlog.unschedulable
        if not (queues and state.quotas):
            return list(queues.items())
        reach, held = self._reaches.of(state), held_rooms(state)
        holder = precedence_of(state, held) if held else None
        return [
            (shape, queue)
            for shape, queue in queues.items()
            if not reach.is_settled(shape, state.workloads[queue[0].name], len(queue), holder)
        ]

    def plan(
        self,
        state: State,
        now: datetime,
        share: Share = ALONE,
        sent: Sequence[Action] = (),
        *,
        climb: bool = True,
    ) -> Plan:
        """Plan one batch, which counts the placements in `sent` whether or not the state shows them yet.

        Without `climb`, it leaves out the gangs and the workloads that the ladder has not helped before,
        and no room that is set aside makes way.
        """
        self._bind(state)
        plan = Plan()
        if state.undecidable:
            return plan
        unsettled = [(shape, list(queue)) for shape, queue in self._unsettled()]
        workloads, retries, reach = state.workloads, self._due_shapes(unsettled), BATCH + len(sent)
        ways = Ways(state, self._retries, STEPS_A_PASS if climb else 0)
        if not (sent or share.index):
            retries |= ways.retry(unsettled, now)
        takers, gangs = batches.due_takers(state, reach), batches.waiting_gangs(unsettled)
        in_order = bool(retries or takers)
        fresh, is_shared = batches.pending_for(state, now, share, reach, gangs, in_order=in_order)
        parked = [queue[:1] for queue in state.backlog.unschedulable.values()] if fresh else []
        waiting = (workloads[key.name] for queue in (*fresh, *parked) for key in queue)
        queues: list[Iterable[QueueKey]] = [*fresh]
        with state.speculation():
            ladder = Ladder(
                state,
                plan,
                now,
                waiting,
                own_rows=batches.own_rows(state, share) if is_shared else None,
                stopwatch=self._stopwatch,
                frees_room=share.index == 0,
                reaches=self._reaches,
                ways=ways,
            )
            # These are decided even if no other workload of their shape fits.
            always = {key.name for key in takers}
            if climb and not (sent or share.index):
                always.update(key.name for key in gangs)
                queues += [[key] for key in gangs]
                if ladder.may_help_any():
                    queues += [
                        batches.stuck(state, ladder, shape, queue, always) for shape, queue in unsettled
                    ]
            if share.index == 0:
                queues += [[key] for key in takers]
                queues += [batches.while_due(due, queue[:reach], retries) for due, queue in unsettled]
            _assume(state, sent)
            grant(state, plan, now, share)
            for key in in_fair_order(state, queues) if state.quotas else heapq.merge(*queues):
                workload = workloads[key.name]
                if workload.node or key.name in ladder.decided or not batches.is_ready(state, workload, now):
                    continue
                retried = workload.state == "unschedulable" and shape_of(workload)
                if retried and retried not in retries and key.name not in always:
                    continue
                if not ladder.decide(workload) and retried:
                    retries.discard(retried)
                if len(plan.actions) >= BATCH:
                    break
        if not (plan.actions or sent) and share.index == 0:
            plan.actions.extend(islice(self._outdated_reasons(unsettled), BATCH))
        return plan

    def decide_early(self, state: State, report: Workload, now: datetime) -> Explanation | None:
        """The decision for a workload that is yet to be logged, if it is new, fits, and would be first.

        A service's replica is left to the queue, since others may be asked for at the same moment. So is a
        workload that has a gang or a quota.
        """
        if report.service or report.gang or report.project in state.quotas_by_project:
            return None
        self._bind(state)
        known = report.name in state.workloads or report.node or report.foreign
        may_succeed = report.lineage and "running" in state.moves_by_state
        if state.undecidable or known or may_succeed or state.backlog.pending:
            return None
        if self._due_shapes(unsettled := self._unsettled()) or batches.waiting_gangs(unsettled):
            return None
        workload = arriving(report, now)
        shape = with_rejections(state, workload, shape_of(workload))
        explanation = decide(state.pipeline, report.name, shape, stopwatch=self._stopwatch)
        return explanation if explanation.winner else None

    def _due_shapes(self, queues: Queues) -> set[Shape]:
        """The shapes of the unschedulable workloads that fit now. Only nodes that changed are tried again."""
        state, misfits, due, generation = self._state, {}, set(), self._state.generation()
        for shape, queue in queues:
            known = self._misfits.get(shape)
            if known and known.generation == generation:
                misfits[shape] = known
                continue
            if why_refused_anywhere(state, Applicant("placement", state.workloads[queue[0].name])):
                continue
            pipeline, nodes = state.pipeline, state.columns
            context = pipeline.filter_context(shape)
            since = known.rows_generation if known and known.context == context else -1
            if not pipeline.fitting(shape, np.flatnonzero(nodes.row_generations > since)).any():
                misfits[shape] = _Misfit(generation, nodes.generation, context)
            else:
                due.add(shape)
        self._misfits = misfits
        return due

    def _outdated_reasons(self, unsettled: Queues) -> Iterator[Park]:
        """Say anew why a workload waits, if a quota now stops it or other filters do since nodes changed."""
        state = self._state
        checked, outdated = self._reasons_checked == state.generation("nodes", "policy", "quotas"), False
        if checked and not state.quotas:
            return
        queues = unsettled if checked else state.backlog.unschedulable.items()
        for shape, queue in sorted(queues, key=lambda entry: entry[1][0]):
            first = state.workloads[queue[0].name]
            over = quotas.why_over(state, [first])
            if why_not_alone(state, first) or (
                checked and (first.reason or "").startswith(quotas.OVER) == bool(over)
            ):
                continue
            explanation = without_nodes(state, "", over) if over else decide(state.pipeline, "", shape)
            for *_, arrival, name in () if explanation.winner else queue:
                stored = state.explanations.get(name)
                same = stored and _gist(stored) == _gist(explanation)
                if not (same or state.reservation("freed", name)):
                    outdated = True
                    yield Park(
                        workload=name, arrival=arrival, explanation=replace(explanation, workload=name)
                    )
        if not outdated:
            self._reasons_checked = state.generation("nodes", "policy", "quotas")


def can_be_followed(plan: Plan) -> bool:
    """Whether more may wait, and the next batch can be decided before the ledger has judged this one."""
    return len(plan.actions) >= BATCH and all(isinstance(action, Place) for action in plan.actions)


def overtakes(plan: Plan, state: State, now: datetime) -> bool:
    """Whether a workload that is not in the plan now waits with a higher rank than one that is."""
    named = {action.workload for action in plan.actions if isinstance(action, Place | Park)}
    other = next(
        (state.workloads[key.name] for key in batches.ready(state, now) if key.name not in named), None
    )
    planned = filter(None, map(state.workloads.get, named))
    return other is not None and any(rank_of(workload) < rank_of(other) for workload in planned)


def _assume(state: State, sent: Sequence[Action]) -> None:
    """Count the placements that are on their way to the ledger. They have passed the filters already."""
    for place in sent:
        if isinstance(place, Place) and place.node in state.nodes:
            workload = state.workloads.get(place.workload)
            if workload and workload.arrival == place.arrival and workload.node is None:
                placements.simulate_placement(state, workload, partial(_decided, place))


def _decided(place: Place, _: Shape) -> str:
    return place.node


def _gist(explanation: Explanation) -> tuple[object, ...]:
    """What stops a workload, without the counts that change all the time."""
    over = explanation.reason.startswith(quotas.OVER) and explanation.reason
    return over, *(filtered.filter for filtered in explanation.filters)
