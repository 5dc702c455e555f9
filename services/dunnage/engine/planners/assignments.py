"""Shares a group's nodes among its assignments.

An assignment never loses a node that it needs. One that is short takes only nodes that have no assignment,
that have the default one, or that are another's surplus.
"""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence

from dunnage.engine.model.amounts import scaled
from dunnage.engine.model.shape import ASSIGNMENT_KEY, selects, terms_of, tolerates
from dunnage.engine.rules.availability import is_serving
from dunnage.engine.state import State
from dunnage_schemas.model import Effect, Taint
from dunnage_schemas.policy import Assignment, AssignmentGroup
from dunnage_schemas.records import NodeRecord, WorkloadRecord


def is_targeted(group: AssignmentGroup, labels: Mapping[str, str]) -> bool:
    excepted = group.except_labels and selects(terms_of(group.except_labels), labels)
    return selects(terms_of(group.target_labels), labels) and not excepted


def desired(assignment: Assignment, targeted: int) -> int:
    """How many of a group's nodes an assignment asks for."""
    return max(1, assignment.num_desired, scaled(targeted, assignment.percent_desired) // 100)


def held_by(node: NodeRecord, group: AssignmentGroup) -> str | None:
    return node.marks[group.name].assignment if group.name in node.marks else None


def effect_of(assignment: Assignment | None) -> Effect | None:
    return assignment.taint_effect if assignment and assignment.mode == "LabelAndTaint" else None


class Allotment:
    """Which of a group's nodes each assignment is to have. `nodes` are in the order of their names."""

    def __init__(self, state: State, group: AssignmentGroup, nodes: Sequence[NodeRecord]) -> None:
        self._state, self._group = state, group
        self._nodes = {node.name: node for node in nodes if is_targeted(group, node.labels)}
        self._held = {name: held_by(node, group) for name, node in self._nodes.items()}
        holding = Counter(self._held.values())
        # How many more nodes each assignment has than it asks for. A shortage is negative.
        self._surplus = {
            assignment.name: holding[assignment.name] - desired(assignment, len(self._nodes))
            for assignment in group.assignments
        }
        self._given: dict[str, str | None] = {}
        # The workloads that the taints given so far will evict.
        self._evicted: set[str] = set()
        for assignment in group.assignments:
            if (short := -self._surplus[assignment.name]) > 0:
                self._give(assignment, list(filter(self._is_spare, self._nodes)), short)
        left = [name for name in self._nodes if self._held[name] in self._surplus and self._is_spare(name)]
        self._give(group.default_assignment, left, len(left))

    def members(self) -> list[tuple[Assignment, list[str]]]:
        """Each assignment with its nodes, in the order of their names."""
        names: dict[str | None, list[str]] = {name: [] for name in (*self._surplus, None)}
        for name, held in self._held.items():
            assigned = self._given.get(name, held)
            names[assigned if assigned in self._surplus else None].append(name)
        members = [(assignment, names[assignment.name]) for assignment in self._group.assignments]
        default = self._group.default_assignment
        return [*members, (default, names[None])] if default else members

    def _is_spare(self, name: str) -> bool:
        held = self._held[name]
        return name not in self._given and (held not in self._surplus or self._surplus[held] > 0)

    def _give(self, assignment: Assignment | None, candidates: list[str], count: int) -> None:
        """Give an assignment up to `count` of the candidates, each time the one that it disturbs least."""
        taint = None
        if assignment and candidates and effect_of(assignment) == "NoExecute":
            taint = Taint(key=ASSIGNMENT_KEY + self._group.name, value=assignment.name, effect="NoExecute")
        queue = sorted((self._harm(name, taint), name) for name in candidates)
        while queue and count:
            harm, name = heapq.heappop(queue)
            if not self._is_spare(name):
                continue
            # A node may since have come to hold a service's last replicas.
            if (current := self._harm(name, taint)) > harm:
                heapq.heappush(queue, (current, name))
                continue
            if (held := self._held[name]) in self._surplus:
                self._surplus[held] -= 1
            self._given[name], count = assignment.name if assignment else None, count - 1
            self._evicted.update(workload.name for workload in self._victims(name, taint))

    def _harm(self, name: str, taint: Taint | None) -> tuple[int, ...]:
        """What speaks against giving a node an evicting taint, or none. What matters most is first."""
        default = self._group.default_assignment
        in_default = default is not None and self._held[name] == default.name
        if taint is None:
            return (in_default,)
        victims, nodes = self._victims(name, taint), self._state.columns
        # A node that takes no work is often empty, and would be of no use to the assignment.
        return self._outages(victims), not nodes.open[nodes.row_of[name]], len(victims), in_default

    def _victims(self, name: str, taint: Taint | None) -> list[WorkloadRecord]:
        if taint is None:
            return []
        staying = (workload for workload in self._state.residents(name) if not workload.ending)
        return [other for other in staying if not any(tolerates(given, taint) for given in other.tolerations)]

    def _outages(self, victims: list[WorkloadRecord]) -> int:
        """How many services would have no ready replica left. A workload with no service counts as one."""
        state, names = self._state, {workload.name for workload in victims}

        def survives(name: str) -> bool:
            return (
                is_serving(state, state.workloads[name]) and name not in names and name not in self._evicted
            )

        services = {workload.service for workload in victims if workload.service}
        down = sum(not any(map(survives, state.accounts.neighbours.replicas.of(name))) for name in services)
        return down + sum(not workload.service for workload in victims)
