"""Measures a fleet before and after a plan, and groups the nodes that stay by what keeps them."""

from collections import Counter, defaultdict
from math import fsum
from statistics import median_low

from msgspec import UNSET, Struct, UnsetType

from dunnage.engine.model.amounts import charge, limits
from dunnage.engine.planners import Obstacles
from dunnage.engine.planners.consolidation import cause_in
from dunnage.engine.planners.prices import Prices, node_price, pool_price
from dunnage.engine.rules.mobility import why_pinned
from dunnage.engine.state import State
from dunnage_schemas.quantities import Resources
from dunnage_schemas.records import NodeRecord


class NodeUse(Struct, rename="camel"):
    name: str
    in_use: bool
    # The reserved share of whichever resource is fullest.
    use: float


class Figures(Struct, rename="camel"):
    """A fleet at one moment. The nodes that a pool is adding count as nodes, but have no use yet."""

    nodes: int
    nodes_in_use: int
    # The sum of the known prices. A pool's node is paid for until it is removed, and any other while in use.
    cost: float
    # How many of the nodes that are paid for have no price.
    unpriced: int
    # The reserved share of what the nodes in use offer.
    use: dict[str, float]
    # The free room of the nodes in use that are too full for a workload of the median size.
    stranded: Resources
    # How many nodes have more of each resource reserved than they offer.
    overloaded: dict[str, int]
    by_node: list[NodeUse]


class Cause(Struct):
    cause: str
    nodes: list[str]


class Estimate(Struct):
    """What would follow if consolidation were switched on after the plan."""

    after: Figures
    moves: int
    obstacles: list[Cause]


class Summary(Struct, rename="camel"):
    before: Figures
    after: Figures
    moves: int
    # Whether the policy consolidates.
    consolidate: bool
    # How many workloads are on nodes, daemons apart, and how many of those may move.
    workloads: int
    migratable: int
    # Why consolidation empties no further node. The commonest cause comes first.
    obstacles: list[Cause]
    with_consolidation: Estimate | UnsetType = UNSET


def count_workloads(state: State) -> tuple[int, int]:
    """How many workloads are on nodes, daemons apart, and how many of those may move."""
    placed = [workload for node in state.nodes for workload in state.residents(node)]
    return len(placed), sum(not why_pinned(workload) for workload in placed)


def _is_in_use(state: State, node: str) -> bool:
    account = state.accounts.of(node)
    return not account.empty or bool(account.standby)


def _median_size(state: State) -> dict[str, int]:
    sizes = [charge(workload) for workload in state.workloads.values() if not workload.daemon]
    resources = {resource for size in sizes for resource in size}
    return {resource: median_low(size.get(resource, 0) for size in sizes) for resource in resources}


def _staying(state: State) -> list[NodeRecord]:
    return [node for _, node in sorted(state.nodes.items()) if not node.removing]


def measure(state: State, prices: Prices) -> Figures:
    usual, by_node, paid = _median_size(state), [], []
    offered, reserved, stranded, overloaded = (Counter[str]() for _ in range(4))
    for node in _staying(state):
        limit, taken = limits(node), state.accounts.of(node.name).reserved
        shares = (taken.get(resource, 0) / amount for resource, amount in limit.items() if amount)
        by_node.append(NodeUse(node.name, _is_in_use(state, node.name), round(max(shares, default=0), 4)))
        if by_node[-1].in_use or node.pool in state.pools:
            paid.append(node_price(state, node, prices))
        if by_node[-1].in_use:
            free = {resource: max(amount - taken.get(resource, 0), 0) for resource, amount in limit.items()}
            offered.update(limit)
            reserved.update(taken)
            overloaded.update(state.overloaded_resources(node))
            if any(amount < usual.get(resource, 0) for resource, amount in free.items()):
                stranded.update(free)
    coming = [pool for pool in state.pools.values() for _ in (*pool.launches, *pool.unjoined)]
    paid += [pool_price(pool, prices) for pool in coming]
    purchases = map(state.reservations.__getitem__, state.reservations_by_purpose.of("purchase"))
    awaited = {purchase.party for purchase in purchases if not purchase.node}
    resources = sorted(reserved.keys() & +offered, key=lambda name: (name not in ("cpu", "memory"), name))
    return Figures(
        nodes=len(by_node) + len(coming),
        nodes_in_use=sum(node.in_use for node in by_node) + len(awaited),
        cost=round(fsum(filter(None, paid)), 9),
        unpriced=paid.count(None),
        use={resource: round(reserved[resource] / offered[resource], 4) for resource in resources},
        stranded=Resources({resource: stranded[resource] for resource in resources}),
        overloaded=dict(sorted(overloaded.items())),
        by_node=by_node,
    )


def by_cause(state: State, obstacles: Obstacles) -> list[Cause]:
    """Groups the nodes that are in use or paid for by why they stay. `obstacles` are the descheduler's."""
    nodes = defaultdict[str, list[str]](list)
    for node in _staying(state):
        if not _is_in_use(state, node.name):
            if node.pool in state.pools:
                nodes["it is empty, but its pool keeps it"].append(node.name)
        elif state.accounts.of(node.name).empty:
            nodes["it has room that is kept for failover"].append(node.name)
        elif cause := cause_in(obstacles.get(("node", node.name), "")):
            nodes[cause].append(node.name)
        else:
            nodes["it has a note of its own, or room that is reserved on it"].append(node.name)
    return sorted((Cause(*item) for item in nodes.items()), key=lambda each: (-len(each.nodes), each.cause))
