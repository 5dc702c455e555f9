"""Marks nodes with their assignments, and steers new workloads to the fullest of them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from dunnage.engine.model.amounts import exact, scaled
from dunnage.engine.model.shape import shape_of
from dunnage.engine.planners import Plan
from dunnage.engine.planners.assignments import Allotment, effect_of
from dunnage.engine.planners.demand import worth_trying
from dunnage.engine.rules.reservations import holder_of
from dunnage.engine.scoring.columns import Columns
from dunnage.engine.scoring.node_rows import EVERY_ROW, Mask, RowNumbers, Scores
from dunnage.engine.state import State
from dunnage_schemas.model import Mark, PackState
from dunnage_schemas.policy import FLEET_GROUP, PackLeft
from dunnage_schemas.proposals import Action, SetMarks

# A node's grade is the place of its state here.
_STATES: tuple[PackState | None, ...] = (None, "Use", "Avoid", "Deny")
_AVOID, _DENY = _STATES.index("Avoid"), _STATES.index("Deny")
Grades = NDArray[np.int8]


class _Members(NamedTuple):
    """The nodes that have one mark in a group, but for its pack-left state, in the order of their names."""

    group: str
    mark: Mark
    rule: PackLeft | None
    rows: RowNumbers


def plan_pack_left(state: State) -> Plan:
    """Only differences are written, and a node loses the marks of any group that no longer has it."""
    nodes, fullness = state.columns, state.columns.fullness()
    graded = [(members, _graded(members, nodes.open, fullness)) for members in _all_members(state)]
    denied = np.zeros(len(nodes), np.bool_)
    for members, grades in graded:
        denied[members.rows] |= grades == _DENY
    if denied.any():
        _open_for_waiting(state, denied)
    wanted: dict[str, dict[str, Mark]] = {name: {} for name in _marked(nodes)}
    for (group, mark, _, rows), grades in graded:
        grades[(grades == _DENY) & ~denied[rows]] = _AVOID
        marks = [replace(mark, pack_left=pack_state) for pack_state in _STATES]
        for row, grade in zip(rows.tolist(), grades.tolist(), strict=True):
            # A mark that would say nothing is not written.
            if grade or mark.assignment:
                wanted.setdefault(nodes.name(row), {})[group] = marks[grade]
    changed = sorted(name for name, marks in wanted.items() if state.nodes[name].marks != marks)
    return Plan([SetMarks(node=name, marks=wanted[name]) for name in changed])


def _all_members(state: State) -> Iterator[_Members]:
    policy, row_of = state.policy, state.columns.row_of

    def rows(names: list[str]) -> RowNumbers:
        return np.array([row_of[name] for name in names], np.intp)

    names = sorted(state.nodes) if policy.pack_left or policy.assignment_groups else []
    if policy.pack_left:
        yield _Members(FLEET_GROUP, Mark(), policy.pack_left, rows(names))
    for group in policy.assignment_groups:
        for assignment, members in Allotment(state, group, [state.nodes[name] for name in names]).members():
            rule = assignment.pack_left or PackLeft() if assignment.scheduling_mode == "PackLeft" else None
            mark = Mark(assignment=assignment.name, taint_effect=effect_of(assignment))
            yield _Members(group.name, mark, rule, rows(members))


def _graded(members: _Members, is_open: Mask, fullness: Scores) -> Grades:
    rule, rows, grades = members.rule, members.rows, np.zeros(len(members.rows), np.int8)
    if rule:
        places = np.flatnonzero(is_open[rows])
        use = fullness[rows[places]]
        using = max(1, int(np.count_nonzero(use > float(exact(rule.full_percent) / 100))))
        avoiding = max(1, rule.num_avoid, scaled(len(rows), rule.percent_avoid) // 100)
        # Each of the two lists takes a node one grade up.
        grades[places] = _DENY - _fullest(use, using + avoiding).astype(np.int8) - _fullest(use, using)
    return grades


def _fullest(use: Scores, count: int) -> Mask:
    """The `count` fullest nodes. Of nodes that are equally full, the later ones are chosen."""
    if count >= len(use):
        return np.ones(len(use), np.bool_)
    least = np.partition(use, -count)[-count]
    chosen: Mask = use > least
    chosen[np.flatnonzero(use == least)[np.count_nonzero(chosen) - count :]] = True
    return chosen


def _open_for_waiting(state: State, denied: Mask) -> None:
    """Where a waiting workload fits only Deny nodes, one of them is no longer denied.

    Another scheduler cannot use a Deny node at all. So the destinations of its workloads' moves open too,
    and its workloads count even if they are `blocked` by a constraint that Dunnage cannot model.
    """
    nodes = state.columns
    denied &= ~nodes.named(move.to for move in state.active_moves() if holder_of(state, move).foreign)
    waiting = (replace(other, blocked=None) if other.foreign else other for other in worth_trying(state))
    for shape in dict.fromkeys(map(shape_of, waiting)):
        rows = np.flatnonzero(state.pipeline.fitting(shape))
        if len(rows) and denied[rows].all():
            denied[nodes.by_name(rows)] = False


def withdraw_marks(state: State) -> list[Action]:
    """Remove all marks, since marks that nobody updates would steer workloads wrongly for good."""
    return [SetMarks(node=name, marks={}) for name in _marked(state.columns)]


def _marked(nodes: Columns) -> list[str]:
    return nodes.names(nodes.where("marked", lambda node: bool(node.marks), EVERY_ROW))
