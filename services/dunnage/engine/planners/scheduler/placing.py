"""Decides one waiting workload with an explanation, and charges it to its node in a speculation."""

from collections.abc import Sequence
from contextlib import nullcontext
from datetime import datetime

from msgspec.structs import replace

from dunnage.engine.model.shape import Shape
from dunnage.engine.model.stopwatch import Stopwatch
from dunnage.engine.rules import placements
from dunnage.engine.rules.rejections import latest_rejection, with_rejections
from dunnage.engine.rules.reservations import backfilling, destination_of
from dunnage.engine.scoring.explain import decide
from dunnage.engine.scoring.node_rows import Mask
from dunnage.engine.state import State
from dunnage_schemas.proposals import Park, Place
from dunnage_schemas.records import Explanation, WorkloadRecord

# A gang's placements travel to the ledger in one message, so only this many are explained in full.
_MOST_EXPLAINED = 128


def try_placing(
    state: State,
    workload: WorkloadRecord,
    own_rows: Mask | None = None,
    stopwatch: Stopwatch | None = None,
    *,
    now: datetime | None = None,
    within: Mask | None = None,
    together: bool = False,
    cleared: str | None = None,
) -> Place | Park:
    """With `now`, it may use room that is kept for later. It goes only to the rows `within`, if given.

    `cleared` is a node on which room that was set aside has made way for it.
    """
    name, pipeline = workload.name, state.pipeline
    moved_to = placements.fits_reservation(state, workload) and destination_of(state, name)
    reserved = cleared or moved_to or placements.node_kept_for(state, workload, together)
    freed = state.reservation("freed", name)

    def search(shape: Shape) -> Explanation:
        shape = with_rejections(state, workload, shape)
        elsewhere = {"not reserved for it": ~state.columns.named([reserved])} if reserved else {}
        if within is not None and not reserved:
            elsewhere["that do not suit the workloads which go with it"] = ~within
        return decide(pipeline, name, shape, own_rows=own_rows, excluded=elsewhere, stopwatch=stopwatch)

    with backfilling(state, workload, now) if now and workload.runtime else nullcontext():
        node, refusal, explanation, _ = placements.simulate_placement(state, workload, search, together)
    if explanation is None:
        explanation = without_nodes(state, name, refusal)
    if node is None:
        return Park(workload=workload.name, arrival=workload.arrival, explanation=explanation)
    if cleared:
        reason = f"it fits on {node}, since room that was set aside can be kept on other nodes"
        explanation = replace(explanation, reason=reason)
    elif moved_to and workload.move:
        move = state.moves[workload.move]
        reason = f"it replaces {move.workload}, which was moved to {node} because {move.reason}"
        explanation = replace(explanation, reason=reason)
    elif reserved:
        how = f"kept for it: {freed.freeing.reason}" if freed and freed.freeing else "bought for it"
        explanation = replace(explanation, reason=f"room on {node} was {how}")
    elif rejection := latest_rejection(state, workload):
        explanation = replace(explanation, reason=f"{explanation.reason}; earlier, {rejection}")
    return Place(workload=workload.name, arrival=workload.arrival, node=node, explanation=explanation)


def briefly_if_many(places: Sequence[Place]) -> tuple[Place, ...]:
    """A gang's placements, of which the later ones keep no scores."""

    def briefly(place: Place) -> Place:
        full, reason = place.explanation, "it starts with its gang"
        brief = Explanation(workload=full.workload, reason=reason, pipeline=full.pipeline, nodes=full.nodes)
        return replace(place, explanation=brief)

    return (*places[:_MOST_EXPLAINED], *map(briefly, places[_MOST_EXPLAINED:]))


def without_nodes(state: State, workload: str, reason: str) -> Explanation:
    """The explanation of a refusal that concerns no node."""
    return Explanation(workload=workload, reason=reason, pipeline=state.pipeline.name, nodes=0)
