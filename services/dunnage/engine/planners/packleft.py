"""Marks nodes with their assignments, and steers new workloads to the fullest of them."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from dunnage.engine.model.amounts import exact, scaled
from dunnage.engine.model.shape import shape_of
from dunnage.engine.planners import Plan
from dunnage.engine.planners.assignments import Allotment, effect_of, held_by, is_targeted
from dunnage.engine.planners.demand import Demand
from dunnage.engine.planners.memory.inspection import ByName
from dunnage.engine.planners.memory.news import RowFollower
from dunnage.engine.scoring.columns import EVERY_ROW, Columns, Mask, Scores
from dunnage.engine.state import State
from dunnage_schemas.model import Mark, PackState
from dunnage_schemas.policy import FLEET_GROUP, PackLeft, Policy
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
        # The policy that the lots were made for. It is None while they rest on more than the nodes' standing.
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
        self._policy, self._lots = policy, []
        names = sorted(state.nodes) if policy.pack_left or policy.assignment_groups else []
        if policy.pack_left:
            self._lots.append(_Lot(FLEET_GROUP, Mark(), policy.pack_left, names, nodes))
        for group in policy.assignment_groups:
            allotment = Allotment(state, group, [state.nodes[name] for name in names])
            if allotment.weighed_workloads:
                self._policy = None
            for assignment, members in allotment.members():
                rule = (
                    assignment.pack_left or PackLeft() if assignment.scheduling_mode == "PackLeft" else None
                )
                mark = Mark(assignment=assignment.name, taint_effect=effect_of(assignment))
                self._lots.append(_Lot(group.name, mark, rule, members, nodes))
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
        [(is_targeted(group, node.labels), held_by(node, group)) for group in policy.assignment_groups],
    )
