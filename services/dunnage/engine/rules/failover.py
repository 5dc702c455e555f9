"""Keeps every protected workload's standbys true, and says which domains have lost their cover.

Whatever Dunnage decides keeps the cover, through `admission`. The review mends what was only observed, and
what an operator has ordered. It runs before a round's proposals, so lost cover has the first claim on room.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from datetime import datetime, timedelta
from functools import partial
from itertools import islice

import numpy as np
from msgspec.structs import replace

from dunnage.engine.model.shape import labels_of, shape_of, taints_of
from dunnage.engine.rules import Facts, Refused, cover, rearranging
from dunnage.engine.rules.cover import Holder
from dunnage.engine.rules.retries import Retries
from dunnage.engine.rules.status import set_obstacles
from dunnage.engine.scoring.steps.set_aside import clashes
from dunnage.engine.scoring.steps.topology import repelling
from dunnage.engine.state import State
from dunnage.engine.usage.standby import Domain
from dunnage_schemas.constraints import NAME_KEY
from dunnage_schemas.quantities import WHOLE
from dunnage_schemas.records import Drain, NodeRecord
from dunnage_schemas.reservations import Occupant

# A round of the service renews this many workloads, and tries again for this many that had found no room.
_RENEWALS, _RETRIES = 512, 32
# The service searches for another arrangement of one domain this often. Any other round searches so many.
_SEARCH_EVERY, _MOST_SEARCHES = timedelta(seconds=1), 64
# A node that is the standby of more workloads than this is not given up to save cost.
_MOST_REHOMED = 256
_NAMED = 3
_CLOSED = Drain(by="autoscaler", reason="")


class _Memory:
    """A ledger that starts without it checks every standby once."""

    def __init__(self) -> None:
        self.keys: list[str] | None = None
        self.generations = -1, -1
        self.nodes: dict[str, NodeRecord] = {}
        # The holders of standbys that may no longer be true.
        self.suspects: dict[Holder, None] = {}
        # The workloads that were found no room, and whether the notes say so yet.
        self.tried: set[str] = set()
        self.is_noted = False
        # The domains that lack cover and await a search.
        self.to_search: dict[Domain, None] = {}
        self.searched_at: datetime | None = None
        self.retries = Retries()


def standby_nodes(state: State, workload: str) -> dict[str, str]:
    """Where room is kept for a workload, by topology key."""
    return {standby.key: standby.node for standby in cover.standbys_of(state, workload)}


def standbys_for_restart(state: State, workload: str) -> tuple[str, ...]:
    """A workload's standbys. The one for the widest domain that is down as a whole comes first."""
    nodes, source = state.columns, state.workloads[workload].node
    row, down = nodes.row_of.get(source or ""), nodes.named(state.flagged.of("unready") | {source or ""})

    def nodes_down(key: str) -> int:
        domains = nodes.domains(key).of_row
        members = nodes.present & (domains == domains[row])
        return int(members.sum()) if down[members].all() else 0

    standbys = standby_nodes(state, workload)
    return tuple(
        standbys[key] for key in (standbys if row is None else sorted(standbys, key=nodes_down, reverse=True))
    )


def lacking(state: State) -> set[str]:
    """The protected workloads that lack a standby."""
    return set[str]().union(*map(state.protected.of, range(len(state.policy.failover))))


def missing(state: State, occupant: Occupant) -> list[Domain]:
    """The domains whose failure a workload would not survive."""
    node, covered = state.nodes.get(occupant.node or ""), {standby.key for standby in occupant.standby}
    keys = cover.keys_for(state, occupant)
    return [cover.domain_of(node, key) for key in keys if key not in covered] if node else []


def uncovered(state: State) -> dict[Domain, list[str]]:
    """The domains that have lost their cover, each with the workloads that have no room to restart."""
    domains = defaultdict[Domain, list[str]](list)
    for name in sorted(lacking(state)):
        for domain in missing(state, state.workloads[name]):
            domains[domain].append(name)
    return dict(sorted(domains.items()))


def renewed(state: State, holder: Holder) -> Occupant | None:
    """A holder's record with the standbys that it should have now, if those differ from its own."""
    occupant: Occupant | None = state.tables[holder[0]].get(holder[1])
    if occupant is None or occupant.node is None or occupant.state == "expected":
        return None
    if cover.is_moving(state, occupant):
        return None
    if occupant.node in state.nodes:
        with state.speculation():
            state.put(*holder, None)
            standby = cover.find(state, occupant, occupant.node, occupant.standby)
    else:
        # Its node is gone, so it is about to need what it has.
        keys = cover.keys_for(state, occupant)
        standby = tuple(each for each in occupant.standby if each.key in keys and each.node in state.nodes)
    return None if standby == occupant.standby else replace(occupant, standby=standby)


def simulate_closing(state: State, nodes: Collection[str]) -> list[Occupant] | str:
    """Close nodes in the caller's speculation, and keep their failover room elsewhere.

    Returns the records that this changes, or else why it cannot be done.
    """
    for name in nodes:
        if state.nodes[name].drain is None:
            state.put("nodes", name, replace(state.nodes[name], drain=_CLOSED))
    holders, records = {holder for node in nodes for holder in cover.hosted(state, node)}, []
    if len(holders) > _MOST_REHOMED:
        return "it keeps failover room for many workloads"
    for holder in sorted(holders, key=partial(cover.precedence, state)):
        if record := renewed(state, holder):
            if len(record.standby) < len(state.tables[holder[0]][holder[1]].standby):
                return "its room is needed for failover"
            state.put(*holder, record)
            records.append(record)
    return records


def vacate(state: State, nodes: Collection[str]) -> Facts:
    """Keep elsewhere the failover room of nodes that are about to be closed to save cost, or refuse."""
    if not any(state.accounts.of(name).standby for name in nodes):
        return
    with state.speculation():
        records = simulate_closing(state, nodes)
    if isinstance(records, str):
        raise Refused(records)
    yield from map(cover.kept, records)


def note_arrival(state: State, occupant: Occupant) -> None:
    """Have the review check the standbys that may clash with a workload which the filters did not judge."""
    if not state.accounts.standbys.needs or occupant.node not in state.nodes:
        return
    nodes, shape = state.columns, shape_of(occupant)
    if any(rows[nodes.row_of[occupant.node]] for rows in clashes(nodes, shape)):
        hosts = {
            occupant.node,
            *(each.node for _, tally in repelling(nodes, shape) for each in tally.standby),
        }
        _suspect(state, (holder for host in hosts for holder in cover.hosted(state, host)))


def _suspect(state: State, holders: Iterable[Holder]) -> None:
    state.memory(_Memory).suspects |= dict.fromkeys(sorted(holders, key=partial(cover.precedence, state)))


def review(state: State, now: datetime, *, bounded: bool) -> Facts:
    """With `bounded`, it leaves the rest of a long job to the next rounds."""
    memory, keys = state.memory(_Memory), [entry.topology_key for entry in state.policy.failover]
    if state.undecidable or not (keys or memory.keys or state.accounts.standbys.needs or not memory.is_noted):
        return
    _find_suspects(state, memory, keys)
    waiting = lacking(state)
    memory.is_noted = memory.is_noted and memory.tried <= waiting
    memory.tried &= waiting
    _suspect(state, {("workloads", name) for name in waiting - memory.tried} - memory.suspects.keys())
    failed = set[Hashable]()
    again = memory.retries.due(
        state, set(memory.tried), lambda name: cover.precedence(state, ("workloads", name)), now
    )
    retried = [("workloads", name) for name in islice(again, _RETRIES if bounded else None)]
    for holder in (*islice(memory.suspects, _RENEWALS if bounded else None), *retried):
        yield from _renew(state, memory, holder, failed)
    is_resting = bounded and memory.searched_at and abs(now - memory.searched_at) < _SEARCH_EVERY
    if memory.to_search and not (memory.suspects or is_resting):
        memory.searched_at = now
        yield from _search(state, memory, 1 if bounded else _MOST_SEARCHES)
    if memory.tried:
        memory.retries.note_room(state)
    if not (memory.suspects or memory.is_noted):
        yield from set_obstacles(state, "failover", _obstacles(state))
        memory.is_noted = True


def _renew(state: State, memory: _Memory, holder: Holder, failed: set[Hashable]) -> Facts:
    """`failed` has the kinds of workload that found no standby at all, which spares their like a search."""
    name, memory.is_noted = holder[1], False
    memory.suspects.pop(holder, None)
    bare = holder[0] == "workloads" and name in state.protected.of(0) and state.workloads[name]
    kind = bare and (shape_of(bare), bare.node if bare.group or bare.spread else (*missing(state, bare),))
    if not (kind and kind in failed) and (record := renewed(state, holder)):
        yield cover.kept(record)
    elif kind:
        failed.add(kind)
    if holder[0] == "workloads" and any(name in state.protected.of(n) for n in range(len(memory.keys or ()))):
        memory.tried.add(name)
        memory.to_search |= dict.fromkeys(missing(state, state.workloads[name]))


def _search(state: State, memory: _Memory, most: int) -> Facts:
    """Look for another arrangement for each domain whose workloads found no standbys one at a time."""
    if not rearranging.may_help(state):
        memory.to_search.clear()
        return
    domains = uncovered(state)
    for domain in list(islice(memory.to_search, most)):
        del memory.to_search[domain]
        holders = [("workloads", name) for name in domains.get(domain, ())]
        if holders and (shifts := rearranging.shifts_for_cover(state, domain, holders)):
            memory.is_noted = False
            yield from shifts.facts(state)


def _find_suspects(state: State, memory: _Memory, keys: list[str]) -> None:
    standbys = state.accounts.standbys
    generations = state.generation("policy"), state.generation("nodes")
    if (memory.keys, memory.generations[0]) != (keys, generations[0]):
        indexes = ("workloads", standbys.workloads), ("reservations", standbys.reservations)
        _suspect(state, {(table, key) for table, index in indexes for held in index.values() for key in held})
        memory.keys, memory.tried, memory.is_noted, memory.nodes = keys, set(), False, dict(state.nodes)
    elif memory.generations != generations:
        known, memory.nodes = memory.nodes, dict(state.nodes)
        for name, old in known.items():
            if (node := state.nodes.get(name)) is not old and (not node or _offer(node) != _offer(old)):
                _suspect(state, cover.hosted(state, name))
                if node and labels_of(node) != labels_of(old):
                    _suspect(state, (cover.holder_of(each) for each in state.residents(name) if each.standby))
    memory.generations = generations
    _suspect(state, set(_squeezed(state)) - memory.suspects.keys())


def _offer(node: NodeRecord) -> tuple[object, ...]:
    """What the filters read of a node, but for its room."""
    is_open = node.ready and not (node.cordoned or node.drain or node.fault)
    return is_open, labels_of(node), node.traits, list(taints_of(node)), node.max_request, node.inventory


def _squeezed(state: State) -> Iterator[Holder]:
    """Yield the holders of the standbys that no longer fit on their nodes."""
    if not state.accounts.standbys.needs:
        return
    nodes = state.columns
    for resource, column in nodes.resources.items():
        over = column.reserved > column.limit
        if resource in nodes.device_resources:
            over |= (column.devices > 0) & (column.set_aside > column.unused * WHOLE)
        for row in np.flatnonzero(over & (column.standby > 0)).tolist():
            yield from cover.squeezed_on(state, nodes.name(row))


def _obstacles(state: State) -> dict[str, str]:
    by_key = defaultdict[str, dict[str, str]](dict)
    for (key, value), names in uncovered(state).items():
        by_key[key][describe((key, value))] = names[0]
    obstacles = {}
    for key, domains in by_key.items():
        named = [f"{name} if {domain} fails" for domain, name in islice(domains.items(), _NAMED)]
        more = ", and others" if len(domains) > _NAMED else ""
        obstacles[key] = f"failover cover is lost: there is no room to restart {', or '.join(named)}{more}"
    return obstacles


def describe(domain: Domain) -> str:
    key, value = domain
    if key == NAME_KEY:
        return value
    return f"{key}={value}" if value else f"the group of nodes without the label {key}"
