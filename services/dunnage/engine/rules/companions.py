"""Which workloads of a node have to leave it together, because of a hard affinity.

A hard peer rule binds like an affinity group wherever its domain is a single node, as with a host name.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from dunnage.engine.model.amounts import is_leaving
from dunnage.engine.model.matching import is_among, tags_of
from dunnage.engine.rules.mobility import why_pinned
from dunnage.engine.state import State
from dunnage_schemas.constraints import NAME_KEY, PeerRule
from dunnage_schemas.records import WorkloadRecord


class _Need(NamedTuple):
    """A workload needs one other on its node that all these rules are about."""

    rules: tuple[PeerRule, ...]

    def is_met_by(self, other: WorkloadRecord) -> bool:
        tags = tags_of(other)
        return all(is_among(rule.peers, tags) for rule in self.rules)


def _is_one_node(state: State, node: str | None, key: str) -> bool:
    if key == NAME_KEY:
        return True
    if (row := state.columns.row_of.get(node or "")) is None:
        return False
    domains = state.columns.domains(key).of_row
    return int(np.count_nonzero(domains == domains[row])) == 1


def _needs(state: State, workload: WorkloadRecord) -> Iterator[_Need]:
    hard = [rule for rule in workload.peer_affinity if not (rule.weight or rule.apart)]
    joint = tuple(rule for rule in hard if not rule.independent)
    for rules in (joint, *((rule,) for rule in hard if rule.independent)):
        if any(_is_one_node(state, workload.node, rule.topology_key) for rule in rules):
            yield _Need(rules)


def _is_grouped_with(workload: WorkloadRecord, other: WorkloadRecord) -> bool:
    group = workload.group
    return bool(group and other.group and group.policy == "affinity" and group.name == other.group.name)


def _leans_on(state: State, workload: WorkloadRecord, other: WorkloadRecord) -> bool:
    if other.name == workload.name:
        return False
    return _is_grouped_with(workload, other) or any(need.is_met_by(other) for need in _needs(state, workload))


def company_of(state: State, workload: WorkloadRecord, *, with_peers: bool = False) -> list[WorkloadRecord]:
    """A workload, and those of its node that cannot stay behind without it.

    With `with_peers` it also has the peers that they need, for when no other node has any such.
    """
    assert workload.node is not None
    residents = state.residents(workload.node)
    if not (with_peers or workload.group):
        residents = (other for other in residents if other.peer_affinity)
        if not any(_leans_on(state, other, workload) for other in residents):
            return [workload]
    names = sorted(state.accounts.of(workload.node).names - {workload.name})
    staying = {name: other for name in names if not is_leaving(other := state.workloads[name])}
    company = [workload]
    # The list grows while it is read.
    for member in company:
        joining = [other for other in staying.values() if _is_left_alone(state, other, member, staying)]
        for need in _needs(state, member) if with_peers else ():
            peers = [other for other in staying.values() if need.is_met_by(other) and not other.daemon]
            mutual = [other for other in peers if _leans_on(state, other, member)]
            is_met = any(need.is_met_by(other) for other in company if other is not member)
            joining += mutual or (
                [] if is_met else sorted(peers, key=lambda peer: bool(why_pinned(peer)))[:1]
            )
        company += [staying.pop(other.name) for other in joining if other.name in staying]
    return company


def is_free_of_company(state: State, workload: WorkloadRecord) -> bool:
    """Whether a workload can leave its node by itself."""
    return workload.name not in state.moves_by_companion and len(company_of(state, workload)) == 1


def _is_left_alone(
    state: State, workload: WorkloadRecord, leaver: WorkloadRecord, staying: dict[str, WorkloadRecord]
) -> bool:
    if workload.daemon:
        return False
    others = [other for other in staying.values() if other is not workload] if workload.peer_affinity else []
    lost = (need for need in _needs(state, workload) if need.is_met_by(leaver))
    return _is_grouped_with(workload, leaver) or any(not any(map(need.is_met_by, others)) for need in lost)


def needed_first(state: State, members: Sequence[WorkloadRecord]) -> list[WorkloadRecord]:
    """Sorts members so that each comes after the peers that it needs, and otherwise keeps their order."""
    left, ordered = list(members), list[WorkloadRecord]()
    while left:
        ordered.append(next((member for member in left if not needs_one_of(state, member, left)), left[0]))
        left.remove(ordered[-1])
    return ordered


def needs_one_of(state: State, workload: WorkloadRecord, others: Sequence[WorkloadRecord]) -> bool:
    return any(_leans_on(state, workload, other) for other in others)


def beside(state: State, workload: WorkloadRecord, company: Sequence[WorkloadRecord]) -> WorkloadRecord:
    """A workload without the peer rules that its company meets on any node that they all go to.

    A rule that it meets itself stays, so that the company joins any such peers that are elsewhere.
    """
    needs = (need for need in _needs(state, workload) if not need.is_met_by(workload))
    met = {rule for need in needs if any(map(need.is_met_by, company)) for rule in need.rules}
    return replace(workload, peer_affinity=tuple(rule for rule in workload.peer_affinity if rule not in met))
