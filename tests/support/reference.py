"""The pipeline as the manual describes it, in plain loops with no caches and no NumPy."""

from collections import Counter
from fractions import Fraction
from math import ceil, floor

from tests.support import contention, fragmentation, topology
from tests.support.audit import broken_constraints, charged, limit, occupants, recount, tenants, untolerated


def rank(state, workload):
    """How many nodes each filter removes, and the score of each node that is left."""
    everyone = occupants(state.workloads, state.reservations)
    removed, scores, profiles = Counter(), {}, fragmentation.profiles(list(state.workloads.values()))
    for node in state.nodes.values():
        if refusal := _refusal(state, workload, node, everyone):
            removed[refusal] += 1
        else:
            scores[node.name] = _score(state, workload, node, everyone, profiles)
    return removed, _with_replicas_spread(state, workload, everyone, scores)


def _with_replicas_spread(state, workload, everyone, scores):
    if not (workload.service and scores) or workload.spread:
        return scores
    replicas = [one for one in everyone if one.service == workload.service]
    if not any(_staying(replicas, one.node) for one in replicas if one.node):
        return scores
    on_node = {name: len(_staying(replicas, name)) for name in state.nodes}
    zones = {name: node.labels.get("zone") for name, node in state.nodes.items()}
    levels = {
        name: sum(count for other, count in on_node.items() if zones[other] == zones[name])
        * (max(on_node.values()) + 1)
        + on_node[name]
        for name in scores
    }
    least = min(levels[name] for name in scores if round(max(scores.values()) - scores[name], 9) < 4)
    return {name: score + 4 * (1 - max(levels[name] - least, 0)) for name, score in scores.items()}


def _staying(everyone, node):
    return [one for one in everyone if one.node == node and not (one.migrating or one.ending)]


def _fellows(workload, others):
    return [one for one in others if one.group and workload.group and one.group.name == workload.group.name]


def _refusal(state, workload, node, everyone):
    broken = list(broken_constraints(workload, node, [one for one, _ in tenants(everyone, node.name)]))
    if broken and broken[0] != "ports":
        return broken[0]
    started = any(one.node for one in _fellows(workload, everyone))
    if (
        started
        and workload.group.policy == "affinity"
        and not _fellows(workload, _staying(everyone, node.name))
    ):
        return "groups"
    for name in (*broken, *topology.broken(workload, node, state.nodes, everyone)):
        return name
    return None if _has_room(workload, node, everyone) else "capacity"


def _has_room(workload, node, everyone):
    reserved, devices = recount(everyone, node.name)
    for resource, amount in charged(workload).items():
        if amount and reserved[resource] + amount > limit(node, resource):
            return False
        if amount and resource in node.devices:
            roomy = [
                n for n in range(node.devices[resource]) if devices[resource, n] + min(amount, 1000) <= 1000
            ]
            if len(roomy) < ceil(amount / 1000):
                return False
    return True


def _unused_devices(workload, node, everyone):
    """The kinds of which the node has a free device, and that the workload does not use."""
    _, devices = recount(everyone, node.name)
    return [
        name
        for name, count in node.devices.items()
        if not charged(workload).get(name) and any(devices[name, n] < 1000 for n in range(count))
    ]


def _has_other_room(state, workload, everyone):
    return any(
        _has_room(workload, node, everyone) and not _unused_devices(workload, node, everyone)
        for node in state.nodes.values()
        if node.ready and not (node.cordoned or node.drain or node.fault)
    )


def _score(state, workload, node, everyone, profiles):
    wants = {resource: amount for resource, amount in charged(workload).items() if amount}
    reserved, _ = recount(everyone, node.name)

    def use(resource):
        return (reserved[resource] + wants.get(resource, 0)) / max(limit(node, resource), 1)

    def peak(resource):
        curve = 0.5 + 0.5 * use(resource) / 0.8 if use(resource) < 0.8 else max(0, (1 - use(resource)) / 0.2)
        return curve * limit(node, resource) / largest[resource]

    def share_left(device, resource):
        owed = limit(node, resource) * (1 - Fraction(reserved[device], limit(node, device)))
        return (limit(node, resource) - reserved[resource] - wants[resource]) / owed if owed > 0 else 1

    def above_watermark(resource):
        load = 0
        for one in _staying(everyone, node.name):
            wish = ceil(one.requests.get(resource, 0) / Fraction(str(one.overcommit.get(resource, 1))))
            load += max(charged(one).get(resource, 0), wish)
        return load + wants[resource] > floor(limit(node, resource) * Fraction(str(state.policy.watermark)))

    largest = {name: max(limit(one, name) for one in state.nodes.values()) for name in ("cpu", "memory")}
    mean = sum(map(use, wants)) / len(wants) if wants else None
    spread = workload.service or workload.spread or workload.peer_affinity or workload.group
    population = sum(not (one.daemon and one.node == node.name) for one, _ in tenants(everyone, node.name))
    weightless = 1 / population if spread and population and not wants else 0
    score = {
        "pack": fragmentation.score(profiles, workload, node, everyone) + 0.01 * (mean or 0) + weightless,
        "spread": 0 if mean is None else 1 - mean,
        "peak": min(peak(name) for name in largest if largest[name]),
    }[state.policy.pipeline]
    left = [
        min([1, *(share_left(name, resource) for resource in ("cpu", "memory") if resource in wants)])
        for name in _unused_devices(workload, node, everyone)
    ]
    if left and (spread or not any(profiles) or _has_other_room(state, workload, everyone)):
        score -= 1.5 * (100 if min(left) < 0.5 else 5 if min(left) < 1 else 1)
    elif left:
        score -= 1.5
    score += 2 * (0.5 / max(contention.after(state, workload, node), 0.5) - 1)
    score -= max(({"Avoid": 3, "Deny": 75}.get(mark.pack_left, 0) for mark in node.marks.values()), default=0)
    if workload.group:
        sign = {"soft-affinity": 6, "soft-anti-affinity": -6}.get(workload.group.policy, 0)
        score += sign * len(_fellows(workload, _staying(everyone, node.name)))
    score += 6 * topology.preference(workload, node, state.nodes, everyone)
    score += 9 * bool(workload.node_affinity and node.labels.get("zone") == "b")
    score -= 0 if node.ready else 500
    score -= 12 * len(untolerated(workload, node))
    movable = workload.migratable or any(one.migratable for one, _ in tenants(everyone, node.name))
    if (
        movable
        and state.policy.watermark is not None
        and any(above_watermark(name) for name in wants if name in node.capacity)
    ):
        score -= 24
    return score
