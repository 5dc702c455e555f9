"""Shares nodes among assignments, and steers new workloads to the fullest of them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from dunnage.engine.amounts import exact, scaled
from dunnage.engine.columns import EVERY_ROW, Columns, Mask, Scores
from dunnage.engine.planners import Plan
from dunnage.engine.planners.demand import Demand
from dunnage.engine.planners.memory.inspection import ByName
from dunnage.engine.planners.memory.news import RowFollower
from dunnage.engine.shape import selects, shape_of, terms_of
from dunnage.engine.state import State
from dunnage_schemas.model import Mark, PackState
from dunnage_schemas.policy import FLEET_GROUP, Assignment, AssignmentGroup, PackLeft, Policy
from dunnage_schemas.proposals import Action, SetMarks
from dunnage_schemas.records import NodeRecord

# A node's grade is the place of its state here.
_STATES: tuple[PackState | None, ...] = (None, "Use", "Avoid", "Deny")
_AVOID, _DENY = _STATES.index("Avoid"), _STATES.index("Deny")
Grades = NDArray[np.int8]


class _Lot:
    """The nodes that have one mark in a group but for their state, in the order of their names."""

    def __init__(
        self, group: str, mark: Mark, rule: PackLeft | None, names: list[str], nodes: Columns
    ) -> None:
        self.group, self.rule, self.names = group, rule, names
        self.rows = np.array([nodes.row_of[name] for name in names], np.intp)
        self.grades: Grades = np.zeros(len(names), np.int8)
        # By grade. One that would say nothing is not written.
        self.marks = [replace(mark, pack_left=one) if one or mark.assignment else None for one in _STATES]

    def graded(self, is_open: Mask, fullness: Scores) -> Grades:
        rule, grades = self.rule, np.zeros(len(self.rows), np.int8)
        if rule:
            places = np.flatnonzero(is_open[self.rows])
            use = fullness[self.rows[places]]
            using = max(1, int(np.count_nonzero(use > float(exact(rule.full_percent) / 100))))
            avoiding = max(1, rule.num_avoid, scaled(len(self.rows), rule.percent_avoid) // 100)
            # Each of the two lists takes a node one grade up.
            grades[places] = _DENY - _fullest(use, using + avoiding).astype(np.int8) - _fullest(use, using)
        return grades


def _fullest(use: Scores, count: int) -> Mask:
    """Of equals, the later ones."""
    if count >= len(use):
        return np.ones(len(use), np.bool_)
    least = np.partition(use, -count)[-count]
    chosen: Mask = use > least
    chosen[np.flatnonzero(use == least)[np.count_nonzero(chosen) - count :]] = True
    return chosen


class Balancer:
    """Only differences are written, and a node loses the marks of any group that no longer has it."""

    def __init__(self) -> None:
        self._rows, self._demand = RowFollower(), Demand()
        self._policy: Policy | None = None
        self._lots: list[_Lot] = []
        # Where each node stands in its lots.
        self._places: dict[str, list[tuple[_Lot, int]]] = {}
        self._differences = ByName[Action]()

    def plan(self, state: State) -> Plan:
        nodes = state.columns
        stale = self._catch_up(state)
        fullness = nodes.fullness()
        graded = [(lot, lot.graded(nodes.open, fullness)) for lot in self._lots]
        denied = np.zeros(len(nodes), np.bool_)
        for lot, grades in graded:
            denied[lot.rows] |= grades == _DENY
        if denied.any():
            self._open_for_waiting(state, denied)
        for lot, grades in graded:
            grades[(grades == _DENY) & ~denied[lot.rows]] = _AVOID
            stale.update(lot.names[place] for place in np.flatnonzero(grades != lot.grades).tolist())
            lot.grades = grades
        for name in sorted(stale):
            places = self._places.get(name, ())
            marks = {lot.group: mark for lot, place in places if (mark := lot.marks[lot.grades.item(place)])}
            differs = state.nodes[name].marks != marks
            self._differences.put(name, SetMarks(node=name, marks=marks) if differs else None)
        return Plan(list(self._differences.things))

    def _catch_up(self, state: State) -> set[str]:
        """Share the nodes out anew if they may now fall differently. Returns those to be compared again."""
        nodes, policy = state.columns, state.policy
        replaced = self._rows.replaced(nodes)
        if replaced is not None and policy is self._policy:
            pairs = ((old, nodes.nodes[row]) for row, old in replaced.items())
            if all(_standing(old, policy) == _standing(new, policy) for old, new in pairs):
                return {old.name for old in replaced.values() if old}
        self._policy, self._lots = policy, list(_lots(state))
        self._places, self._differences = {}, ByName()
        for lot in self._lots:
            for place, name in enumerate(lot.names):
                self._places.setdefault(name, []).append((lot, place))
        return {*self._places, *_marked(nodes)}

    def _open_for_waiting(self, state: State, denied: Mask) -> None:
        """Where a waiting workload fits only Deny nodes, one of them is no longer denied.

        Another scheduler cannot use a Deny node at all. So the destinations of its workloads' moves open too,
        and what only Dunnage cannot model does not count against a workload of its.
        """
        nodes = state.columns
        denied &= ~nodes.named(
            move.to for move in state.active_moves() if state.workloads[move.holder].foreign
        )
        waiting = self._demand.hopeful(state)
        for shape in dict.fromkeys(
            shape_of(replace(one, blocked=None) if one.foreign else one) for one in waiting
        ):
            rows = np.flatnonzero(state.pipeline.fitting(shape))
            if len(rows) and denied[rows].all():
                denied[nodes.by_name(rows)] = False


def plan_pack_left(state: State) -> Plan:
    return Balancer().plan(state)


def withdraw_marks(state: State) -> list[Action]:
    """Marks that nobody keeps up would steer workloads wrongly for good."""
    return [SetMarks(node=name, marks={}) for name in sorted(_marked(state.columns))]


def _marked(nodes: Columns) -> Iterator[str]:
    marked = nodes.where("marked", lambda node: bool(node.marks), EVERY_ROW)
    return map(nodes.name, np.flatnonzero(marked).tolist())


def _standing(node: NodeRecord | None, policy: Policy) -> object:
    """All of a node that decides which lots it and the others are in."""
    return node and (
        node.name,
        [(is_targeted(one, node.labels), _held(node, one)) for one in policy.assignment_groups],
    )


def _held(node: NodeRecord, group: AssignmentGroup) -> str | None:
    return node.marks[group.name].assignment if group.name in node.marks else None


def _lots(state: State) -> Iterator[_Lot]:
    policy = state.policy
    names = sorted(state.nodes) if policy.pack_left or policy.assignment_groups else []
    if policy.pack_left:
        yield _Lot(FLEET_GROUP, Mark(), policy.pack_left, names, state.columns)
    for group in policy.assignment_groups:
        for assignment, members in _assign(group, [state.nodes[name] for name in names]):
            effect = assignment.taint_effect if assignment.mode == "LabelAndTaint" else None
            rule = assignment.pack_left or PackLeft() if assignment.scheduling_mode == "PackLeft" else None
            mark = Mark(assignment=assignment.name, taint_effect=effect)
            yield _Lot(group.name, mark, rule, sorted(node.name for node in members), state.columns)


def is_targeted(group: AssignmentGroup, labels: Mapping[str, str]) -> bool:
    excepted = group.except_labels and selects(terms_of(group.except_labels), labels)
    return selects(terms_of(group.target_labels), labels) and not excepted


def desired(assignment: Assignment, targeted: int) -> int:
    """How many of a group's nodes an assignment asks for."""
    return max(1, assignment.num_desired, scaled(targeted, assignment.percent_desired) // 100)


def _assign(
    group: AssignmentGroup, nodes: Sequence[NodeRecord]
) -> Iterator[tuple[Assignment, list[NodeRecord]]]:
    """Earlier assignments are filled first, and each keeps the nodes that it has where it can."""
    free = {node.name: node for node in nodes if is_targeted(group, node.labels)}
    quotas, left = [], len(free)
    for assignment in group.assignments:
        quotas.append(min(left, desired(assignment, len(free))))
        left -= quotas[-1]
    holders: dict[str | None, list[str]] = defaultdict(list)
    for node in free.values():
        holders[_held(node, group)].append(node.name)
    kept = [
        [free.pop(name) for name in holders[assignment.name][:quota]]
        for assignment, quota in zip(group.assignments, quotas, strict=True)
    ]
    for assignment, quota, members in zip(group.assignments, quotas, kept, strict=True):
        yield assignment, members + [free.pop(name) for name in list(free)[: quota - len(members)]]
    if group.default_assignment:
        yield group.default_assignment, list(free.values())
