"""Moves workloads that are where their hard constraints would not have put them."""

from collections.abc import Iterator
from datetime import datetime

from dunnage.engine.model.amounts import is_leaving
from dunnage.engine.model.shape import (
    has_traits,
    labels_of,
    satisfies,
    selects,
    taints_of,
    terms_of,
    untolerated,
)
from dunnage.engine.planners.descheduler.detector import Candidate, Detector
from dunnage.engine.planners.mover import age_of
from dunnage.engine.scoring.steps.filters import member_limit
from dunnage.engine.state import State
from dunnage_schemas.records import NodeRecord, WorkloadRecord


class Violations(Detector, frozen=True):
    """Names the newest workloads first. Only a NoExecute taint concerns a workload that runs."""

    name = "violation"

    def detect(self, state: State, now: datetime) -> Iterator[Candidate]:
        for name in sorted(state.accounts.keys() & state.nodes.keys()):
            yield from _on_node(state, state.nodes[name])


def _on_node(state: State, node: NodeRecord) -> Iterator[Candidate]:
    evicting = any(taint.effect == "NoExecute" for taint in taints_of(node))
    suspects = [
        (workload, reason)
        for workload in state.residents(node.name)
        if (reason := _mismatch(workload, node) or (evicting and _eviction(workload, node))) or workload.group
    ]
    for workload, reason in sorted(suspects, key=lambda suspect: age_of(suspect[0]), reverse=True):
        if workload.move or is_leaving(workload):
            continue
        if candidate := Candidate(workload, reason) if reason else _out_of_group(state, workload, node.name):
            yield candidate


def _mismatch(workload: WorkloadRecord, node: NodeRecord) -> str | None:
    if workload.selector and not selects(terms_of(workload.selector), labels_of(node)):
        return f"{node.name} does not match its selector"
    for rule in workload.node_affinity:
        if not (rule.weight or satisfies(rule, node)):
            return f"{node.name} is outside its node affinity"
    required, forbidden = workload.traits, workload.forbidden_traits
    if (required or forbidden) and not has_traits(required, forbidden, node):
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
