"""Settles grants, and then places waiting workloads: daemons first, then by priority and then by age.

A workload is due when it is pending, or when it is unschedulable and a node now fits it. That follows from
the state alone, so replicas agree on it. They share out new workloads of one priority; wherever order
matters, because priorities differ or a retry is due, the first replica decides alone. One replica decides
all workloads of a service, since it must know where each went in order to spread them.
"""

import heapq
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import islice

import numpy as np
from msgspec.structs import replace

from dunnage.engine.model.shape import Shape, shape_of
from dunnage.engine.model.stopwatch import Stopwatch
from dunnage.engine.planners import ALONE, Plan, Share
from dunnage.engine.planners.grants import grant
from dunnage.engine.rules.mobility import awaits_predecessor, fits_reservation
from dunnage.engine.rules.placements import placed_on, without_reservation
from dunnage.engine.rules.rejections import latest_rejection, why_back_off, with_rejections
from dunnage.engine.rules.workloads import arriving
from dunnage.engine.scoring.explain import decide
from dunnage.engine.state import State
from dunnage.engine.usage.backlog import QueueKey, rank_of
from dunnage_schemas.model import Workload
from dunnage_schemas.proposals import Action, Park, Place
from dunnage_schemas.records import Explanation, WorkloadRecord

BATCH = 128


def try_placing(
    state: State, workload: WorkloadRecord, lean: float = 0, stopwatch: Stopwatch | None = None
) -> Place | Park:
    """Decide one waiting workload, and charge it to the winner in `state`, which is in a speculation."""
    reserved = fits_reservation(state, workload)
    with without_reservation(state, workload) as shape:
        shape = with_rejections(state, workload, shape)
        elsewhere = {"not reserved for it": ~state.columns.named([workload.target])} if reserved else {}
        explanation = decide(
            state.pipeline, workload.name, shape, lean=lean, shunned=elsewhere, stopwatch=stopwatch
        )
        if explanation.winner is None:
            return Park(workload=workload.name, arrival=workload.arrival, explanation=explanation)
        node = explanation.winner.node
        record = placed_on(state, workload, node)
    if reserved and workload.move:
        move = state.moves[workload.move]
        reason = f"it replaces {move.workload}, which was moved to {node} because {move.reason}"
        explanation = replace(explanation, reason=reason)
    elif rejection := latest_rejection(state, workload):
        explanation = replace(explanation, reason=f"{explanation.reason}; earlier, {rejection}")
    state.put("workloads", workload.name, record)
    return Place(workload=workload.name, arrival=workload.arrival, node=node, explanation=explanation)


def plan_all_placements(state: State, now: datetime) -> Plan:
    """Every grant that would be made, and then what would become of every waiting workload."""
    plan = Plan()
    with state.speculation():
        grant(state, plan, now)
        waiting = [state.workloads[name] for name in state.backlog.names()]
        plan.actions += [try_placing(state, workload) for workload in waiting if not workload.foreign]
    return plan


@dataclass(slots=True)
class _Misfit:
    """When a parked shape was last found to fit nowhere."""

    easings: int
    clock: int
    context: Hashable


class Scheduler:
    """What it remembers only spares it from trying parked shapes in vain."""

    def __init__(self, stopwatch: Stopwatch | None = None) -> None:
        self._stopwatch = stopwatch
        self._bind(State())

    def _bind(self, state: State) -> None:
        self._state = state
        self._misfits: dict[Shape, _Misfit] = {}
        self._reasons_checked = -1

    def plan(self, state: State, now: datetime, share: Share = ALONE, sent: Sequence[Action] = ()) -> Plan:
        """One batch. It follows the placements in `sent`, whether or not the state shows them yet."""
        if state is not self._state:
            self._bind(state)
        plan = Plan()
        if state.undecidable:
            return plan
        retries, reach = self._due_shapes(), BATCH + len(sent)
        fresh = list(islice(_ready(state, now), reach * share.count))
        one_priority = not fresh or fresh[0][0] == fresh[-1][0]
        if one_priority and not retries:
            turns: Iterable[QueueKey] = [turn for turn in fresh if _is_in(share, state.workloads[turn[-1]])]
        elif share.index == 0:
            turns = heapq.merge(
                fresh, *(_while_due(state.backlog.unschedulable[s][:reach], s, retries) for s in retries)
            )
        else:
            turns = ()
        with state.speculation():
            _assume(state, sent)
            grant(state, plan, now, share)
            for turn in turns:
                workload = state.workloads[turn[-1]]
                if workload.node or why_back_off(state, workload, now):
                    continue
                if workload.state == "unschedulable" and not state.pipeline.fitting(shape_of(workload)).any():
                    retries.discard(shape_of(workload))
                    continue
                plan.actions.append(try_placing(state, workload, share.index / share.count, self._stopwatch))
                if len(plan.actions) >= BATCH:
                    break
        if not (plan.actions or sent) and share.index == 0:
            plan.actions.extend(islice(self._outdated_reasons(), BATCH))
        return plan

    def foresee(self, state: State, report: Workload, now: datetime) -> Explanation | None:
        """The decision for a workload that is yet to be logged, if it is new, fits, and would be first.

        A service's replica is left to the queue, since others may be asked for at the same moment.
        """
        if report.service:
            return None
        if state is not self._state:
            self._bind(state)
        known = report.name in state.workloads or report.node or report.foreign
        may_succeed = report.lineage and "running" in state.moves_by_state
        if state.undecidable or known or may_succeed or state.backlog.pending or self._due_shapes():
            return None
        workload = arriving(report, now)
        shape = with_rejections(state, workload, shape_of(workload))
        explanation = decide(state.pipeline, report.name, shape, stopwatch=self._stopwatch)
        return explanation if explanation.winner else None

    def _due_shapes(self) -> set[Shape]:
        state, misfits, due = self._state, {}, set()
        for shape in state.backlog.unschedulable:
            known = self._misfits.get(shape)
            if known and known.easings == state.easings:
                misfits[shape] = known
                continue
            pipeline, nodes = state.pipeline, state.columns
            context = pipeline, pipeline.filter_context(shape)
            since = known.clock if known and known.context == context else -1
            if pipeline.fitting(shape, np.flatnonzero(nodes.changed > since)).any():
                due.add(shape)
            else:
                misfits[shape] = _Misfit(state.easings, nodes.clock, context)
        self._misfits = misfits
        return due

    def _outdated_reasons(self) -> Iterator[Park]:
        """Once nodes have changed, say anew why a workload waits if other filters now stop it."""
        state = self._state
        if self._reasons_checked == state.refits:
            return
        outdated = False
        for shape, turns in sorted(
            state.backlog.unschedulable.items(), key=lambda unschedulable: unschedulable[1][0]
        ):
            explanation = decide(state.pipeline, "", shape)
            if explanation.winner:
                continue
            current = _stoppers(explanation)
            for *_, arrival, name in turns:
                if name not in state.explanations or _stoppers(state.explanations[name]) != current:
                    outdated = True
                    yield Park(
                        workload=name, arrival=arrival, explanation=replace(explanation, workload=name)
                    )
        if not outdated:
            self._reasons_checked = state.refits


def can_be_followed(plan: Plan) -> bool:
    """Whether more may wait, and the next batch can be decided before the ledger has judged this one."""
    return len(plan.actions) >= BATCH and all(isinstance(action, Place) for action in plan.actions)


def overtakes(plan: Plan, state: State, now: datetime) -> bool:
    """Whether a workload that is not in the plan now waits with a higher rank than one that is."""
    named = {action.workload for action in plan.actions if isinstance(action, Place | Park)}
    other = next((state.workloads[turn[-1]] for turn in _ready(state, now) if turn[-1] not in named), None)
    planned = filter(None, map(state.workloads.get, named))
    return other is not None and any(rank_of(workload) < rank_of(other) for workload in planned)


def _is_in(share: Share, workload: WorkloadRecord) -> bool:
    return share.owns(workload.service or workload.name)


def _ready(state: State, now: datetime) -> Iterator[QueueKey]:
    for turn in state.backlog.pending:
        workload = state.workloads[turn[-1]]
        backs_off = (workload.not_before or now) > now or why_back_off(state, workload, now)
        if not (backs_off or awaits_predecessor(state, workload)):
            yield turn


def _assume(state: State, sent: Sequence[Action]) -> None:
    """Checking them again would cost as much as it does the ledger."""
    for place in sent:
        if isinstance(place, Place) and place.node in state.nodes:
            workload = state.workloads.get(place.workload)
            if workload and workload.arrival == place.arrival and workload.node is None:
                with without_reservation(state, workload):
                    record = placed_on(state, workload, place.node)
                state.put("workloads", workload.name, record)


def _while_due(turns: list[QueueKey], shape: Shape, due: set[Shape]) -> Iterator[QueueKey]:
    for turn in turns:
        if shape not in due:
            return
        yield turn


def _stoppers(explanation: Explanation) -> list[str]:
    return [filtered.filter for filtered in explanation.filters]
