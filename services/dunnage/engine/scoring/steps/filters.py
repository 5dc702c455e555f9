"""The hard constraints that concern one node at a time."""

from collections.abc import Hashable, Iterable, Iterator
from functools import partial

import numpy as np

from dunnage.engine.model.shape import Shape, Terms, has_traits, labels_of, satisfies, selects, untolerated
from dunnage.engine.scoring.columns import Columns
from dunnage.engine.scoring.node_rows import EVERY_ROW, Ints, Mask, Rows, Scores
from dunnage.engine.scoring.slot_room import slot_room, usable
from dunnage.engine.scoring.steps import Filter, QuickFilter
from dunnage.engine.usage.accounts import Account
from dunnage.engine.usage.devices import devices_needed
from dunnage_schemas.constraints import FLEET_KEY, NAME_KEY, NodeRule, Port
from dunnage_schemas.model import Group, Taint
from dunnage_schemas.quantities import MAX_AMOUNT, WHOLE, Resources
from dunnage_schemas.records import NodeRecord

Causes = Iterable[tuple[str, Mask | None]]

# A label's column costs a pass over the fleet, so a rule on more labels than this is tested node by node.
_FEW_KEYS = 16


class Blocked(QuickFilter, frozen=True):
    name = "blocked"

    def passes(self, nodes: Columns, shape: Shape, rows: Rows) -> Mask | None:
        return None if shape.blocked is None else ~nodes.present[rows]

    def causes(self, nodes: Columns, shape: Shape, rows: Rows) -> Causes:
        return [(f"ruled out, since {shape.blocked}", None)]


class Readiness(QuickFilter, frozen=True):
    """A daemon that tolerates a cordon also starts on a draining node, whose workloads still need it."""

    name = "readiness"

    def passes(self, nodes: Columns, shape: Shape, rows: Rows) -> Mask:
        if not (shape.tolerates_cordon or shape.tolerates_unready):
            return nodes.open[rows]
        passed = nodes.present[rows]
        for _, hit in self.causes(nodes, shape, rows):
            passed = passed & ~hit
        return passed

    def causes(self, nodes: Columns, shape: Shape, rows: Rows) -> Iterator[tuple[str, Mask]]:
        if not shape.tolerates_unready:
            yield "not ready", nodes.where("unready", lambda node: not node.ready, rows)
        if not shape.tolerates_cordon:
            yield "cordoned", nodes.where("cordoned", lambda node: node.cordoned, rows)
        if shape.daemon and shape.tolerates_cordon:
            yield "being removed", nodes.where("removing", lambda node: node.removing, rows)
        else:
            yield "being drained", nodes.drained(rows)
        yield "with something that could not be read", nodes.where("faulty", lambda n: bool(n.fault), rows)


class Selectors(QuickFilter, frozen=True):
    name = "selectors"

    def passes(self, nodes: Columns, shape: Shape, rows: Rows) -> Mask | None:
        return selected(nodes, shape.selector, rows) if shape.selector else None

    def causes(self, nodes: Columns, shape: Shape, rows: Rows) -> Causes:
        test = _selected_by_node if len(shape.selector) > _FEW_KEYS else selected
        for key, allowed in shape.selector:
            yield f"without the label {key}={'|'.join(allowed)}", ~test(nodes, ((key, allowed),), rows)


def selected(nodes: Columns, terms: Terms, rows: Rows) -> Mask:
    def derive() -> Mask:
        return _all(nodes, (nodes.domains(key).having(allowed) for key, allowed in terms))

    # The domains also have the keys that stand for no label, which a selector does not see.
    if len(terms) > _FEW_KEYS or any(key in (NAME_KEY, FLEET_KEY) for key, _ in terms):
        return _selected_by_node(nodes, terms, rows)
    return nodes.derived(("selector", terms), derive)[rows]


def _selected_by_node(nodes: Columns, terms: Terms, rows: Rows) -> Mask:
    return nodes.where(("selector", terms), lambda node: selects(terms, labels_of(node)), rows)


class NodeAffinity(QuickFilter, frozen=True):
    name = "node-affinity"

    def passes(self, nodes: Columns, shape: Shape, rows: Rows) -> Mask | None:
        rules = shape.node_affinity
        return every(satisfying(nodes, rule, rows) for rule in rules if not rule.weight) if rules else None

    def causes(self, nodes: Columns, shape: Shape, rows: Rows) -> Causes:
        outside: dict[str | None, Mask] = {}
        for rule in shape.node_affinity:
            if not rule.weight:
                refused = ~satisfying(nodes, rule, rows)
                outside[rule.imposed_by] = outside.get(rule.imposed_by, False) | refused
        for source, hit in outside.items():
            yield f"out of reach of {source}" if source else "outside its node affinity", hit


def satisfying(nodes: Columns, rule: NodeRule, rows: Rows) -> Mask:
    def derive() -> Mask:
        satisfied = np.zeros(len(nodes), np.bool_)
        for term in rule.any_of:
            satisfied |= _all(nodes, (nodes.domains(test.key).meeting(test) for test in term))
        return satisfied

    if len({test.key for term in rule.any_of for test in term}) > _FEW_KEYS:
        return nodes.where(("rule", rule.any_of), partial(satisfies, rule), rows)
    return nodes.derived(("rule", rule.any_of), derive)[rows]


def _all(nodes: Columns, masks: Iterable[Mask | None]) -> Mask:
    common = every(masks)
    return np.ones(len(nodes), np.bool_) if common is None else common


def every(masks: Iterable[Mask | None]) -> Mask | None:
    """The rows that are in all of the masks. Here and in the result, None stands for all rows."""
    common: Mask | None = None
    for mask in masks:
        if mask is not None:
            common = mask if common is None else common & mask
    return common


class Traits(QuickFilter, frozen=True):
    name = "traits"

    def passes(self, nodes: Columns, shape: Shape, rows: Rows) -> Mask | None:
        if not shape.traits and not shape.forbidden_traits:
            return None
        return _with_traits(nodes, shape.traits, shape.forbidden_traits, rows)

    def causes(self, nodes: Columns, shape: Shape, rows: Rows) -> Causes:
        for trait in shape.traits:
            yield f"without the trait {trait}", ~_with_traits(nodes, (trait,), (), rows)
        for trait in shape.forbidden_traits:
            yield f"with the forbidden trait {trait}", _with_traits(nodes, (trait,), (), rows)


def _with_traits(nodes: Columns, required: tuple[str, ...], forbidden: tuple[str, ...], rows: Rows) -> Mask:
    return nodes.where(("traits", required, forbidden), partial(has_traits, required, forbidden), rows)


def confined(nodes: Columns, shape: Shape) -> Mask:
    """The rows that a shape's selector, traits and hard node rules leave it."""
    masks = (step.passes(nodes, shape, EVERY_ROW) for step in (Selectors(), NodeAffinity(), Traits()))
    return _all(nodes, masks)


class Taints(QuickFilter, frozen=True):
    name = "taints"

    def passes(self, nodes: Columns, shape: Shape, rows: Rows) -> Mask:
        return nodes.where(("taints", shape.tolerations), lambda node: not blocking_taints(shape, node), rows)

    def causes(self, nodes: Columns, shape: Shape, rows: Rows) -> Causes:
        records = (nodes.nodes[row] for row in nodes.numbers(rows).tolist())
        keys = np.array([blocking_taints(shape, node)[0].key for node in records if node], object)
        distinct = sorted(set(keys))
        if len(distinct) > 3:
            return [("with taints that are not tolerated", None)]
        return [(f"with the taint {key}", keys == key) for key in distinct]


def blocking_taints(shape: Shape, node: NodeRecord) -> list[Taint]:
    return [taint for taint in untolerated(shape.tolerations, node) if taint.effect != "PreferNoSchedule"]


class Groups(Filter, frozen=True):
    """Affinity needs a member that is staying; anti-affinity counts every member that is or will be there."""

    name = "groups"
    cached_by = "group"

    def passes(self, nodes: Columns, shape: Shape, rows: Rows) -> Mask | None:
        group = shape.group
        if group is None or not self.context(nodes, shape):
            return None
        least = 1 if group.policy == "affinity" else 0
        return nodes.of_group(group.name, lambda account: _admits(account, group), rows) >= least

    def context(self, nodes: Columns, shape: Shape) -> Hashable:
        return shape.group is not None and shape.group.name in nodes.accounts.group_nodes

    def causes(self, nodes: Columns, shape: Shape, rows: Rows) -> Causes:
        assert shape.group is not None
        if shape.group.policy == "affinity":
            return [(f"away from the affinity group {shape.group.name}", None)]
        return [(f"at the limit of the anti-affinity group {shape.group.name}", None)]


def member_limit(account: Account, group: Group) -> int | None:
    """The strictest anti-affinity limit that a workload or a member on a node states."""
    stated = (other for other in (group, *account.members) if other.name == group.name)
    return min((other.max_per_node for other in stated if other.policy == "anti-affinity"), default=None)


def _admits(account: Account, group: Group) -> int:
    """-1 if the node is at a limit; otherwise how many members are staying on it."""
    limit = member_limit(account, group)
    if limit is not None and account.member_count(group.name) >= limit:
        return -1
    return account.staying.get(group.name, 0)


class Ports(QuickFilter, frozen=True):
    name = "ports"

    def passes(self, nodes: Columns, shape: Shape, rows: Rows) -> Mask | None:
        return every(~_taken(nodes, port, rows) for port in shape.ports) if shape.ports else None

    def causes(self, nodes: Columns, shape: Shape, rows: Rows) -> Causes:
        for port in shape.ports:
            yield f"with the port {port.number}/{port.protocol} taken", _taken(nodes, port, rows)


def _taken(nodes: Columns, port: Port, rows: Rows) -> Mask:
    users = nodes.accounts.neighbours.ports.get((port.number, port.protocol), {})
    clashing = (node for node, address in users if not address or port.address in ("", address))
    return nodes.named(clashing)[rows]


class MaxRequest(QuickFilter, frozen=True):
    name = "max-request"

    def passes(self, nodes: Columns, shape: Shape, rows: Rows) -> Mask | None:
        if not nodes.capped_resources:
            return None
        capped = (name for name in nodes.capped_resources if name in shape.charge)
        return every(nodes.resource(name).max_request[rows] >= shape.charge[name] for name in capped)

    def causes(self, nodes: Columns, shape: Shape, rows: Rows) -> Causes:
        for name, amount in shape.charge.items():
            too_small = nodes.resource(name).max_request[rows] < amount
            yield f"too small for so much {name} in one piece", too_small


class Capacity(Filter, frozen=True):
    name = "capacity"
    cached_by = "size"

    def passes(self, nodes: Columns, shape: Shape, rows: Rows) -> Mask | None:
        return every(short <= 0 for short in _shortfalls(nodes, shape, rows).values())

    def context(self, nodes: Columns, shape: Shape) -> Hashable:
        """A part that no node has yet counts like the rest of the charge."""
        parts = shape.shared and tuple(part for part in shape.shared if part in nodes.accounts.part_nodes)
        return (parts, usable(nodes, shape)) if nodes.sets_aside else parts

    def causes(self, nodes: Columns, shape: Shape, rows: Rows) -> Causes:
        shortfalls, aside = _shortfalls(nodes, shape, rows), ~nodes.present[rows]
        if nodes.sets_aside:
            failover = _all_of(
                short <= 0 for short in _shortfalls(nodes, shape._replace(urgent=True), rows).values()
            )
            aside = _all_of(
                short <= nodes.resource(name).set_aside[rows] for name, short in shortfalls.items()
            )
            yield "full but for failover room", failover
            yield "full but for reserved slots", aside & ~failover
        for name, short in shortfalls.items():
            offered = nodes.resource(name).limit[rows] > 0
            yield f"short of {name}", offered & (short > 0) & ~aside
            yield f"without any {name}", ~offered & (short > 0)


def lacking(nodes: Columns, shape: Shape, row: int) -> Resources:
    shortfalls = _shortfalls(nodes, shape, np.array([row])).items()
    return Resources({name: min(short.item(), MAX_AMOUNT) for name, short in shortfalls if short.item() > 0})


def gaps(nodes: Columns, shape: Shape, rows: Rows) -> Scores:
    """The shares of its requests that each row lacks, summed. It is zero exactly where the shape fits."""
    shortfalls = _shortfalls(nodes, shape, rows)
    total = np.zeros(len(nodes.present[rows]))
    for name, short in shortfalls.items():
        total += np.maximum(short, 0) / shape.charge[name]
        # A node with none of a resource is further off than any that has some.
        if (without := nodes.derived(("without", name), partial(_without, nodes, name))) is not None:
            total += (without[rows] & (short > 0)) * len(shortfalls)
    return total


def _without(nodes: Columns, resource: str) -> Mask | None:
    without = nodes.present & (nodes.resource(resource).limit == 0)
    return without if without.any() else None


def _shortfalls(nodes: Columns, shape: Shape, rows: Rows) -> dict[str, Ints]:
    """How much more of each requested resource a row would need. Zero or less means that it fits."""
    shortfalls, sets_aside = {}, nodes.sets_aside and not shape.alone
    own = slot_room(nodes, shape, rows) if sets_aside else {}
    for name, amount in shape.charge.items():
        if not amount:
            continue
        column = nodes.resource(name)
        short = (0 if shape.alone else column.reserved[rows]) - column.limit[rows] + amount
        opened = own.get(name, 0) + (column.standby[rows] if shape.urgent else 0) if sets_aside else 0
        if sets_aside:
            short -= opened
        if name in nodes.device_resources and not shape.alone:
            on_devices = _short_on_devices(nodes, name, amount, rows, opened if sets_aside else None)
            short = np.where(column.devices[rows] > 0, np.maximum(short, on_devices), short)
        shortfalls[name] = short
    if shape.shared and not shape.alone:
        for name, there in _already_there(nodes, shape, rows).items():
            # A workload that adds nothing is let onto a node that is over its limit.
            shortfalls[name] = np.where(there < shape.charge[name], shortfalls[name] - there, 0)
    return shortfalls


def _short_on_devices(
    nodes: Columns, resource: str, amount: int, rows: Rows, opened: Ints | int | None
) -> Ints:
    """Room that is set aside keeps whole devices, but for what is `opened` to this workload."""
    column = nodes.resource(resource)
    unused, widest = column.unused[rows], column.widest[rows]
    if opened is not None:
        unused = unused + (opened - column.set_aside[rows]) // WHOLE
        partly_used = nodes.device_gaps[resource][:, rows].max(axis=0, initial=0)
        widest = np.where(unused > 0, widest, partly_used)
    return amount - widest if amount < WHOLE else (devices_needed(amount) - unused) * WHOLE


def _all_of(masks: Iterable[Mask]) -> Mask:
    common: Mask = np.logical_and.reduce(list(masks))
    return common


def _already_there(nodes: Columns, shape: Shape, rows: Rows) -> dict[str, Ints]:
    """How much of each resource a row is charged already for the parts that a workload shares."""
    there: dict[str, Ints] = {}
    for part in shape.shared:
        if holders := nodes.accounts.part_nodes.of(part):
            having = np.asarray(nodes.named(holders)[rows], np.int64)
            there |= {
                name: there.get(name, 0) + having * amount for name, amount in part[1].items() if amount
            }
    return there
