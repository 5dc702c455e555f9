"""Lists the calls to the platform that a state asks for."""

from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from dunnage.engine.rules.mobility import why_cancel
from dunnage.engine.rules.pool_size import leaving, members, size_of
from dunnage.engine.rules.succession import due_to_retire
from dunnage.engine.state import State
from dunnage.engine.usage.backlog import queue_key
from dunnage.runtime.base.tasks import now
from dunnage.runtime.fleet.ports import (
    Actuator,
    Deallocator,
    Events,
    Evictor,
    FleetLink,
    Marker,
    NotYet,
    Platform,
    PoolProvider,
    Replacer,
)
from dunnage.workers.actuator.calls import PlatformAction
from dunnage_schemas.inbound import MoveFinish
from dunnage_schemas.records import Move, NodeRecord, WorkloadRecord

# Why a workload waits is shown within the first time, or the second while a victim has yet to be ended.
_PROMPT_SECONDS, _EARLY_SECONDS = 2.0, 20.0


def urgent_actions(state: State, platform: Platform, link: FleetLink) -> Iterator[PlatformAction]:
    """Yield the calls that start, resize, move or evict a workload, or resize a pool."""
    if platform.actuator:
        yield from _moves(state, platform.actuator, marking=platform.marker is not None)
        yield from _placements(state, platform.actuator)
    if platform.evictor:
        yield from _evictions(state, platform.evictor)
    if platform.replacer:
        yield from _detached(state, platform.replacer)
    if platform.deallocator:
        yield from _stranded(state, platform.deallocator)
    if platform.pools:
        yield from _resizes(state, platform.pools, link, marking=platform.marker is not None)


def background_actions(state: State, platform: Platform) -> Iterator[PlatformAction]:
    """Yield the calls that write ratios and marks on nodes, and show why a workload fits nowhere."""
    if writer := platform.ratios:
        for node in state.nodes.values():
            if node.overcommit_due:
                # After a write that was undone, the same ratio is due again.
                asked = ("ratios", node.name, node.seen, *node.overcommit_due.items())
                yield PlatformAction(node.name, asked, partial(writer.write, node), kind="ratios")
    if marker := platform.marker:
        for node in state.nodes.values():
            if node.marks != node.shows.marks or not _closure_is_shown(node):
                key = ("mark", node.name, node.version, node.drain is None, *sorted(node.marks.items()))
                yield PlatformAction(node.name, key, partial(marker.mark, node), kind="mark")
        yield from _explanations(state, marker)


def _explanations(state: State, marker: Marker) -> Iterator[PlatformAction]:
    """Other schedulers and autoscalers act on these. A nomination matters only once the victims go."""
    evictions = filter(None, (state.workloads[name].eviction for name in state.flagged.of("evicted")))
    early = {eviction.taker for eviction in evictions if not eviction.begun}
    for turns in state.backlog.unschedulable.values():
        for *_, arrival, name in turns:
            workload, nominated = state.workloads[name], _nominated(state, name)
            key = (arrival, name, workload.reason, nominated)
            call = partial(marker.explain, workload, nominated)
            seconds = _EARLY_SECONDS if name in early else _PROMPT_SECONDS
            yield PlatformAction(name, key, call, once=True, kind="explain", gives_way=seconds)


def _nominated(state: State, taker: str) -> str | None:
    room = state.reservation("freed", taker)
    return room.node if room and room.freeing and room.freeing.cause == "eviction" else None


def _closure_is_shown(node: NodeRecord) -> bool:
    """Whether the platform shows a node as closed just if it is.

    A cordon may be lifted, so it does not count.
    """
    return node.shows.closed is (node.drain is not None)


def _placements(state: State, actuator: Actuator) -> Iterator[PlatformAction]:
    for name in state.flagged.of("granted") - state.flagged.of("placed"):
        workload = state.workloads[name]
        asked = ("grant", workload.arrival, workload.reserved, workload.requests)
        yield PlatformAction(name, asked, partial(actuator.grant, workload), kind="grant")
    placed = (state.workloads[name] for name in state.flagged.of("placed"))
    for workload in sorted((workload for workload in placed if not workload.eviction), key=queue_key):
        name, revision = workload.name, state.explanations[workload.name].revision
        call, holds = partial(actuator.place, workload), partial(_is_unchanged, workload)
        key = ("place", revision, workload.volume_claims, workload.device_claims)
        yield PlatformAction(name, key, call, kind="place", cause=revision, holds=holds)


def _evictions(state: State, evictor: Evictor) -> Iterator[PlatformAction]:
    """The oldest come first, so the victims of one taker go together and it need not wait for the rest."""
    victims = (state.workloads[name] for name in state.flagged.of("evicted"))
    evictions = [(victim.eviction, victim) for victim in victims if victim.eviction]
    for eviction, victim in sorted(evictions, key=lambda pair: pair[0].revision):
        call = partial(evictor.evict, victim, state.workloads.get(eviction.taker or ""))
        key, holds = ("evict", victim.name, eviction.revision), partial(_is_still_evicted, victim)
        yield PlatformAction(
            victim.name, key, call, once=True, kind="evict", cause=eviction.revision, holds=holds
        )


def _is_still_evicted(victim: WorkloadRecord, state: State) -> bool:
    stored = state.workloads.get(victim.name)
    return stored is not None and stored.eviction == victim.eviction


def _stranded(state: State, deallocator: Deallocator) -> Iterator[PlatformAction]:
    """Devices that a workload was given may be what keeps it from the nodes that have room."""
    for name in state.flagged.of("stranded"):
        if not (workload := state.workloads[name]).blocked:
            key = ("deallocate", name, workload.arrival, workload.device_claims)
            yield PlatformAction(name, key, partial(deallocator.deallocate, workload), kind="deallocate")


def _is_unchanged(workload: WorkloadRecord, state: State) -> bool:
    return state.workloads.get(workload.name) is workload


def _moves(state: State, actuator: Actuator, *, marking: bool) -> Iterator[PlatformAction]:
    for move in (state.moves[move_id] for move_id in state.moves_by_state.of("running")):
        workload = state.workloads.get(move.holder)
        if not workload or move.successor or (workload.lineage and (workload.ending or workload.migrating)):
            continue
        # Another scheduler would put the successor back on a node that does not show that it is closed.
        source = state.nodes.get(move.source)
        early = marking and source is not None and source.drain is not None and not _closure_is_shown(source)
        call = partial(_await_closure, move) if early else partial(actuator.move, move, workload)
        key = (move.id, early, move.bookmark)
        give_up = partial(_give_up, state, move, workload)
        cause = move.explanation.revision if move.explanation else None
        yield PlatformAction(move.workload, key, call, give_up, kind="move", cause=cause)


def _detached(state: State, replacer: Replacer) -> Iterator[PlatformAction]:
    """A detached workload is ended once its successor is ready, or restored if its move is over or lost."""
    for name in state.flagged.of("detached"):
        if (workload := state.workloads[name]).ending:
            continue
        move, key = state.moves.get(workload.detached_for or ""), (name, workload.uid, workload.detached_for)
        if move is None or move.finished_at or move.workload != name:
            yield PlatformAction(name, ("restore", *key), partial(replacer.restore, workload), kind="move")
        elif due_to_retire(state, move):
            call = partial(replacer.retire, move, workload)
            yield PlatformAction(name, ("retire", *key), call, kind="move")


async def _await_closure(move: Move) -> Events:
    raise NotYet(f"the platform has not closed {move.source}")


def _give_up(state: State, move: Move, workload: WorkloadRecord, refusal: str | None) -> Events:
    """Return the event that ends a running move, if the move should end and still safely can.

    A move that the platform has put off has disturbed nothing, so it can end. So can a move by replacement,
    whatever became of earlier calls, because a successor can do without its reservation.
    """
    if refusal is None and not workload.lineage:
        return ()
    if obstacle := why_cancel(state, workload, move.to, move.cause):
        return [MoveFinish(id=move.id, outcome="cancelled", reason=obstacle)]
    if refusal is not None and now() - move.planned_at > state.policy.moves.patience:
        return [MoveFinish(id=move.id, outcome="failed", reason=refusal[:1000])]
    return ()


def _resizes(
    state: State, provider: PoolProvider, link: FleetLink, *, marking: bool
) -> Iterator[PlatformAction]:
    for pool in state.pools.values():
        remove = tuple(leaving(state, pool.name))
        if marking and pool.surveyed:
            # Until a node shows that it is closed, another scheduler may put a workload on it.
            remove = tuple(name for name in remove if _closure_is_shown(state.nodes[name]))
        if pool.target is not None or remove:
            staying = [node.name for node in members(state, pool.name)]
            asked = replace(pool, target=size_of(state, pool) if pool.target is None else pool.target)
            key = ("resize", pool.name, asked.target, pool.sized, remove)
            call = partial(provider.resize, asked, staying, remove, link)
            yield PlatformAction(pool.name, key, call, kind="resize", cause=pool.sized)
