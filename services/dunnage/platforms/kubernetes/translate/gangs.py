"""Works out which gang a pod is in, by any of the APIs that say so, and how many must start together."""

from collections import Counter
from datetime import datetime
from math import inf
from typing import NamedTuple

from dunnage.platforms.kubernetes.base.kinds import (
    GROUP_SETS,
    NATIVE_POD_GROUPS,
    PLUGIN_POD_GROUPS,
    PODS,
    SUCCEEDED_PODS,
    VOLCANO_POD_GROUPS,
    Kind,
)
from dunnage.platforms.kubernetes.base.wire import Object, Pod
from dunnage.platforms.kubernetes.base.wire_batch import GroupSet, PodGroup, SucceededPod
from dunnage.platforms.kubernetes.translate.cluster_reader import ClusterReader
from dunnage.platforms.kubernetes.translate.owners import controller_of
from dunnage_schemas.model import MAX_GANG, Gang

_PLUGIN_LABEL = "scheduling.x-k8s.io/pod-group"
_VOLCANO_ANNOTATION = "scheduling.k8s.io/group-name"
_VOLCANO_TASK = "volcano.sh/task-spec"
_KUEUE = "kueue.x-k8s.io/"
# Kueue admits such a group before all its pods exist, and the later ones may wait for the first to run.
_STARTS_IN_TURN = f"{_KUEUE}pod-group-fast-admission", f"{_KUEUE}pod-group-serving"


class Reference(NamedTuple):
    """How a pod names its group."""

    namespace: str
    name: str
    # The kinds of object that may describe the group. Kueue's groups are described by their pods alone.
    kinds: tuple[Kind[PodGroup | GroupSet], ...] = ()

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


class Membership(NamedTuple):
    gang: Gang | None = None
    # Why the pod's group is unknown or cannot be honoured. Such a pod is not placed.
    obstacle: str | None = None


class _Terms(NamedTuple):
    """What a group asks for."""

    min: int = 0
    topology_key: str | None = None
    obstacle: str | None = None
    # The least number of members that each task must have among the first `min`.
    tasks: tuple[tuple[str, int], ...] = ()


def reference_of(pod: Pod | SucceededPod) -> Reference | None:
    """Volcano comes last, since its controller gives a group to every pod that has none."""
    namespace, labels, annotations = pod.metadata.namespace, pod.metadata.labels, pod.metadata.annotations
    if (group := pod.spec.scheduling_group) and group.pod_group_name:
        return Reference(namespace, group.pod_group_name, NATIVE_POD_GROUPS)
    if part := pod.spec.workload_ref:
        name = f"{part.name}/{part.pod_group}/{part.pod_group_replica_key}".removesuffix("/")
        return Reference(namespace, name, (GROUP_SETS,))
    if name := labels.get(_PLUGIN_LABEL, ""):
        return Reference(namespace, name, (PLUGIN_POD_GROUPS,))
    name = labels.get(f"{_KUEUE}pod-group-name", "")
    if name and "true" not in map(annotations.get, _STARTS_IN_TURN):
        return Reference(namespace, name)
    name = annotations.get(_VOLCANO_ANNOTATION, "")
    return Reference(namespace, name, (VOLCANO_POD_GROUPS,)) if name else None


def topology_wish(pod: Pod) -> str:
    """Return the label that Kueue's annotation requires, and the set of pods that it does so for."""
    annotations = pod.metadata.annotations
    pod_set = annotations.get(f"{_KUEUE}podset-group-name") or annotations.get(f"{_KUEUE}role-hash", "")
    return f"{annotations.get(f'{_KUEUE}podset-required-topology', '')} {pod_set}"


def membership_of(pod: Pod, cluster: ClusterReader) -> Membership:
    if (reference := reference_of(pod)) is None:
        return Membership()
    terms = cluster.cached(_described_terms, reference) if reference.kinds else _kueue_terms(pod)
    if terms.obstacle and not terms.min:
        return Membership(obstacle=terms.obstacle)
    if terms.tasks and pod.key in cluster.cached(_spare_members, reference):
        return Membership(obstacle=f"each task of its PodGroup {reference.name} must first have its minimum")
    topology_key = terms.topology_key or _common_topology(reference, cluster)
    if terms.min <= 1 and not topology_key:
        return Membership(obstacle=terms.obstacle)
    needed, obstacle = max(1, terms.min - cluster.cached(_count_succeeded, reference.key)), terms.obstacle
    if needed > MAX_GANG:
        obstacle = f"its gang {reference.name} needs {needed} members, and the limit is {MAX_GANG}"
    return Membership(
        Gang(name=reference.name, min=min(needed, MAX_GANG), topology_key=topology_key), obstacle
    )


def _kueue_terms(pod: Pod) -> _Terms:
    annotation = f"{_KUEUE}pod-group-total-count"
    total = pod.metadata.annotations.get(annotation, "")
    if total.isdecimal() and len(total) < 10:
        return _Terms(int(total))
    return _Terms(obstacle=f"it is in a pod group, and its annotation {annotation} is not a number")


def _described_terms(cluster: ClusterReader, reference: Reference) -> _Terms:
    name, _, part = reference.name.partition("/")
    subject = f"its {reference.kinds[0].name} {name}"
    for kind in reference.kinds:
        try:
            found = cluster.find(kind, f"{reference.namespace}/{name}")
        except ValueError as error:
            return _Terms(obstacle=str(error))
        if isinstance(found, PodGroup):
            return _pod_group_terms(found, subject)
        if found:
            wanted = part.partition("/")[0]
            group = next((group for group in found.spec.pod_groups if group.name == wanted), None)
            missing = _Terms(obstacle=f"{subject} has no pod group {wanted}")
            return _Terms(group.policy.gang.min_count) if group else missing
    # A label or an annotation means nothing in a cluster that lacks its API.
    if reference.kinds[0] in (PLUGIN_POD_GROUPS, VOLCANO_POD_GROUPS) and cluster.lacks(reference.kinds[0]):
        return _Terms()
    if any(map(cluster.knows, reference.kinds)):
        return _Terms(obstacle=f"{subject} was not found")
    return _Terms(obstacle=f"{subject} was not found, since no {reference.kinds[0].resource} were read")


def _pod_group_terms(group: PodGroup, subject: str) -> _Terms:
    spec, obstacle = group.spec, None
    networks = spec.network_topology, *(part.network_topology for part in spec.sub_group_policy)
    if any(network and network.mode == "hard" for network in networks):
        obstacle = f"{subject} has a hard networkTopology, which Dunnage does not model"
    topology_key = next((constraint.key for constraint in spec.scheduling_constraints.topology), None)
    least = max(spec.min_member, spec.scheduling_policy.gang.min_count, 0)
    tasks = {task: count for task, count in spec.min_task_member.items() if count > 0}
    # Volcano disregards the tasks' minimums if together they are more than the group's.
    return _Terms(least, topology_key, obstacle, tuple(tasks.items()) if sum(tasks.values()) <= least else ())


def _spare_members(cluster: ClusterReader, reference: Reference) -> frozenset[str]:
    """The waiting pods that stay out of a gang until each task has its minimum.

    That leaves the oldest of each task, and as many others as the gang needs beyond the tasks' minimums.
    So the gang cannot reach its own minimum unless every task does.
    """
    terms = _described_terms(cluster, reference)
    living = [pod for pod in _living(cluster, reference.key) if not pod.metadata.deletion_timestamp]
    started = [*_succeeded(cluster, reference.key), *(pod for pod in living if pod.spec.node_name)]
    if not (lacking := Counter(dict(terms.tasks)) - Counter(map(_task, started))):
        return frozenset()
    others, spare = max(0, terms.min - len(started) - lacking.total()), []
    waiting = (pod for pod in living if not pod.spec.node_name)
    for pod in sorted(waiting, key=lambda pod: (_seconds(pod.metadata.creation_timestamp, inf), pod.key)):
        if lacking[_task(pod)]:
            lacking[_task(pod)] -= 1
        else:
            spare.append(pod.key)
    return frozenset(spare[others:])


def _task(pod: Object) -> str:
    return pod.metadata.annotations.get(_VOLCANO_TASK) or pod.metadata.labels.get(_VOLCANO_TASK, "")


def _common_topology(reference: Reference, cluster: ClusterReader) -> str | None:
    """Kueue's annotation is about one pod set, so it holds for a gang only if that has no other."""
    wishes = cluster.topology_wishes(reference.key)
    return (wishes[0].partition(" ")[0] or None) if len(wishes) == 1 else None


def _count_succeeded(cluster: ClusterReader, key: str) -> int:
    return len(_succeeded(cluster, key))


def _living(cluster: ClusterReader, key: str) -> list[Pod]:
    return list(filter(None, (cluster.find_readable(PODS, name) for name in cluster.members_of(key))))


def _succeeded(cluster: ClusterReader, key: str) -> list[SucceededPod]:
    """Return the members that have done their part of the gang's present run.

    A group's name may be used again while the pods of an earlier run are still listed. The present run is
    that of the living members' controllers, and includes every pod that ended after it began.
    """
    listed = (cluster.find_readable(SUCCEEDED_PODS, name) for name in cluster.succeeded_in(key))
    if not (succeeded := list(filter(None, listed))):
        return []
    living = _living(cluster, key)
    controllers = set(map(_controller, living))
    run: list[Object] = [*living, *(pod for pod in succeeded if _controller(pod) in controllers)]
    began = min((_seconds(pod.metadata.creation_timestamp, inf) for pod in run), default=inf)
    return [pod for pod in succeeded if _controller(pod) in controllers or _ended_at(pod) > began]


def _controller(pod: Object) -> str | None:
    owner = controller_of(pod)
    return (owner.uid or owner.name) if owner else None


def _ended_at(pod: SucceededPod) -> float:
    return max((_seconds(each.last_transition_time, -inf) for each in pod.status.conditions), default=-inf)


def _seconds(moment: datetime | None, unknown: float) -> float:
    return moment.timestamp() if moment else unknown


def awaits_queue(group: PodGroup) -> bool:
    """Whether the controller of a Volcano PodGroup's job makes no pods until the scheduler lets it."""
    return group.status.phase in ("", "Pending") and not group.metadata.deletion_timestamp
