"""What keeps a service up, and as well spread as it was, while its replicas move.

A live migration interrupts nothing, so only spread matters to it. A move by replacement either starts the
successor first, which never costs a ready replica, or stops the workload first, which costs one for a while.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from dunnage.engine.model.matching import is_among, tags_of
from dunnage.engine.model.policies import spread_keys
from dunnage.engine.model.shape import shape_of
from dunnage.engine.scoring.domains import NO_DOMAIN
from dunnage.engine.scoring.node_rows import Mask, Rows
from dunnage.engine.scoring.steps.filters import every
from dunnage.engine.scoring.steps.topology import PeerAffinity
from dunnage.engine.state import State
from dunnage_schemas.constraints import NAME_KEY
from dunnage_schemas.records import WorkloadRecord

# By default, a service is fully spread over nodes while none of them has more than one in so many of its
# replicas. Otherwise a large service would keep a node in use for each replica, however small those are.
_ENOUGH_NODES = 10


def is_serving(state: State, workload: WorkloadRecord) -> bool:
    node = state.nodes.get(workload.node or "")
    return (
        workload.state == "running" and workload.ready and not workload.ending and bool(node and node.ready)
    )


def other_replicas(state: State, workload: WorkloadRecord) -> Iterator[WorkloadRecord]:
    names = state.accounts.neighbours.replicas.of(workload.service or "")
    return (state.workloads[name] for name in names if name != workload.name)


def can_start_first(workload: WorkloadRecord) -> bool:
    """Whether there is a point in starting its successor first, and the platform can."""
    return bool(workload.lineage and workload.starts_first and workload.ready)


def beside_itself(state: State, workload: WorkloadRecord, rows: Rows) -> Mask | None:
    """The rows where its successor could run while the workload still does. None stands for all."""
    nodes, shape = state.columns, shape_of(workload)
    bound = workload.group is not None and workload.group.policy == "affinity"
    return every((PeerAffinity().passes(nodes, shape, rows), nodes.named(())[rows] if bound else None))


def why_never_stop_first(state: State, workload: WorkloadRecord) -> str | None:
    """Why stopping a workload would take its service down, however long one waited."""
    if not (workload.lineage and workload.service) or workload.interruptible:
        return None
    if any(other_replicas(state, workload)):
        return None
    return f"it is the only replica of {workload.service}, and its successor cannot start first"


def why_not_stop_first(state: State, workload: WorkloadRecord) -> str | None:
    """Why a workload's service cannot do without it now, if it cannot."""
    if workload.lineage and not all(is_serving(state, other) for other in other_replicas(state, workload)):
        return f"another replica of {workload.service} is not ready"
    return why_never_stop_first(state, workload)


def why_service_waits(state: State, workload: WorkloadRecord, *, starts_first: bool) -> str | None:
    """Why Dunnage may not move a workload of its own accord, as things are."""
    if workload.deferred:
        return workload.deferred
    if workload.lineage and workload.service and not workload.ready:
        return "it is not ready"
    return None if starts_first else why_not_stop_first(state, workload)


def why_drain_waits(state: State, workload: WorkloadRecord, *, starts_first: bool) -> str | None:
    """A drain stops no more of a service's replicas while the successor of one has not come up."""
    if starts_first or not workload.ready:
        return None
    moved = (other for other in other_replicas(state, workload) if other.name in state.moves_by_workload)
    down = [other.name for other in moved if not is_serving(state, other) and _never_came_up(state, other)]
    return f"the replica {min(down)} has not become ready since its move" if down else None


def _never_came_up(state: State, workload: WorkloadRecord) -> bool:
    moves = (state.moves[move_id] for move_id in state.moves_by_workload.of(workload.name))
    return any(
        move.state == "failed" and move.awaits_ready and move.successor == workload.name for move in moves
    )


def worse_spread(state: State, workload: WorkloadRecord, source: str, rows: Rows) -> Mask | None:
    """The rows whose domain has more of a workload's peers than the domain that it leaves.

    The workload must be out of the state. Nodes without the label are one domain, worse than any other.
    """
    nodes, worse = state.columns, None
    if source not in nodes.row_of:
        return None
    for key, counts, harmless in _kept_apart(state, workload):
        if counts:
            domains, (holders, numbers) = nodes.domains(key), nodes.counted(counts)
            peers = np.bincount(domains.of_row[holders], numbers, len(domains))
            own = domains.of_row[nodes.row_of[source]]
            crowded = peers > max(peers[own], harmless - 1)
            crowded[NO_DOMAIN] = own != NO_DOMAIN
            on_rows: Mask = crowded.take(domains.of_row[rows])
            worse = on_rows if worse is None else worse | on_rows
    return worse


def _kept_apart(state: State, workload: WorkloadRecord) -> Iterator[tuple[str, Mapping[str, int], int]]:
    """Each key that a workload would rather spread over, its peers by node, and how many may share a domain.

    Hard rules are left to the filters.
    """
    accounts, neighbours = state.accounts, state.accounts.neighbours
    if workload.service and not workload.spread:
        replicas = neighbours.service_tally(workload.service).staying
        share = (sum(replicas.values()) + 1) // _ENOUGH_NODES
        yield from ((key, replicas, share if key == NAME_KEY else 1) for key in spread_keys(state.policy))
    for spread in workload.spread:
        if spread.soft and is_among(spread.peers, tags_of(workload)):
            yield spread.topology_key, neighbours.tally(spread.peers).staying, 1
    for rule in workload.peer_affinity:
        if rule.apart and rule.weight:
            yield rule.topology_key, neighbours.tally(rule.peers).staying, 1
    if (group := workload.group) and group.policy == "soft-anti-affinity":
        holders = accounts.group_nodes.of(group.name)
        yield NAME_KEY, {node: accounts.of(node).staying.get(group.name, 0) for node in holders}, 1
