"""Shares nodes among assignments, and steers new workloads to the fullest of them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from dunnage.engine.amounts import exact, scaled
from dunnage.engine.planners import Plan
from dunnage.engine.planners.headroom import waiting
from dunnage.engine.shape import selects, shape_of, terms_of
from dunnage.engine.state import State
from dunnage_schemas.model import Mark, PackState
from dunnage_schemas.policy import FLEET_GROUP, Assignment, AssignmentGroup, PackLeft
from dunnage_schemas.proposals import Action, SetMarks
from dunnage_schemas.records import NodeRecord

Marks = dict[str, dict[str, Mark]]


def plan_pack_left(state: State) -> Plan:
    """Only differences are written, and a node loses the marks of any group that no longer has it."""
    marks: Marks = defaultdict(dict)
    nodes = [node for _, node in sorted(state.nodes.items())]
    if state.policy.pack_left:
        for name, pack_state in _states(state, nodes, state.policy.pack_left).items():
            marks[name][FLEET_GROUP] = Mark(pack_left=pack_state)
    for group in state.policy.assignment_groups:
        for assignment, members in _assign(group, nodes):
            packed = assignment.scheduling_mode == "PackLeft"
            states = _states(state, members, assignment.pack_left or PackLeft()) if packed else {}
            effect = assignment.taint_effect if assignment.mode == "LabelAndTaint" else None
            for node in members:
                marks[node.name][group.name] = Mark(
                    assignment=assignment.name, taint_effect=effect, pack_left=states.get(node.name)
                )
    if marks:
        _open_for_waiting(state, marks)
    return Plan(
        [SetMarks(node=node.name, marks=marks[node.name]) for node in nodes if node.marks != marks[node.name]]
    )


def withdraw_marks(state: State) -> list[Action]:
    """Marks that nobody keeps up would steer workloads wrongly for good."""
    return [SetMarks(node=name, marks={}) for name, node in sorted(state.nodes.items()) if node.marks]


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
        holders[node.marks[group.name].assignment if group.name in node.marks else None].append(node.name)
    kept = [
        [free.pop(name) for name in holders[assignment.name][:quota]]
        for assignment, quota in zip(group.assignments, quotas, strict=True)
    ]
    for assignment, quota, members in zip(group.assignments, quotas, kept, strict=True):
        yield assignment, members + [free.pop(name) for name in list(free)[: quota - len(members)]]
    if group.default_assignment:
        yield group.default_assignment, list(free.values())


def _states(state: State, members: Sequence[NodeRecord], rule: PackLeft) -> dict[str, PackState]:
    nodes = state.columns
    fullness = nodes.fullness().tolist()
    rows = ((nodes.row_of[node.name], node.name) for node in members)
    ranked = sorted(((fullness[row], name) for row, name in rows if nodes.open[row]), reverse=True)
    full = float(exact(rule.full_percent) / 100)
    using = max(1, sum(use > full for use, _ in ranked))
    avoiding = max(1, rule.num_avoid, scaled(len(members), rule.percent_avoid) // 100)
    return {
        name: "Use" if place < using else "Avoid" if place < using + avoiding else "Deny"
        for place, (_, name) in enumerate(ranked)
    }


def _open_for_waiting(state: State, marks: Marks) -> None:
    """Where a waiting workload fits only Deny nodes, one of them becomes Avoid.

    Another scheduler cannot use a Deny node at all. So the destinations of its workloads' moves open too, and
    what only Dunnage cannot model does not count against a workload of its.
    """
    nodes = state.columns
    denied = np.zeros(len(nodes), np.bool_)
    for name, marked in marks.items():
        denied[nodes.row_of[name]] = any(mark.pack_left == "Deny" for mark in marked.values())

    def admit(name: str) -> None:
        denied[nodes.row_of[name]] = False
        for group, mark in marks[name].items():
            if mark.pack_left == "Deny":
                marks[name][group] = replace(mark, pack_left="Avoid")

    for move in state.active_moves():
        if state.workloads[move.holder].foreign and move.to in marks:
            admit(move.to)
    shapes = (shape_of(replace(one, blocked=None) if one.foreign else one) for one in waiting(state))
    for shape in dict.fromkeys(shapes):
        fits = state.pipeline.fitting(shape)
        if fits.any() and denied[fits].all():
            admit(nodes.name(nodes.by_name(np.flatnonzero(fits))))
