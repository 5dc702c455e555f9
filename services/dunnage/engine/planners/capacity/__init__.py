"""Answers questions about a fleet's room: how many more of a size fit, and what a lost domain would strand.

Waiting workloads are placed first where they fit, since that room is about to go to them.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from dunnage.engine.model.wording import counted
from dunnage.engine.planners.capacity.fit import Fit, count_fitting
from dunnage.engine.planners.capacity.loss import EachLoss, Lost, Tick, lose, lose_each
from dunnage.engine.planners.capacity.overview import Overview, overview_of
from dunnage.engine.planners.demand import simulate_placements, worth_trying
from dunnage.engine.planners.ways import Ways
from dunnage.engine.rules import rearranging
from dunnage.engine.rules.placements import simulate_way
from dunnage.engine.state import State
from dunnage_schemas.model import Workload
from dunnage_schemas.records import WorkloadRecord

Answer = Fit | Lost | EachLoss | Overview


class Question(NamedTuple):
    """At most one of its fields is set. With none, it asks for an overview."""

    fit: Workload | None = None
    # The keys and values of labels. Every node that has any of them is lost.
    lose: tuple[tuple[str, str], ...] = ()
    lose_each: str | None = None


def answer(state: State, question: Question, tick: Tick = lambda *_: None) -> Answer:
    """Raises `Invalid` for a label that no node has. `tick` is called often, and may raise to stop it."""
    found: Answer
    with state.speculation():
        notes = _place_waiting(state, lambda: tick(0, 1))
        if question.fit:
            found = count_fitting(state, question.fit, tick)
        elif question.lose:
            found = lose(state, question.lose, tick)
        elif question.lose_each is not None:
            found = lose_each(state, question.lose_each, tick)
        else:
            found = overview_of(state, tick)
    found.summary += notes
    if state.nodes and (why := state.undecidable):
        found.summary.append(f"This may be out of date, since {why}.")
    return found


def _place_waiting(state: State, tick: Callable[[], None]) -> list[str]:
    waiting = worth_trying(state) if state.backlog else []

    def in_turn() -> Iterator[WorkloadRecord]:
        for workload in waiting:
            tick()
            yield workload

    left, ways = simulate_placements(state, in_turn()), Ways(state)
    placed = len(waiting) - len(left)
    for workload in left if rearranging.may_help(state) else ():
        tick()
        if way := ways.find(replace(workload, state="pending")):
            simulate_way(state, workload, way)
            placed += 1
    return [f"This is with {counted(placed, 'waiting workload')} placed first."] if placed else []
