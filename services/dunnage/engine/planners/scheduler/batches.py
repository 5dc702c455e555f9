"""Which waiting workloads a batch has, and which replica decides them."""

from collections.abc import Hashable, Iterable, Iterator
from datetime import datetime
from itertools import islice, takewhile

from dunnage.engine.model.amounts import charge, limits
from dunnage.engine.model.shape import Shape, shape_of
from dunnage.engine.planners import Share
from dunnage.engine.planners.scheduler.ladder import Ladder
from dunnage.engine.rules import freed_room, placements, purchases
from dunnage.engine.rules.rejections import is_backing_off
from dunnage.engine.scoring.node_rows import EVERY_ROW, Mask
from dunnage.engine.state import State
from dunnage.engine.usage.backlog import QueueKey, queue_key
from dunnage_schemas.constraints import PeerRule, Spread
from dunnage_schemas.records import WorkloadRecord
from dunnage_schemas.reservations import Reservation

BATCH = 128
# With fewer workloads waiting, replicas seldom collide, and a refused one is soon decided again.
_BURST = 32
# Shapes, each with its unschedulable workloads.
Queues = list[tuple[Shape, list[QueueKey]]]


def pending_for(
    state: State, now: datetime, share: Share, most: int, gangs: list[QueueKey], *, in_order: bool
) -> tuple[list[list[QueueKey]], bool]:
    """A replica's first pending workloads, and whether other replicas are deciding theirs.

    With quotas there is a queue for each project, and otherwise one. The first replica has them all if their
    ranks differ, if a waiting gang outranks them, or with `in_order`.
    """

    def first(queue: Iterable[QueueKey]) -> list[QueueKey]:
        keys = (key for key in queue if is_ready(state, state.workloads[key.name], now))
        return list(islice(keys, most * share.count))

    if not (fresh := first(state.backlog.pending)):
        return [], False
    queues = list(map(first, state.backlog.by_project.values())) if state.quotas else [fresh]
    if share.count == 1 or in_order or min([fresh[0], *gangs]).negated_rank != fresh[-1].negated_rank:
        return [] if share.index else queues, False
    return [[key for key in queue if share.owns(_owner(state.workloads[key.name]))] for queue in queues], True


def own_rows(state: State, share: Share) -> Mask | None:
    """The nodes that a replica packs first in a burst. Otherwise it packs as a lone scheduler would."""
    if len(state.backlog.pending) < _BURST:
        return None
    return state.columns.where(("share", share), lambda node: share.owns(node.name), EVERY_ROW).copy()


def ready(state: State, now: datetime) -> Iterator[QueueKey]:
    return (key for key in state.backlog.pending if is_ready(state, state.workloads[key.name], now))


def is_ready(state: State, workload: WorkloadRecord, now: datetime) -> bool:
    return not (is_backing_off(state, workload, now) or placements.awaits_predecessor(state, workload))


def _owner(workload: WorkloadRecord) -> str:
    """The name by which the workloads that one replica must decide are shared out."""
    if workload.gang:
        return workload.gang.name
    if name := workload.service or (workload.group and workload.group.name):
        return name
    rules: tuple[Spread | PeerRule, ...] = (*workload.spread, *workload.peer_affinity)
    return repr(rules[0].peers) if rules else workload.name


def waiting_gangs(queues: Queues) -> list[QueueKey]:
    """A member of each gang that has been found to have no room, or too few members."""
    return [queue[0] for shape, queue in queues if shape.gang]


def stuck(
    state: State, ladder: Ladder, shape: Shape, queue: list[QueueKey], chosen: set[str]
) -> Iterator[QueueKey]:
    """Yield a shape's first workloads that the ladder may be able to help, and add them to `chosen`."""
    for key in islice((key for key in queue if ladder.may_help(state.workloads[key.name])), BATCH):
        if ladder.has_failed(shape, state.workloads[key.name].priority):
            return
        chosen.add(key.name)
        yield key


def while_due(shape: Shape, queue: list[QueueKey], due: set[Shape]) -> Iterator[QueueKey]:
    return takewhile(lambda _: shape in due, queue)


def due_takers(state: State, most: int) -> list[QueueKey]:
    """The first unschedulable workloads that fit now that the room bought or freed for them has come."""
    freed = (room for room in freed_room.all_rooms(state) if not _is_overbooked(state, room))
    takers = ((state.workloads[room.name], room) for room in (*purchases.delivered(state), *freed))
    queue = sorted(
        (queue_key(taker), room.party and (room.party.pool, room.party.domain), room.node)
        for taker, room in takers
        if taker.state == "unschedulable" and not taker.foreign
    )
    due, blocked = list[QueueKey](), set[Hashable]()
    for key, pool, node in queue:
        taker = state.workloads[key.name]
        # A rule about its peers is what keeps a taker from its room, and holds for its like in that pool.
        alike = shape_of(taker), pool or node
        if alike in blocked or not placements.fits_somewhere(state, taker):
            blocked.add(alike)
            continue
        due.append(key)
        if len(due) == most:
            break
    return due


def _is_overbooked(state: State, room: Reservation) -> bool:
    node, reserved = state.nodes.get(room.node or ""), state.accounts.of(room.node or "").reserved
    offered = limits(node) if node else {}
    return any(
        reserved.get(name, 0) > offered.get(name, 0) for name, amount in charge(room).items() if amount
    )
