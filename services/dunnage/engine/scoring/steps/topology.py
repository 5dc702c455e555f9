"""The steps that count other workloads across domains: peer affinity, spread, and a service's replicas.

A node's result depends on the other nodes of its domain, so a filter's context is the state of its tallies.
All is worked out by domain, and only then spread over the rows.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from dunnage.engine.model.matching import is_among
from dunnage.engine.model.policies import spread_keys
from dunnage.engine.model.shape import CLOSED, Shape, tolerates
from dunnage.engine.scoring.columns import Columns
from dunnage.engine.scoring.domains import NO_DOMAIN
from dunnage.engine.scoring.node_rows import EVERY_ROW, Ints, Mask, RowNumbers, Rows, Scores
from dunnage.engine.scoring.steps import QuickFilter, Weigher
from dunnage.engine.scoring.steps.filters import Causes, Selectors, Taints, every, satisfying
from dunnage.engine.usage.neighbours import Tally
from dunnage_schemas.constraints import FLEET_KEY, NAME_KEY, PeerRule, Spread

T = TypeVar("T", bound=np.generic)


def _by_domain(nodes: Columns, key: str, counts: Mapping[str, int], among: Mask | None = None) -> Ints:
    """The sum of the counts of each domain's nodes. It is zero for those that are in none."""
    domains, (rows, numbers) = nodes.domains(key), nodes.counted(counts)
    sums = np.zeros(len(domains), np.int64)
    np.add.at(sums, domains.of_row[rows], numbers if among is None else numbers * among[rows])
    sums[NO_DOMAIN] = 0
    return sums


def _on_rows(nodes: Columns, key: str, by_domain: NDArray[T], rows: Rows) -> NDArray[T]:
    return by_domain.take(nodes.domains(key).of_row[rows])


def _has_key(nodes: Columns, key: str, rows: Rows) -> Mask:
    labelled: Mask = nodes.derived(("labelled", key), lambda: nodes.domains(key).of_row != NO_DOMAIN)
    return labelled[rows]


def _context(nodes: Columns, tallies: Iterable[Tally]) -> Hashable:
    stamps = frozenset(tally.stamp for tally in tallies)
    return (nodes.node_generation, stamps) if stamps else None


def _where(key: str) -> str:
    return {NAME_KEY: "on the node", FLEET_KEY: "in the fleet"}.get(key, f"in the same {key}")


class PeerAffinity(QuickFilter, frozen=True):
    """Applies a workload's own hard rules, and those of other workloads that must keep apart from it.

    A single peer has to match all of its affinity rules. If there is no such peer yet, and the workload
    matches those rules itself, it may start in any domain. An `independent` rule is judged so by itself.
    """

    name = "peer-affinity"

    def passes(self, nodes: Columns, shape: Shape, rows: Rows) -> Mask | None:
        if not self._rules(nodes, shape):
            return None
        return every(allowed for _, allowed in self._tests(nodes, shape, rows))

    def causes(self, nodes: Columns, shape: Shape, rows: Rows) -> Causes:
        hits: dict[str, Mask] = {}
        for words, allowed in self._tests(nodes, shape, rows):
            hits[words] = hits.get(words, False) | ~allowed
        return sorted(hits.items())

    def context(self, nodes: Columns, shape: Shape) -> Hashable:
        return _context(nodes, (tally for _, tally, _ in self._rules(nodes, shape)))

    @staticmethod
    def _rules(nodes: Columns, shape: Shape) -> list[tuple[PeerRule, Tally, bool]]:
        """Each rule that applies, with the workloads that it is about and whether it is the shape's own."""
        neighbours, rules = nodes.accounts.neighbours, []
        joint = [rule for rule in shape.peer_affinity if not (rule.weight or rule.apart or rule.independent)]
        for rule in shape.peer_affinity:
            if not rule.weight:
                peers = [other.peers for other in joint] if rule in joint else [rule.peers]
                rules.append((rule, neighbours.tally(*peers), True))
        for rule, holders in neighbours.rules_about(shape.tags):
            if rule.apart and not rule.weight:
                rules.append((rule, holders, False))
        return rules

    def _tests(self, nodes: Columns, shape: Shape, rows: Rows) -> Iterator[tuple[str, Mask]]:
        together: list[tuple[str, Mask]] = []
        first = True
        for rule, tally, own in self._rules(nodes, shape):
            key = rule.topology_key
            near = _by_domain(nodes, key, tally.present) > 0
            if rule.apart:
                which = "it has anti-affinity to" if own else "has anti-affinity to it"
                yield f"with a workload that {which} {_where(key)}", _on_rows(nodes, key, ~near, rows)
            elif rule.independent:
                if near.any() or not is_among(rule.peers, shape.tags):
                    labels = ", ".join(test.key for test in rule.peers.labels)
                    which = f"labelled {labels}" if labels else "that it has affinity to"
                    yield f"with no workload {which} {_where(key)}", _on_rows(nodes, key, near, rows)
                else:
                    yield f"without the label {key}", _has_key(nodes, key, rows)
            else:
                # Asking for another key's domains may number this one's anew.
                together.append((key, _on_rows(nodes, key, near, rows)))
                first = first and is_among(rule.peers, shape.tags) and not near.any()
        for key, joined in together:
            if first:
                yield f"without the label {key}", _has_key(nodes, key, rows)
            else:
                yield f"with no workload that it has affinity to {_where(key)}", joined


def repelling(nodes: Columns, shape: Shape) -> Iterator[tuple[str, Tally]]:
    """The workloads that a shape must keep apart from, each with the topology key of the rule."""
    return ((rule.topology_key, tally) for rule, tally, _ in PeerAffinity._rules(nodes, shape) if rule.apart)


def near(nodes: Columns, key: str, counts: Mapping[str, int]) -> Mask:
    """The rows that share a domain with any of the counted nodes."""
    return _on_rows(nodes, key, _by_domain(nodes, key, counts) > 0, EVERY_ROW)


class SoftPeerAffinity(Weigher, frozen=True):
    """+1 or -1 for each peer in the domain, by its own soft rules and by others' about it.

    Lighter rules count in proportion to the heaviest.
    """

    name = "soft-peer-affinity"

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        if not (rules := self._rules(nodes, shape)):
            return None
        parts = []
        for rule, tally in rules:
            key, weight = rule.topology_key, -rule.weight if rule.apart else rule.weight
            parts.append(_on_rows(nodes, key, weight * _by_domain(nodes, key, tally.staying), rows))
        scores: Scores = sum(parts[1:], parts[0]) / max(rule.weight for rule, _ in rules)
        return scores

    @staticmethod
    def _rules(nodes: Columns, shape: Shape) -> list[tuple[PeerRule, Tally]]:
        neighbours = nodes.accounts.neighbours
        own = [(rule, neighbours.tally(rule.peers)) for rule in shape.peer_affinity if rule.weight]
        return own + [held for held in neighbours.rules_about(shape.tags) if held[0].weight]


class SpreadCount(NamedTuple):
    rule: Spread
    # How many peers each domain has.
    peers: Ints
    # The domains that count, and the rows that do.
    domains: RowNumbers
    counted: Mask


def spread_counts(nodes: Columns, shape: Shape, *, soft: bool) -> Iterator[SpreadCount]:
    rules = [rule for rule in shape.spread if rule.soft == soft]
    keys = tuple(rule.topology_key for rule in rules)
    for rule in rules:
        scope = rule.topology_key, keys, rule.selected_only, rule.tolerated_only
        counted, domains = nodes.derived(
            ("spread", scope, shape.selector, shape.node_affinity, shape.tolerations),
            partial(_counted, nodes, shape, rule, keys),
        )
        staying = nodes.accounts.neighbours.tally(rule.peers).staying
        yield SpreadCount(rule, _by_domain(nodes, rule.topology_key, staying, counted), domains, counted)


def _skews(nodes: Columns, shape: Shape, *, soft: bool) -> Iterator[tuple[Spread, Ints]]:
    """Each rule, and how many more peers each domain has than the emptiest one."""
    for rule, counts, domains, _ in spread_counts(nodes, shape, soft=soft):
        yield rule, counts - (counts[domains].min() if len(domains) >= rule.min_domains else 0)


def fewest_peers(nodes: Columns, shape: Shape, rule: Spread) -> int | None:
    """How many peers the emptiest domain has under one of a shape's hard rules, if there is any domain."""
    _, counts, domains, _ = next(
        each for each in spread_counts(nodes, shape, soft=False) if each.rule == rule
    )
    return int(counts[domains].min()) if len(domains) else None


def _counted(nodes: Columns, shape: Shape, rule: Spread, keys: Iterable[str]) -> tuple[Mask, RowNumbers]:
    """The rows that count for a rule, which must have the keys of all the rules, and their domains."""
    counted = every([*(_has_key(nodes, key, EVERY_ROW) for key in keys), *_eligible(nodes, shape, rule)])
    assert counted is not None
    return counted, np.bincount(nodes.domains(rule.topology_key).of_row[counted]).nonzero()[0]


def _eligible(nodes: Columns, shape: Shape, rule: Spread) -> Iterator[Mask | None]:
    if rule.selected_only:
        yield Selectors().passes(nodes, shape, EVERY_ROW)
        for node_rule in shape.node_affinity:
            if not node_rule.weight and not node_rule.imposed_by:
                yield satisfying(nodes, node_rule, EVERY_ROW)
    if rule.tolerated_only:
        yield Taints().passes(nodes, shape, EVERY_ROW)
        if not any(tolerates(toleration, CLOSED) for toleration in shape.tolerations):
            yield ~nodes.drained()


class TopologySpread(QuickFilter, frozen=True):
    name = "spread"

    def passes(self, nodes: Columns, shape: Shape, rows: Rows) -> Mask | None:
        if not shape.spread:
            return None
        return every(_on_rows(nodes, key, allowed, rows) for key, allowed in self._allowed(nodes, shape))

    def causes(self, nodes: Columns, shape: Shape, rows: Rows) -> Causes:
        for key, allowed in self._allowed(nodes, shape):
            has_key = _has_key(nodes, key, rows)
            yield f"without the label {key}", ~has_key
            words = f"in a place that would skew its spread over {'nodes' if key == NAME_KEY else key}"
            yield words, has_key & ~_on_rows(nodes, key, allowed, rows)

    def context(self, nodes: Columns, shape: Shape) -> Hashable:
        tally = nodes.accounts.neighbours.tally
        return _context(nodes, (tally(rule.peers) for rule in shape.spread if not rule.soft))

    @staticmethod
    def _allowed(nodes: Columns, shape: Shape) -> Iterator[tuple[str, Mask]]:
        for rule, skew in _skews(nodes, shape, soft=False):
            allowed = skew + is_among(rule.peers, shape.tags) <= rule.max_skew
            allowed[NO_DOMAIN] = False
            yield rule.topology_key, allowed


class SoftSpread(Weigher, frozen=True):
    """-1 for each `maxSkew` peers that the domain has over the emptiest. A node in no domain is the worst."""

    name = "soft-spread"

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        total: Scores | None = None
        for rule, skew in _skews(nodes, shape, soft=True) if shape.spread else ():
            over = np.maximum(skew, 0)
            over[NO_DOMAIN] = over.max() + 1
            part = _on_rows(nodes, rule.topology_key, over / -rule.max_skew, rows)
            total = part if total is None else total + part
        return total


class SpreadReplicas(Weigher, frozen=True):
    """Orders nodes by the service's replicas in their widest domain, then in the next, and so on.

    The nodes that lack a label are one domain. A workload's own spread rules replace this.
    """

    name = "spread-replicas"
    yielding = True

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        if shape.service is None or shape.spread or not (keys := spread_keys(nodes.policy)):
            return None
        if not (staying := nodes.accounts.neighbours.service_tally(shape.service).staying):
            return None
        hosts, replicas = nodes.counted(staying)
        levels: Scores = np.zeros(1)
        for key in keys:
            if key == NAME_KEY:
                counts = np.bincount(hosts, replicas, len(nodes))
                near = counts[rows]
            else:
                domains = nodes.domains(key)
                counts = np.bincount(domains.of_row[hosts], replicas, len(domains))
                near = counts.take(domains.of_row[rows])
            levels = levels * (counts.max(initial=0) + 1) - near
        return levels
