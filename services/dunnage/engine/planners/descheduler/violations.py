"""Moves workloads that are where their hard constraints would not have put them."""

from collections.abc import Iterator
from datetime import datetime

from dunnage.engine.planners.descheduler.detector import Candidate, Detector
from dunnage.engine.planners.mover import oldest_first
from dunnage.engine.shape import labels_of, satisfies, selects, terms_of, untolerated
from dunnage.engine.state import State
from dunnage.engine.steps.filters import member_limit
from dunnage_schemas.records import NodeRecord, WorkloadRecord


class Violations(Detector, frozen=True):
    """Newest first. Of taints only NoExecute counts, since the others concern only new workloads."""

    name = "violation"

    def detect(self, state: State, now: datetime) -> Iterator[Candidate]:
        for name, node in sorted(state.nodes.items()):
            for workload in reversed(oldest_first(state, name)):
                if reason := _mismatch(workload, node):
                    yield Candidate(workload, reason)
                elif candidate := _out_of_group(state, workload, name):
                    yield candidate


def _mismatch(workload: WorkloadRecord, node: NodeRecord) -> str | None:
    if workload.selector and not selects(terms_of(workload.selector), labels_of(node)):
        return f"{node.name} does not match its selector"
    if not all(satisfies(rule, node) for rule in workload.node_affinity if not rule.weight):
        return f"{node.name} is outside its node affinity"
    if any(one not in node.traits for one in workload.traits) or any(
        one in node.traits for one in workload.forbidden_traits
    ):
        return f"{node.name} does not have the traits that it needs"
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
