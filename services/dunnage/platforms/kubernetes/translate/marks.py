"""Marks and cordons as a node's labels, taints and annotations, under kube-valet's keys.

Annotations say which of them Dunnage wrote, so that kube-valet's and an operator's own are left alone.
"""

from collections.abc import Collection, Mapping
from typing import Any, cast

from dunnage.platforms.kubernetes.wire import Node
from dunnage_schemas.model import Mark, Showing

ASSIGNMENT_PREFIX = "nag.assignments.kube-valet.io/"
PACK_PREFIX = "nag.packleft.scheduling.kube-valet.io/"
CORDON_TAINT = "node.kubernetes.io/unschedulable"
_GROUPS = "dunnage/groups"
_CORDONED = "dunnage/cordoned"
_PACK_EFFECTS = {"Avoid": "PreferNoSchedule", "Deny": "NoSchedule"}

Taints = list[dict[str, str | None]]


def marked_groups(node: Node) -> set[str]:
    """The groups whose labels or taints a node has, whoever wrote them."""
    keys = (*node.metadata.labels, *(taint.get("key") or "" for taint in node.spec.taints))
    return {key.partition("/")[2] for key in keys if key.startswith((ASSIGNMENT_PREFIX, PACK_PREFIX))}


def our_groups(node: Node, taken_over: Collection[str]) -> set[str]:
    """Those that Dunnage has marked a node for, and those of `taken_over` that the node is marked for."""
    written = set(filter(None, node.metadata.annotations.get(_GROUPS, "").split(",")))
    return written | marked_groups(node).intersection(taken_over)


def is_our_cordon(node: Node) -> bool:
    return node.spec.unschedulable and _CORDONED in node.metadata.annotations


def _spelled(marks: Mapping[str, Mark]) -> tuple[dict[str, str], Taints]:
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
    """A group whose labels and taints disagree shows an empty mark, so that it is written again."""
    labels, marks = node.metadata.labels, {}
    for group in groups:
        key, state = ASSIGNMENT_PREFIX + group, labels.get(PACK_PREFIX + group)
        mark = Mark(
            assignment=labels.get(key),
            taint_effect=cast(
                Any, next((t.get("effect") for t in node.spec.taints if t.get("key") == key), None)
            ),
            pack_left=cast(Any, state) if state in ("Use", *_PACK_EFFECTS) else None,
        )
        marks[group] = Mark() if _changes(node, {group}, {group: mark}) != ({}, None) else mark
    # An annotation that outlived its cordon would claim the next one that an operator sets.
    stale = _CORDONED in node.metadata.annotations and not node.spec.unschedulable
    return Showing(marks=marks, closed=None if stale else is_our_cordon(node))


def _changes(
    node: Node, groups: Collection[str], marks: Mapping[str, Mark]
) -> tuple[dict[str, str | None], Taints | None]:
    """The labels to set or delete, and the whole new list of taints if it differs."""
    keys = {prefix + group for group in groups for prefix in (ASSIGNMENT_PREFIX, PACK_PREFIX)}
    labels, taints = _spelled(marks)
    relabelled = {key: labels.get(key) for key in keys if labels.get(key) != node.metadata.labels.get(key)}
    there = [{part: taint.get(part) for part in ("key", "value", "effect")} for taint in node.spec.taints]
    kept = [
        taint
        for taint, plain in zip(node.spec.taints, there, strict=True)
        if plain["key"] not in keys or plain in taints
    ]
    added = [taint for taint in taints if taint not in there]
    return relabelled, kept + added if added or len(kept) < len(there) else None


def patch_for(
    node: Node, groups: Collection[str], marks: Mapping[str, Mark], *, closed: bool
) -> dict[str, Any] | None:
    """A merge patch that leaves just `marks` of our `groups`, or None if nothing differs.

    It applies only to this version of the node, since it replaces the whole list of taints.
    """
    labels, taints = _changes(node, {*groups, *marks}, marks)
    spec: dict[str, Any] = {} if taints is None else {"taints": taints}
    cordoning = closed and (is_our_cordon(node) or not node.spec.unschedulable)
    if cordoning != is_our_cordon(node):
        spec["unschedulable"] = cordoning or None
    wanted = {_GROUPS: ",".join(sorted(marks)) or None, _CORDONED: "true" if cordoning else None}
    annotations = {key: value for key, value in wanted.items() if node.metadata.annotations.get(key) != value}
    if not (labels or spec or annotations):
        return None
    metadata = {
        "resourceVersion": node.metadata.resource_version,
        "labels": labels,
        "annotations": annotations,
    }
    return {"metadata": metadata, "spec": spec}
