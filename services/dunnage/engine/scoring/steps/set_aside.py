"""The steps that concern room which is set aside. The capacity filter sees to its amounts."""

from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from dunnage.engine.model.shape import Shape
from dunnage.engine.scoring import slot_room
from dunnage.engine.scoring.columns import Columns
from dunnage.engine.scoring.domains import NO_DOMAIN
from dunnage.engine.scoring.node_rows import Mask, Rows, Scores
from dunnage.engine.scoring.steps import QuickFilter, Weigher
from dunnage.engine.scoring.steps.filters import Causes, every
from dunnage.engine.scoring.steps.topology import near, repelling
from dunnage.engine.usage.standby import Domain, port_key
from dunnage_schemas.constraints import NAME_KEY


class OwnSlots(Weigher, frozen=True):
    """+1 where the unused slots of its project's reservation hold the whole workload."""

    name = "own-slots"

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        choice = slot_room.choose(nodes, shape, rows) if nodes.sets_aside else None
        return None if choice is None else (choice.shares == 1) * 1.0


class Failover(QuickFilter, frozen=True):
    """Keeps a workload from where a protected one could not restart beside it, and out of `uncovered`."""

    name = "failover"

    def passes(self, nodes: Columns, shape: Shape, rows: Rows) -> Mask | None:
        if not nodes.policy.failover or shape.urgent:
            return None
        return every(~hit for _, hit in self.causes(nodes, shape, rows) if hit is not None)

    def causes(self, nodes: Columns, shape: Shape, rows: Rows) -> Causes:
        if shape.uncovered:
            masks = (in_domain(nodes, domain)[rows] for domain in shape.uncovered)
            yield (
                "in a domain whose failure would leave it no room to restart",
                np.logical_or.reduce(list(masks)),
            )
        if clashing := [mask[rows] for mask in clashes(nodes, shape)]:
            yield (
                "kept for a protected workload that could not restart beside it",
                np.logical_or.reduce(clashing),
            )

    def context(self, nodes: Columns, shape: Shape) -> Hashable:
        if not nodes.policy.failover:
            return None
        return tuple(mask.tobytes() for mask in clashes(nodes, shape))


def in_domain(nodes: Columns, domain: Domain) -> Mask:
    key, value = domain
    domains = nodes.domains(key)
    return domains.having([value]) | (domains.of_row == NO_DOMAIN) if not value else domains.having([value])


def clashes(nodes: Columns, shape: Shape, failing: Domain | None = None) -> Iterator[Mask]:
    """The rows where a shape would clash with those that restart after one domain's failure, or any one's."""
    accounts = nodes.accounts
    standbys = accounts.standbys

    def most(by_domain: Mapping[Domain, int]) -> int:
        return by_domain.get(failing, 0) if failing else max(by_domain.values())

    if shape.group and (takers := standbys.takers.get(name := shape.group.name)):
        stated = (shape.group, *standbys.groups[name])
        limit = min(group.max_per_node for group in stated if group.policy == "anti-affinity")
        counts = ((node, most(by_domain)) for node, by_domain in takers.items())
        yield nodes.named(
            node for node, count in counts if count + accounts.of(node).member_count(name) >= limit
        )
    for port in shape.ports:
        if takers := standbys.takers.get(port_key(port)):
            yield nodes.named(node for node, by_domain in takers.items() if most(by_domain))
    for key, tally in repelling(nodes, shape):
        if hosts := {each.node: 1 for each in tally.standby if failing in (None, (each.key, each.domain))}:
            yield nodes.named(hosts) if key == NAME_KEY else near(nodes, key, hosts)
