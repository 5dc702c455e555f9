"""The built-in preferences."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Annotated

import numpy as np
from msgspec import Meta

from dunnage.engine.model.shape import Shape, untolerated
from dunnage.engine.scoring.columns import Columns
from dunnage.engine.scoring.contention import Contention
from dunnage.engine.scoring.node_rows import EVERY_ROW, Mask, Rows, Scores
from dunnage.engine.scoring.steps import Weigher
from dunnage.engine.scoring.steps.filters import gaps, satisfying
from dunnage_schemas.base import Share
from dunnage_schemas.records import NodeRecord

Weights = dict[str, Annotated[float, Meta(ge=0, le=1e18)]]

_PACK_PENALTY = {None: 0, "Use": 0, "Avoid": 1, "Deny": 25}
# The scores of `spare-devices`, and the shares left to the devices at which each gives way to the next.
_DEVICE_SCORES = np.array([-100.0, -5.0, -1.0, 0.0])
_DEVICE_STEPS = np.array([0.5, 1.0, np.inf])
# A domain has ample room while the workloads that select it need no more than this share.
_AMPLE = 0.5


def weighted_mean(terms: list[tuple[Scores, Scores]]) -> Scores | None:
    """The mean of pairs of scores and weights, row by row. It is zero where no term has any weight."""
    if not terms:
        return None
    scores, weights = np.array(terms).swapaxes(0, 1)
    total = weights.sum(0)
    mean: Scores = (scores * weights).sum(0) / np.where(total > 0, total, 1)
    return mean


def _use_after(nodes: Columns, shape: Shape, resource: str, rows: Rows) -> Scores:
    column = nodes.resource(resource)
    use: Scores = (column.reserved[rows] + shape.charge.get(resource, 0)) / np.maximum(column.limit[rows], 1)
    return use


def _mean_use(nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
    uses = [_use_after(nodes, shape, name, rows) for name, amount in shape.charge.items() if amount]
    return sum(uses[1:], uses[0]) / len(uses) if uses else None


class Fullness(Weigher, frozen=True):
    """The mean use, after placing, of the resources that the workload asks for, or of those in `weights`."""

    name = "fullness"
    cached_by = "size"
    weights: Weights = {}

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        if not self.weights:
            return _mean_use(nodes, shape, rows)
        terms = []
        for name, weight in self.weights.items():
            offered = nodes.resource(name).limit[rows] > 0
            terms.append((_use_after(nodes, shape, name, rows), weight * offered))
        return weighted_mean(terms)


class Emptiness(Weigher, frozen=True):
    """One minus the fullness."""

    name = "emptiness"
    cached_by = "size"

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        use = _mean_use(nodes, shape, rows)
        return None if use is None else 1 - use


class Weightless(Weigher, frozen=True):
    """1 over the number of workloads on a node that is in use, for a replica that asks for next to nothing.

    Packing gains nothing from one that takes no CPU, memory or device. They would all gather on one node,
    overload it unseen, and be lost with it.
    """

    name = "weightless"
    cached_by = "size"

    def context(self, nodes: Columns, shape: Shape) -> Hashable:
        return shape.is_spread and not any(map(shape.charge.get, ("cpu", "memory", *nodes.device_resources)))

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        if not self.context(nodes, shape):
            return None
        population = nodes.population[rows]
        scores: Scores = (population > 0) / np.maximum(population, 1)
        return scores


class Peak(Weigher, frozen=True):
    """Best at `scorePeak` use and on the largest node; the lower of the scores for CPU and memory."""

    name = "peak"
    cached_by = "size"
    min_usage_score: Share = 0.5
    score_peak: Annotated[float, Meta(gt=0, lt=1)] = 0.8
    max_usage_score: Share = 0.0

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        curve = [0, self.score_peak, 1], [self.min_usage_score, 1, self.max_usage_score]
        lowest: Scores | None = None
        for resource, largest in self._largest(nodes):
            limit = nodes.resource(resource).limit[rows]
            score = np.interp(_use_after(nodes, shape, resource, rows), *curve) * (limit / largest)
            lowest = score if lowest is None else np.minimum(lowest, score)
        return lowest

    def context(self, nodes: Columns, shape: Shape) -> Hashable:
        return self._largest(nodes)

    @staticmethod
    def _largest(nodes: Columns) -> tuple[tuple[str, int], ...]:
        sizes = ((name, int(nodes.resource(name).limit.max(initial=0))) for name in ("cpu", "memory"))
        return nodes.derived("largest", lambda: tuple((name, size) for name, size in sizes if size))


class SpareDevices(Weigher, frozen=True):
    """Keeps a workload off the nodes with free devices that it does not use.

    It scores -1 there, -5 where it takes CPU or memory that the devices are owed, which outweighs the
    spreading of replicas, and -100 where it leaves them less than half of that. Once `fragmentation` knows
    what the devices' users really need, it chooses among such nodes for a workload that nothing spreads and
    that has room on no other. All of them then score -1.
    """

    name = "spare-devices"
    cached_by = "size"

    def context(self, nodes: Columns, shape: Shape) -> Hashable:
        return bool(nodes.device_resources) and (
            shape.is_spread
            or not nodes.accounts.profiles.current().of_devices
            or _has_other_room(nodes, shape)
        )

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        if (left := _left_to_devices(nodes, shape, rows)) is None:
            return None
        if self.context(nodes, shape):
            return _DEVICE_SCORES.take(_DEVICE_STEPS.searchsorted(left, "right"))
        return (left < np.inf) * -1.0


def _has_other_room(nodes: Columns, shape: Shape) -> bool:
    """Whether there are devices that a workload does not use, and it has room where none of them is free."""
    if not (unused := [device for device in nodes.device_resources if not shape.charge.get(device)]):
        return False
    # A row that had the room when it was last looked for still has it, unless that row has changed.
    found = nodes.kept(("other room", shape.charge, shape.alone), lambda: [-1, -1])
    is_plain = not (nodes.sets_aside or shape.shared)
    if is_plain and found[0] >= 0 and nodes.row_generations.item(found[0]) == found[1]:
        return True
    others = nodes.open
    for device in unused:
        others = others & (nodes.resource(device).widest <= 0)
    rows = np.flatnonzero(others)
    rows = rows[gaps(nodes, shape, rows) == 0]
    if is_plain and len(rows):
        row = rows.item(nodes.population[rows].argmin())
        found[:] = row, nodes.row_generations.item(row)
    return bool(len(rows))


def crowds_devices(nodes: Columns, shape: Shape, rows: Rows) -> Mask | None:
    """The rows where the workload would take CPU or memory that is owed to devices it leaves free."""
    left = _left_to_devices(nodes, shape, rows)
    return None if left is None else left < 1


def _left_to_devices(nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
    """How much of what they are owed the workload would leave to the free devices that it does not use.

    Each is owed its even share of the node's CPU and memory. The result is 1 where all of that is left, and
    infinite where there is no such device. It is None if there is none on any of the rows.
    """
    least: Scores | None = None
    for device in nodes.device_resources:
        devices = nodes.resource(device)
        if shape.charge.get(device) or not np.count_nonzero(widest := devices.widest[rows]):
            continue
        left = np.where(widest > 0, 1.0, np.inf)
        total, idle = devices.limit[rows] * 1.0, (devices.limit[rows] - devices.reserved[rows]) * 1.0
        for name in filter(shape.charge.get, ("cpu", "memory")):
            column = nodes.resource(name)
            free = column.limit[rows] - column.reserved[rows] - shape.charge[name]
            owed = idle * column.limit[rows]
            np.minimum(left, free * total / np.maximum(owed, 1), out=left, where=owed > 0)
        least = left if least is None else np.minimum(least, left)
    return least


class SpareDomains(Weigher, frozen=True):
    """Keeps room on the nodes that other workloads are confined to.

    It scores 0 while they need at most half of the free room there, -0.5 where they need all of it, and
    toward -1 beyond that.
    """

    name = "spare-domains"

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        needed = nodes.derived("contention", lambda: Contention(nodes)).after(shape.charge, _AMPLE, rows)
        return None if needed is None else _AMPLE / np.maximum(needed, _AMPLE) - 1


def above_watermark(nodes: Columns, shape: Shape, rows: Rows) -> Mask | None:
    """The rows on which the workload would take a resource that it asks for above the watermark."""
    above: Mask | None = None
    if nodes.policy.watermark is not None:
        for name, amount in shape.charge.items():
            if amount:
                column = nodes.resource(name)
                over = column.load[rows] + amount > column.watermark[rows]
                above = over if above is None else above | over
    return above


class Watermark(Weigher, frozen=True):
    """-1 where placing would call for a move: above the watermark, with something there that can move."""

    name = "watermark"
    cached_by = "size"

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        above = above_watermark(nodes, shape, rows)
        return None if above is None else (above & (shape.migratable | (nodes.movable[rows] > 0))) * -1.0


class SoftGroups(Weigher, frozen=True):
    """+1 for each member of a soft-affinity group on the node, -1 for each of a soft-anti-affinity group."""

    name = "soft-groups"
    cached_by = "group"

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        group = shape.group
        if group is None or not group.policy.startswith("soft-"):
            return None
        members = nodes.of_group(group.name, lambda account: account.staying.get(group.name, 0), rows)
        return members * (1.0 if group.policy == "soft-affinity" else -1.0)


class SoftNodeAffinity(Weigher, frozen=True):
    """The share, by weight, of the workload's preferred node rules that the node satisfies."""

    name = "soft-node-affinity"

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        if not (total := shape.node_affinity and sum(rule.weight for rule in shape.node_affinity)):
            return None
        parts = [satisfying(nodes, rule, rows) * (rule.weight / total) for rule in shape.node_affinity]
        return sum(parts[1:], parts[0])


class SoftTaints(Weigher, frozen=True):
    """-1 for each PreferNoSchedule taint that is not tolerated."""

    name = "soft-taints"

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        def count(node: NodeRecord) -> int:
            return sum(taint.effect == "PreferNoSchedule" for taint in untolerated(shape.tolerations, node))

        return _penalties(nodes, ("soft-taints", shape.tolerations), count, rows)


def _penalties(
    nodes: Columns, key: Hashable, count: Callable[[NodeRecord], int], rows: Rows
) -> Scores | None:
    if not nodes.derived(("any", key), lambda: nodes.of_nodes(key, count, EVERY_ROW).any()):
        return None
    return nodes.of_nodes(key, count, rows) * -1.0


class PackLeft(Weigher, frozen=True):
    """-1 for Avoid and -25 for Deny, which makes a Deny node the last resort."""

    name = "pack-left"

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        return _penalties(nodes, "pack-left", pack_penalty, rows)


def pack_penalty(node: NodeRecord) -> int:
    return max((_PACK_PENALTY[mark.pack_left] for mark in node.marks.values()), default=0)


class Maintained(Weigher, frozen=True):
    """-1 where the node waits for its turn in a maintenance, since the workload would have to leave again."""

    name = "maintenance"

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        return nodes.due[rows] * -1.0 if nodes.due_nodes else None


class ReadyNodes(Weigher, frozen=True):
    """-1 where the node is not ready, for a workload that tolerates that."""

    name = "ready-nodes"

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        if not shape.tolerates_unready:
            return None
        return _penalties(nodes, "unready", lambda node: not node.ready, rows)


# At the usual multiplier it outweighs packing and an Avoid state, but not spread or soft rules.
_SUSPICION = 0.0035


class Failures(Weigher, frozen=True):
    """-1 for each of the workload's recent placements that failed on the node.

    A node that has rejected several owners is likely to reject others, so it loses a little for everyone.
    """

    name = "failures"

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        suspect = _penalties(nodes, "rejecting", lambda node: len(node.rejections) > 1, rows)
        if not shape.failed_on:
            return None if suspect is None else suspect * _SUSPICION
        failures = 0 - nodes.by_row(Counter(shape.failed_on))[rows]
        return failures if suspect is None else failures + suspect * _SUSPICION


BUILT_IN: tuple[type[Weigher], ...] = (
    Fullness,
    Emptiness,
    Weightless,
    Peak,
    SpareDevices,
    SpareDomains,
    Watermark,
    SoftGroups,
    SoftNodeAffinity,
    SoftTaints,
    PackLeft,
    Maintained,
    ReadyNodes,
    Failures,
)
