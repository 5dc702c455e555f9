"""Checks the promises by recounting from the records alone, with none of the engine's arithmetic."""

from collections import Counter
from fractions import Fraction
from itertools import product
from math import ceil, floor

from tests.support import topology


def charged(workload):
    has = next(one for one in (workload.held, workload.reserved, workload.requests) if one is not None)
    divided = {
        name: ceil(amount / Fraction(str(workload.overcommit.get(name, 1)))) for name, amount in has.items()
    }
    return divided | {name: max(least, divided.get(name, 0)) for name, least in workload.min_charge.items()}


def limit(node, resource):
    if resource in node.devices:
        return node.devices[resource] * 1000
    return floor(node.capacity.get(resource, 0) * Fraction(str(node.overcommit.get(resource, 1))))


def tenants(workloads, node):
    """The workloads charged on a node, each with its devices there."""
    return [
        (one, one.devices if one.node == node else one.target_devices)
        for one in workloads
        if node in (one.node, one.target)
    ]


def recount(workloads, node):
    """What is reserved on a node, by resource and by device."""
    reserved, devices = Counter(), Counter()
    for workload, held in tenants(workloads, node):
        reserved.update(charged(workload))
        for resource, numbers in held.items():
            devices.update({(resource, number): min(charged(workload)[resource], 1000) for number in numbers})
    return +reserved, +devices


def assert_counters_equal_a_recount(state):
    workloads = list(state.workloads.values())
    used = {name for one in workloads for name in (one.node, one.target) if name}
    assert state.accounts.keys() == used
    for name in used:
        account = state.accounts[name]
        assert (account.reserved, account.devices) == recount(workloads, name)
        leaving = Counter()
        for one in workloads:
            if one.node == name and (one.migrating or one.ending or one.target):
                leaving.update(charged(one))
        assert account.migrating == +leaving
        assert all(amount > 0 for amount in (*account.unmet.values(), *account.members.values()))
    waiting = [one.name for one in workloads if one.node is None and one.state != "departed"]
    assert sorted(state.backlog.names()) == sorted(waiting)
    assert all(one.move for one in workloads if one.target or one.state == "departed")
    assert {move.id for move in state.active_moves()} == {one.move for one in workloads if one.move}


def broken_constraints(workload, node, others):
    """What forbids `workload` on `node`, beside `others` that are charged there, capacity aside."""
    labels = node.labels | {f"assignment/{group}": mark.assignment for group, mark in node.marks.items()}
    if workload.blocked:
        yield "blocked"
    unready = not (node.ready or (workload.tolerates_unready and workload.state != "running"))
    closed = node.removing if workload.daemon and workload.tolerates_cordon else node.drain
    if unready or closed or node.fault or (node.cordoned and not workload.tolerates_cordon):
        yield "readiness"
    for key, allowed in workload.selector.items():
        if labels.get(key) not in ([allowed] if isinstance(allowed, str) else allowed):
            yield "selectors"
    if set(workload.traits) - set(node.traits) or set(workload.forbidden_traits) & set(node.traits):
        yield "traits"
    if any(taint.effect != "PreferNoSchedule" for taint in untolerated(workload, node)):
        yield "taints"
    if group := workload.group:
        fellows = [one.group for one in others if one.group and one.group.name == group.name]
        if any(
            one.policy == "anti-affinity" and len(fellows) >= one.max_per_node for one in (group, *fellows)
        ):
            yield "groups"
    for port, taken in product(workload.ports, (port for one in others for port in one.ports)):
        if (port.number, port.protocol) == (taken.number, taken.protocol) and (
            len({port.address, taken.address} - {""}) < 2
        ):
            yield "ports"


def untolerated(workload, node):
    def tolerated(taint):
        return any(
            (not one.key or one.key == taint.key)
            and (one.operator == "Exists" or one.value == taint.value)
            and (not one.effect or one.effect == taint.effect)
            for one in workload.tolerations
        )

    return [taint for taint in node.taints if not tolerated(taint)]


def assert_no_double_booking(facts):
    """Fold a log in plain dicts, and check each placement, grant and move against the revision before it."""
    nodes, workloads = {}, {}
    for fact in facts:
        before = workloads.get(getattr(fact, "workload", None))
        for table, changed in ((nodes, fact.changes.nodes), (workloads, fact.changes.workloads)):
            for key, record in changed.items():
                table.pop(key) if record is None else table.update({key: record})
        if fact.TYPE == "pool.resized":
            assert all(one.daemon for name in fact.remove for one, _ in tenants(workloads.values(), name))
        if fact.TYPE not in ("workload.placed", "workload.granted", "move.planned"):
            continue
        workload = workloads[fact.workload]
        node = nodes[fact.to if fact.TYPE == "move.planned" else fact.node]
        reserved, devices = recount(workloads.values(), node.name)
        had = charged(before) if fact.TYPE == "workload.granted" else {}
        if had and not workload.ballast:
            reserved -= recount([other for other in workloads.values() if other.ballast], node.name)[0]
        for resource, amount in charged(workload).items():
            assert amount <= had.get(resource, 0) or reserved[resource] <= limit(node, resource), fact
        if fact.TYPE != "workload.granted":
            assert before.target is None or before.node is None, "only a successor has room waiting"
            assert (before.node is None) == (fact.TYPE == "workload.placed")
            for resource in node.devices.keys() & workload.requests.keys():
                numbers = fact.devices.get(resource, ())
                assert len(numbers) == ceil(charged(workload)[resource] / 1000), fact
                assert all(
                    one < node.devices[resource] and devices[resource, one] <= 1000 for one in numbers
                ), fact
            others = [one for one, _ in tenants(workloads.values(), node.name) if one is not workload]
            assert not list(broken_constraints(workload, node, others)), fact
            everyone_else = [one for one in workloads.values() if one is not workload]
            assert not list(topology.broken(workload, node, nodes, everyone_else)), fact
