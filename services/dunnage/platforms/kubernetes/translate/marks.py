"""Reads and writes a node's marks, and whether it is closed, as labels, taints and annotations.

Marks have kube-valet's keys, and an annotation says which of them Dunnage wrote. A node is closed with a
taint of Dunnage's own, because a cordon is one flag that cannot say who set it.
"""

from collections.abc import Collection, Mapping
from typing import Any

from dunnage.platforms.kubernetes.base.wire import Node
from dunnage_schemas.model import Mark, Showing

ASSIGNMENT_PREFIX = "nag.assignments.kube-valet.io/"
PACK_PREFIX = "nag.packleft.scheduling.kube-valet.io/"
CORDON_TAINT = "node.kubernetes.io/unschedulable"
_CLOSED_TAINT = "dunnage/closed"
_GROUPS = "dunnage/groups"
# An earlier release closed a node with a cordon and this annotation, and a cluster may still have them.
_CORDONED = "dunnage/cordoned"
_PACK_EFFECTS = {"Avoid": "PreferNoSchedule", "Deny": "NoSchedule"}

Taints = list[dict[str, str | None]]


def marked_groups(node: Node) -> set[str]:
    """The groups whose labels or taints a node has, whoever wrote them."""
    keys = (*node.metadata.labels, *(taint.get("key") or "" for taint in node.spec.taints))
    return {key.partition("/")[2] for key in keys if key.startswith((ASSIGNMENT_PREFIX, PACK_PREFIX))}


def our_groups(node: Node, taken_over: Collection[str]) -> set[str]:
    """Return the groups that Dunnage marked a node for, and those of `taken_over` that anyone did."""
    written = set(filter(None, node.metadata.annotations.get(_GROUPS, "").split(",")))
    return written | marked_groups(node).intersection(taken_over)


def is_our_cordon(node: Node) -> bool:
    return node.spec.unschedulable and _CORDONED in node.metadata.annotations


def closing_keys(node: Node) -> set[str]:
    """The keys of the taints that a node has only if Dunnage has closed it."""
    return {_CLOSED_TAINT, CORDON_TAINT} if is_our_cordon(node) else {_CLOSED_TAINT}


def _labels_and_taints(marks: Mapping[str, Mark]) -> tuple[dict[str, str], Taints]:
    labels: dict[str, str] = {}
    taints: Taints = []
    for group, mark in sorted(marks.items()):
        for key, value, effect in (
            (ASSIGNMENT_PREFIX + group, mark.assignment, mark.taint_effect),
            (PACK_PREFIX + group, mark.pack_left, _PACK_EFFECTS.get(mark.pack_left or "")),
        ):
            if value is not None:
                labels[key] = value
                taints += [{"key": key, "value": value, "effect": effect}] if effect else []
    return labels, taints


def showing(node: Node, groups: Collection[str]) -> Showing:
    """Return what a node shows. A group whose labels and taints disagree gets an empty mark, to be mended."""
    labels, marks = node.metadata.labels, {}
    for group in groups:
        key, state = ASSIGNMENT_PREFIX + group, labels.get(PACK_PREFIX + group)
        effect: Any = next(iter(_effects(node, key)), None)
        pack_left: Any = state if state in ("Use", *_PACK_EFFECTS) else None
        mark = Mark(assignment=labels.get(key), taint_effect=effect, pack_left=pack_left)
        marks[group] = Mark() if _changes(node, {group}, {group: mark}) != ({}, None) else mark
    return Showing(marks=marks, closed=_shown_closed(node))


def _shown_closed(node: Node) -> bool | None:
    """Whether a node shows that it is closed. None means that it must be written again in either case."""
    effects = _effects(node, _CLOSED_TAINT)
    if _CORDONED in node.metadata.annotations or effects not in ([], ["NoSchedule"]):
        return None
    return bool(effects)


def is_closed(node: Node) -> bool:
    """Whether anything of Dunnage's keeps pods off the node, however it is written."""
    return is_our_cordon(node) or bool(_effects(node, _CLOSED_TAINT))


def _effects(node: Node, key: str) -> list[str | None]:
    return [taint.get("effect") for taint in node.spec.taints if taint.get("key") == key]


def _changes(
    node: Node, groups: Collection[str], marks: Mapping[str, Mark]
) -> tuple[dict[str, str | None], Taints | None]:
    """The labels to set or delete, and the whole new list of taints if it differs."""
    keys = {prefix + group for group in groups for prefix in (ASSIGNMENT_PREFIX, PACK_PREFIX)}
    labels, taints = _labels_and_taints(marks)
    relabelled = {key: labels.get(key) for key in keys if labels.get(key) != node.metadata.labels.get(key)}
    there = [{part: taint.get(part) for part in ("key", "value", "effect")} for taint in node.spec.taints]
    pairs = zip(node.spec.taints, there, strict=True)
    kept = [taint for taint, plain in pairs if plain["key"] not in keys or plain in taints]
    added = [taint for taint in taints if taint not in there]
    return relabelled, kept + added if added or len(kept) < len(there) else None


def patch_for(
    node: Node, groups: Collection[str], marks: Mapping[str, Mark], *, closed: bool
) -> dict[str, Any] | None:
    """A merge patch that leaves just `marks` of our `groups`, or None if nothing differs.

    It applies only to this version of the node, since it replaces the whole list of taints. A cordon of ours
    goes in the same patch that adds the taint, so a closed node is never open in between.
    """
    labels, taints = _changes(node, {*groups, *marks}, marks)
    if _shown_closed(node) is not closed:
        ours, so_far = closing_keys(node), node.spec.taints if taints is None else taints
        taints = [taint for taint in so_far if taint.get("key") not in ours]
        taints += [{"key": _CLOSED_TAINT, "effect": "NoSchedule"}] if closed else []
    spec: dict[str, Any] = {} if taints is None else {"taints": taints}
    if is_our_cordon(node):
        spec["unschedulable"] = None
    wanted = {_GROUPS: ",".join(sorted(marks)) or None, _CORDONED: None}
    annotations = {key: value for key, value in wanted.items() if node.metadata.annotations.get(key) != value}
    if not (labels or spec or annotations):
        return None
    return node.patch(labels=labels, annotations=annotations) | {"spec": spec}
