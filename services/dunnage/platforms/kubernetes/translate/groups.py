"""Translates kube-valet's NodeAssignmentGroup objects, and works out their finalizers and status."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from dunnage.engine.planners.assignments import desired, is_targeted
from dunnage.platforms.kubernetes.base.wire import Custom, Object
from dunnage.platforms.kubernetes.translate.marks import ASSIGNMENT_PREFIX
from dunnage_schemas.codec import convert
from dunnage_schemas.model import Node
from dunnage_schemas.policy import Assignment, AssignmentGroup

_FINALIZER = "nag.finalizer.kube-valet.io"
_PACK_FINALIZER = "packleft.nag.finalizer.kube-valet.io"
# This annotation says that Dunnage, and not kube-valet, manages a group.
_MANAGED = "dunnage/managed"
_PROTECTED = {"nags.kube-valet.io/protected": "true"}
_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")


def group_of(source: Custom) -> AssignmentGroup:
    spec = source.spec
    fields = {
        "name": source.key,
        "targetLabels": spec.get("targetLabels") or {},
        "exceptLabels": _PROTECTED,
        "assignments": [_assignment(given) for given in spec.get("assignments") or ()],
        "defaultAssignment": _assignment(default) if (default := spec.get("defaultAssignment")) else None,
    }
    group = convert(fields, AssignmentGroup, strict=False)
    for name in (group.name, *(assignment.name for assignment in _all_assignments(group))):
        if not _LABEL_VALUE.fullmatch(name):
            raise ValueError(f"the name {name!r} cannot be part of a label")
    return group


def _assignment(given: Any) -> Any:
    """Drop the empty fields, which kube-valet takes for the default."""
    return {key: value for key, value in given.items() if value not in ("", None)}


def is_managed(source: Object) -> bool:
    return _MANAGED in source.metadata.annotations


def ownership_patch(source: Object, group: AssignmentGroup | None) -> dict[str, Any] | None:
    """Return the patch that takes a group over or, without `group`, gives it up. None if it is done."""
    metadata = source.metadata
    finalizers = [name for name in metadata.finalizers if name not in (_FINALIZER, _PACK_FINALIZER)]
    if group:
        packs = any(assignment.scheduling_mode for assignment in _all_assignments(group))
        finalizers += [_FINALIZER, _PACK_FINALIZER] if packs else [_FINALIZER]
    if set(finalizers) == set(metadata.finalizers) and is_managed(source) == bool(group):
        return None
    return source.patch(finalizers=finalizers, annotations={_MANAGED: "true" if group else None})


def status_of(group: AssignmentGroup | None, fault: str | None, nodes: Iterable[Node]) -> dict[str, Any]:
    """Return a group's status, by the labels that the nodes really have. A null field is to be deleted."""
    if group is None:
        return {"state": "Error", "message": fault}
    matched = [node for node in nodes if is_targeted(group, node.labels)]
    assigned = Counter(node.labels.get(ASSIGNMENT_PREFIX + group.name) for node in matched)
    short = [entry.name for entry in group.assignments if assigned[entry.name] < desired(entry, len(matched))]
    names = [assignment.name for assignment in _all_assignments(group)]
    return {
        "numMatched": len(matched),
        "state": "Error" if fault else "NotSatisfied" if short else "Satisfied",
        "message": fault or (f"too few nodes for {', '.join(short)}" if short else None),
        "assignments": [{"name": name, "numAssigned": assigned[name]} for name in names],
    }


def _all_assignments(group: AssignmentGroup) -> Iterable[Assignment]:
    return filter(None, (*group.assignments, group.default_assignment))
