"""Room on the nodes that pools are buying, which is reserved for the workloads that they are bought for.

Which launch becomes which node is not known beforehand. So the takers of one node are kept together as a
party, with no node. Each node that becomes usable gets the party with the highest priority, or the oldest.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta

from msgspec.structs import replace

from dunnage.engine.model.matching import tags_of
from dunnage.engine.model.shape import Shape
from dunnage.engine.rules import Facts, Refused, freed_room, gangs, misfits
from dunnage.engine.rules.admission import Applicant, admit, why_refused_anywhere
from dunnage.engine.rules.back_off import in_vain
from dunnage.engine.rules.placements import simulate_placement
from dunnage.engine.rules.pool_size import coming, templates_of, timers_of, updated
from dunnage.engine.rules.reservations import needs_room, reserve, with_devices
from dunnage.engine.state import State
from dunnage.engine.usage.backlog import queue_key, rank_of
from dunnage_schemas.facts import Changes, RecordsKept
from dunnage_schemas.proposals import Reserve
from dunnage_schemas.records import NodeRecord, Party, WorkloadRecord
from dunnage_schemas.reservations import Reservation

# How long a taker has to be placed once its node is usable.
PATIENCE = timedelta(seconds=30)


def parties_of(state: State, pool: str) -> list[Party]:
    """The parties that wait for a node of a pool, in no particular order."""
    return [party for party in state.parties if party.pool == pool]


def in_order(state: State, pool: str) -> list[Party]:
    """The parties of a pool in the order in which they are served."""

    def key(party: Party) -> tuple[int, int, int]:
        priorities = [state.workloads[name].priority for name in state.parties[party]]
        return -max(priorities), -min(priorities), party.number

    return sorted(parties_of(state, pool), key=key)


def takers_of(state: State, party: Party) -> list[WorkloadRecord]:
    """A party's workloads, in the order in which they are served."""
    return sorted((state.workloads[name] for name in state.parties.of(party)), key=queue_key)


def _kept(key: str, reservation: Reservation | None) -> RecordsKept:
    """Each reservation has a fact of its own, since it is as large as its workload."""
    return RecordsKept(changes=Changes(reservations={key: reservation}))


def join(state: State, proposal: Reserve, now: datetime) -> Facts:
    """Add workloads to a party. Those that have found room since the proposal was made are left out."""
    party, pool = proposal.party, state.pools.get(proposal.party.pool)
    if pool is None or party.domain >= len(templates_of(pool)):
        raise Refused("the pool is gone or has changed")
    if party not in state.parties and len(parties_of(state, pool.name)) >= coming(state, pool, now):
        raise Refused("the pool has no further node on its way")
    for name in proposal.workloads:
        workload = state.workloads.get(name)
        if workload and not workload.node and needs_room(state, name):
            if held := state.reservation("freed", name):
                yield freed_room.released(state, held, "a node is being bought for it")
            reservation = reserve(workload, "purchase", None, party=party)
            yield _kept(reservation.key, reservation)
    for spot in proposal.spots:
        member = state.workloads.get(spot.workload)
        if not member or member.node or member.name in state.reservations_by_taker:
            continue
        if admit(state, Applicant("placement", member, together=True), spot.node).node:
            room = reserve(member, "purchase", spot.node, party=party, until=now + PATIENCE)
            yield _kept(room.key, with_devices(state, room))


def _disband(state: State, party: Party) -> Facts:
    for name in sorted(state.parties.of(party)):
        yield _kept(room_of(state, name).key, None)


def room_of(state: State, taker: str) -> Reservation:
    reservation = state.reservation("purchase", taker)
    assert reservation is not None
    return reservation


def trim(state: State, now: datetime) -> Facts:
    """Disband the last parties of each pool that has fewer nodes on their way than it has parties."""
    for name, parties in sorted(Counter(party.pool for party in state.parties).items()):
        nodes = coming(state, state.pools[name], now) if name in state.pools else 0
        for party in in_order(state, name)[nodes:] if parties > nodes else ():
            yield from _disband(state, party)


def deliver(state: State, party: Party, node: NodeRecord, now: datetime) -> Facts:
    """Give a party its room on a usable node. Whoever no longer fits there waits as before."""
    takers, pool = takers_of(state, party), state.pools[party.pool]
    rooms: dict[str, Reservation | None] = {}
    with state.speculation():
        _serve_first(state, node.name, min(map(rank_of, takers)))
        for taker in takers:
            room = replace(room_of(state, taker.name), node=node.name, until=now + PATIENCE)
            # The peers that a taker needs, and its standby node, may be on their way too.
            apart = tuple(rule for rule in taker.peer_affinity if rule.apart)
            alone = replace(taker, spread=(), peer_affinity=apart, protected=False)
            applicant = Applicant("placement", alone, together=True)
            if admit(state, applicant, node.name).node:
                rooms[room.key] = with_devices(state, room)
                state.put("reservations", room.key, rooms[room.key])
            else:
                rooms[room.key], pool = None, misfits.noted(state, pool, node, taker, now)
    yield from updated(state.pools[pool.name], pool)
    for key, reservation in rooms.items():
        yield _kept(key, reservation)
    if not any(rooms.values()):
        yield from _judge_trial(state, state.nodes[node.name], takers[0], now)


def _judge_trial(state: State, node: NodeRecord, taker: WorkloadRecord, now: datetime) -> Facts:
    """A new node that holds nothing and refuses a taker was bought in vain. A misfit says that better."""
    pool = state.pools.get(node.pool or "")
    idle = node.on_trial_since and not (node.drain or state.accounts.of(node.name).residents)
    if not (pool and idle) or pool.changed_at or misfits.misfit_like(pool, taker):
        return
    applicant = Applicant("placement", replace(taker, protected=False), together=True)
    if not why_refused_anywhere(state, applicant) and (refusal := admit(state, applicant, node.name).refusal):
        yield in_vain(state, node, f"{taker.name} cannot run there, since {refusal}", now)


def _serve_first(state: State, node: str, lowest: int) -> None:
    """Charge to a new node the waiting workloads that outrank its takers and have no room of their own."""
    backlog = state.backlog
    queues = (backlog.pending, backlog.foreign, *backlog.unschedulable.values())
    ahead = sorted(key for queue in queues if queue and -queue[0].negated_rank > lowest for key in queue)
    refused: set[Shape] = set()

    def search(shape: Shape) -> str | None:
        if shape in refused or state.pipeline.refusal(shape, node):
            refused.add(shape)
            return None
        return node

    for key in ahead:
        if -key.negated_rank > lowest and key.name not in state.reservations_by_taker:
            simulate_placement(state, state.workloads[key.name], search)


def delivered(state: State) -> Iterator[Reservation]:
    """The reservations whose node has come, in no particular order."""
    return map(state.reservations.__getitem__, state.flagged.of("delivered"))


def give_up(state: State, node: str) -> Facts:
    """End the reservations on a node that was bought, and is gone or no longer usable."""
    for key in sorted(state.accounts.of(node).reservations & state.flagged.of("delivered")):
        yield _kept(key, None)


def expire(state: State, now: datetime) -> Facts:
    """End the reservations that were not taken in time.

    One that may be waiting for its peers' nodes lasts while those are on their way.
    """
    lapsed = [room for room in delivered(state) if (room.until or now) < now]
    awaited = (
        _tags_of(state.workloads[name] for names in state.parties.values() for name in names)
        if lapsed
        else ()
    )
    for room in sorted(lapsed, key=lambda room: room.key):
        assert room.party is not None
        node, pool = state.nodes.get(room.node or ""), state.pools.get(room.party.pool)
        if node and pool:
            in_time = now - (room.until or now) < timers_of(state, pool).provision_timeout
            needs_peers = (room.spread or room.peer_affinity) and (room.service or tags_of(room)) in awaited
            if in_time and (needs_peers or (room.gang and _awaits_gang(state, room, now))):
                continue
            yield from updated(pool, misfits.noted(state, pool, node, room, now))
            yield from _judge_trial(state, node, state.workloads[room.name], now)
        yield _kept(room.key, None)


def _awaits_gang(state: State, room: Reservation, now: datetime) -> bool:
    """Whether the node of another member of its gang is on its way, or has only just come."""
    rooms = (state.reservation("purchase", member.name) for member in gangs.members(state, room))
    return any(other and (other.until is None or other.until >= now) for other in rooms)


def _tags_of(workloads: Iterable[WorkloadRecord]) -> set[object]:
    return {workload.service or tags_of(workload) for workload in workloads}
