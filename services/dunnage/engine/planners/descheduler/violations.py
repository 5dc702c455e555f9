"""Moves workloads that are where their hard constraints would not have put them."""

from collections.abc import Collection, Iterable, Iterator

from dunnage.engine.model.amounts import is_leaving
from dunnage.engine.model.shape import labels_of, satisfies, selects, taints_of, terms_of, untolerated
from dunnage.engine.planners.descheduler.detector import Candidate, NodeDetector
from dunnage.engine.planners.mover import age_of
from dunnage.engine.scoring.steps.filters import member_limit
from dunnage.engine.state import State
from dunnage_schemas.records import NodeRecord, WorkloadRecord


class Violations(NodeDetector, frozen=True):
    """Newest first. Of taints only NoExecute counts, since the others concern only new workloads."""

    name = "violation"

    def suspects(self, state: State) -> Iterable[str]:
        return state.accounts.keys()

    def detect_on(self, state: State, node: str) -> Iterator[Candidate]:
        record = state.nodes[node]
        evicting = any(taint.effect == "NoExecute" for taint in taints_of(record))
        bound = [
            one
            for one in map(state.workloads.__getitem__, state.accounts.of(node).residents)
            if evicting
            or one.selector
            or one.group
            or one.node_affinity
            or one.traits
            or one.forbidden_traits
        ]
        suspects = [
            (one, reason)
            for one in bound
            if (reason := _mismatch(one, record) or (evicting and _eviction(one, record))) or one.group
        ]
        for workload, reason in sorted(suspects, key=lambda suspect: age_of(suspect[0]), reverse=True):
            if workload.move or is_leaving(workload):
                continue
            if candidate := Candidate(workload, reason) if reason else _out_of_group(state, workload, node):
                yield candidate

    def groups(self, state: State, node: str) -> Collection[str]:
        return [group.name for group in state.accounts.of(node).members if group.policy == "affinity"]


def _mismatch(workload: WorkloadRecord, node: NodeRecord) -> str | None:
    if workload.selector and not selects(terms_of(workload.selector), labels_of(node)):
        return f"{node.name} does not match its selector"
    for rule in workload.node_affinity:
        if not (rule.weight or satisfies(rule, node)):
            return f"{node.name} is outside its node affinity"
    if workload.traits or workload.forbidden_traits:
        traits = set(node.traits)
        if not (traits.issuperset(workload.traits) and traits.isdisjoint(workload.forbidden_traits)):
            return f"{node.name} does not have the traits that it needs"
    return None


def _eviction(workload: WorkloadRecord, node: NodeRecord) -> str | None:
    for taint in untolerated(workload.tolerations, node):
        if taint.effect == "NoExecute":
            return f"{node.name} has the taint {taint.key}"
    return None


def _out_of_group(state: State, workload: WorkloadRecord, node: str) -> Candidate | None:
    group = workload.group
    if group is None:
        return None

    def staying(name: str) -> int:
        return state.accounts.of(name).staying.get(group.name, 0)

    limit = member_limit(state.accounts.of(node), group)
    if limit is not None and staying(node) > limit:
        return Candidate(workload, f"{node} holds more than {limit} of the anti-affinity group {group.name}")
    if group.policy == "affinity":
        home = min(state.accounts.group_nodes.of(group.name), key=lambda name: (-staying(name), name))
        if home != node:
            return Candidate(workload, f"the affinity group {group.name} is on {home}", to=home)
    return None
