"""The steps that count other workloads across domains: peer affinity and spread, hard and soft.

A node's result depends on the other nodes of its domain, so each step's context is the state of its tallies.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping

import numpy as np

from dunnage.engine.columns import EVERY_ROW, NO_DOMAIN, Columns, Ints, Mask, Rows, Scores
from dunnage.engine.matching import is_among
from dunnage.engine.neighbours import Tally
from dunnage.engine.shape import Shape
from dunnage.engine.steps import Filter, Weigher
from dunnage.engine.steps.filters import Causes, Selectors, Taints, every, satisfying
from dunnage_schemas.constraints import FLEET_KEY, NAME_KEY, PeerRule, Spread


def _in_domain(nodes: Columns, key: str, counts: Mapping[str, int], among: Mask | None = None) -> Ints:
    """For each row, the sum of the counts of the nodes in its domain. It is zero on a row that has none."""
    domains, column = nodes.domains(key), nodes.of_counts(counts)
    sums = np.bincount(domains, column if among is None else column * among, minlength=1).astype(np.int64)
    sums[NO_DOMAIN] = 0
    return sums[domains]


def _context(nodes: Columns, tallies: Iterable[Tally]) -> Hashable:
    stamps = frozenset(tally.stamp for tally in tallies)
    return (nodes.layout, stamps) if stamps else None


def _where(key: str) -> str:
    return {NAME_KEY: "on the node", FLEET_KEY: "in the fleet"}.get(key, f"in the same {key}")


class PeerAffinity(Filter, frozen=True):
    """Its own hard rules, and the hard rules of others that keep apart from it.

    One workload has to match all its rules for staying together. The first of a kind that would itself match
    them all may start in any domain.
    """

    name = "peer-affinity"

    def passes(self, nodes: Columns, shape: Shape, rows: Rows) -> Mask | None:
        return every(allowed[rows] for _, allowed in self._tests(nodes, shape))

    def causes(self, nodes: Columns, shape: Shape, rows: Rows) -> Causes:
        hits: dict[str, Mask] = {}
        for words, allowed in self._tests(nodes, shape):
            hits[words] = hits.get(words, False) | ~allowed[rows]
        return sorted(hits.items())

    def context(self, nodes: Columns, shape: Shape) -> Hashable:
        return _context(nodes, (tally for _, tally, _ in self._rules(nodes, shape)))

    @staticmethod
    def _rules(nodes: Columns, shape: Shape) -> Iterator[tuple[PeerRule, Tally, bool]]:
        """Each rule that applies, with the workloads that it is about and whether it is the shape's own."""
        neighbours = nodes.accounts.neighbours
        hard = [rule for rule in shape.peer_affinity if not rule.weight]
        together = [rule.peers for rule in hard if not rule.apart]
        for rule in hard:
            yield rule, neighbours.tally(rule.peers) if rule.apart else neighbours.tally(*together), True
        for rule, holders in neighbours.rules_about(shape.tags):
            if rule.apart and not rule.weight:
                yield rule, holders, False

    def _tests(self, nodes: Columns, shape: Shape) -> Iterator[tuple[str, Mask]]:
        together: list[tuple[PeerRule, Mask]] = []
        for rule, tally, own in self._rules(nodes, shape):
            near = _in_domain(nodes, rule.topology_key, tally.present) > 0
            if not rule.apart:
                together.append((rule, near))
            elif own:
                yield f"with a workload that it has anti-affinity to {_where(rule.topology_key)}", ~near
            else:
                yield f"with a workload that has anti-affinity to it {_where(rule.topology_key)}", ~near
        first = all(is_among(rule.peers, shape.tags) and not near.any() for rule, near in together)
        for rule, near in together:
            if first:
                yield f"without the label {rule.topology_key}", nodes.domains(rule.topology_key) != NO_DOMAIN
            else:
                yield f"with no workload that it has affinity to {_where(rule.topology_key)}", near


class SoftPeerAffinity(Weigher, frozen=True):
    """+1 or -1 for each peer in the domain, by its own soft rules and by others' about it.

    Lighter rules count in proportion to the heaviest.
    """

    name = "soft-peer-affinity"

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        if not (rules := self._rules(nodes, shape)):
            return None
        total = np.zeros(len(nodes), np.int64)
        for rule, tally in rules:
            sign = -1 if rule.apart else 1
            total += sign * rule.weight * _in_domain(nodes, rule.topology_key, tally.staying)
        scores: Scores = total[rows] / max(rule.weight for rule, _ in rules)
        return scores

    def context(self, nodes: Columns, shape: Shape) -> Hashable:
        return _context(nodes, (tally for _, tally in self._rules(nodes, shape)))

    @staticmethod
    def _rules(nodes: Columns, shape: Shape) -> list[tuple[PeerRule, Tally]]:
        neighbours = nodes.accounts.neighbours
        own = [(rule, neighbours.tally(rule.peers)) for rule in shape.peer_affinity if rule.weight]
        return own + [(rule, tally) for rule, tally in neighbours.rules_about(shape.tags) if rule.weight]


def _skews(nodes: Columns, shape: Shape, *, soft: bool) -> Iterator[tuple[Spread, Mask, Ints]]:
    """Each rule, the rows that have its key, and how many more peers they have than the emptiest domain.

    Only the nodes that have the keys of all the rules are counted.
    """
    rules = [rule for rule in shape.spread if rule.soft == soft]
    keyed = [nodes.domains(rule.topology_key) != NO_DOMAIN for rule in rules]
    for rule, has_key in zip(rules, keyed, strict=True):
        counted = every([*keyed, *_eligible(nodes, shape, rule)])
        assert counted is not None
        staying = nodes.accounts.neighbours.tally(rule.peers).staying
        counts = _in_domain(nodes, rule.topology_key, staying, counted)
        domains = np.count_nonzero(np.bincount(nodes.domains(rule.topology_key)[counted]))
        yield rule, has_key, counts - (counts[counted].min() if domains >= rule.min_domains else 0)


def _eligible(nodes: Columns, shape: Shape, rule: Spread) -> Iterator[Mask]:
    if rule.selected_only:
        if (selected := Selectors().passes(nodes, shape, EVERY_ROW)) is not None:
            yield selected
        for one in shape.node_affinity:
            if not one.weight and not one.imposed_by:
                yield satisfying(nodes, one, EVERY_ROW)
    if rule.tolerated_only:
        yield Taints().passes(nodes, shape, EVERY_ROW)


def _spread_context(nodes: Columns, shape: Shape, *, soft: bool) -> Hashable:
    tally = nodes.accounts.neighbours.tally
    return _context(nodes, (tally(rule.peers) for rule in shape.spread if rule.soft == soft))


class TopologySpread(Filter, frozen=True):
    name = "spread"

    def passes(self, nodes: Columns, shape: Shape, rows: Rows) -> Mask | None:
        return every(~hit for _, hit in self.causes(nodes, shape, rows)) if shape.spread else None

    def causes(self, nodes: Columns, shape: Shape, rows: Rows) -> Iterator[tuple[str, Mask]]:
        for rule, has_key, skew in _skews(nodes, shape, soft=False):
            over = skew + is_among(rule.peers, shape.tags) > rule.max_skew
            yield f"without the label {rule.topology_key}", ~has_key[rows]
            over_what = "nodes" if rule.topology_key == NAME_KEY else rule.topology_key
            yield f"that would skew its spread over {over_what}", (has_key & over)[rows]

    def context(self, nodes: Columns, shape: Shape) -> Hashable:
        return _spread_context(nodes, shape, soft=False) if shape.spread else None


class SoftSpread(Weigher, frozen=True):
    """-1 for each `maxSkew` peers that the domain has over the emptiest. A node in no domain is the worst."""

    name = "soft-spread"

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        total: Scores | None = None
        for rule, has_key, skew in _skews(nodes, shape, soft=True) if shape.spread else ():
            over = np.where(has_key, np.maximum(skew, 0), skew.max(initial=0) + 1)
            total = (0 if total is None else total) - over[rows] / rule.max_skew
        return total

    def context(self, nodes: Columns, shape: Shape) -> Hashable:
        return _spread_context(nodes, shape, soft=True) if shape.spread else None
