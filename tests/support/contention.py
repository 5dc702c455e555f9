"""What `spare-domains` weighs, in plain loops that count everything anew each time."""

from collections import defaultdict
from math import ceil

from dunnage.engine.model.shape import labels_of, satisfies, selects, terms_of
from tests.support.audit import charged, limit, occupants, recount, untolerated


def after(state, workload, node):
    """The share of the node's free room that confined workloads need, once it has taken this one."""
    everyone, selections = occupants(state.workloads, state.reservations), defaultdict(list)
    usable = [
        one for one in state.nodes.values() if one.ready and not (one.cordoned or one.drain or one.fault)
    ]
    for other in state.workloads.values():
        hard = tuple(rule for rule in other.node_affinity if not rule.weight)
        asked = frozenset(name for name, amount in charged(other).items() if amount)
        counts = not (other.ballast or other.blocked or (other.daemon if other.node else other.move))
        if asked and counts and not all(_allows(other, host) for host in usable):
            key = terms_of(other.selector), other.traits, other.forbidden_traits, hard, other.tolerations
            selections[key, asked].append(other)
    devices = {name for host in state.nodes.values() for name in host.devices}
    unused_devices = {name for name in devices if not charged(workload).get(name)}
    return sum(
        _pressure(members, asked, usable, everyone, charged(workload), node)
        for (_, asked), members in selections.items()
        if _takes(members[0], asked, node) and not asked & unused_devices
    )


def _allows(workload, node):
    return (
        selects(terms_of(workload.selector), labels_of(node))
        and all(satisfies(rule, node) for rule in workload.node_affinity if not rule.weight)
        and set(workload.traits) <= set(node.traits)
        and not set(workload.forbidden_traits) & set(node.traits)
    )


def _takes(workload, asked, node):
    barred = any(taint.effect != "PreferNoSchedule" for taint in untolerated(workload, node))
    return _allows(workload, node) and not barred and all(limit(node, name) for name in asked)


def _pressure(members, asked, usable, everyone, taken, judged):
    def free(node, name):
        return max(limit(node, name) - recount(everyone, node.name)[0][name], 0)

    def size_class(amount):
        return 2 ** (amount.bit_length() - 1)

    sizes, placed, waiting, growth = {}, {}, {}, 16
    for name in asked:
        limits = [limit(node, name) for node in usable]
        possible = [one for one in members if size_class(charged(one)[name]) <= max(limits)]
        if amounts := sorted(charged(one)[name] for one in possible):
            reaching = (one for n, one in enumerate(amounts) if 2 * sum(amounts[: n + 1]) >= sum(amounts))
            sizes[name] = size_class(next(reaching))
            placed[name] = sum(charged(one)[name] for one in possible if one.node)
            waiting[name] = sum(amounts) - placed[name]
            total = sum(free(node, name) for node in usable)
            growth = min(growth, total / max(sum(limits) - total, 1))
    roomy = [
        node
        for node in usable
        if _takes(members[0], asked, node) and all(free(node, name) >= size for name, size in sizes.items())
    ]
    ratios = [0]
    for name in sizes:
        need, rooms = waiting[name] + placed[name] * growth, [free(node, name) for node in roomy]
        ratios.append(need / max(sum(rooms) - taken.get(name, 0), 1))
        replicated = any(one.service for one in members)
        if replicated and judged in roomy and free(judged, name) < max(rooms) > sum(rooms) / 2:
            ratios.append(need / 2 / max(sum(rooms) - max(rooms) - taken.get(name, 0), 1))
    return ceil(min(max(ratios), 4) * 64) / 64
