"""Translates a pod into a workload."""

from collections.abc import Iterator

from dunnage.engine.model.shape import tolerates
from dunnage.platforms.kubernetes.base.kinds import NAMESPACES
from dunnage.platforms.kubernetes.base.settings import ClusterOptions
from dunnage.platforms.kubernetes.base.wire import Pod, Unreadable
from dunnage.platforms.kubernetes.translate import affinity, budgets, gangs, neon, owners
from dunnage.platforms.kubernetes.translate.cluster_reader import ClusterReader
from dunnage.platforms.kubernetes.translate.detachment import as_attached, detachment_of
from dunnage.platforms.kubernetes.translate.eviction import Eviction, eviction_of
from dunnage.platforms.kubernetes.translate.marks import CORDON_TAINT
from dunnage.platforms.kubernetes.translate.needs import Needs
from dunnage.platforms.kubernetes.translate.requests import ports_of, requests_of
from dunnage.platforms.kubernetes.translate.resource_claims import (
    add_resource_claims,
    extended_resource_obstacles,
)
from dunnage.platforms.kubernetes.translate.volumes import add_volumes
from dunnage_schemas.model import Taint, Workload
from dunnage_schemas.quantities import NOTHING, Duration, Resources

_NOT_READY = Taint(key="node.kubernetes.io/not-ready")
_PROTECTED = "dunnage/protected"
_DEFAULT_GRACE_SECONDS = 30
_YEAR_SECONDS = 365 * 86400


def takes_room(pod: Pod | Unreadable) -> bool:
    """Whether a pod counts. A finished one does not, nor does a terminating one that never had a node."""
    if isinstance(pod, Unreadable):
        return True
    finished = pod.status.phase in ("Succeeded", "Failed")
    return not finished and bool(pod.spec.node_name or not pod.metadata.deletion_timestamp)


def rejection_of(pod: Pod) -> str | None:
    """Why the kubelet refused to admit a pod, if it did.

    Kubelets have many reasons, and `Evicted` also ends pods that ran. But only a rejected pod is given a
    reason without ever getting containers, and only its message starts with these words.
    """
    status = pod.status
    if status.phase != "Failed" or not pod.spec.node_name:
        return None
    message = status.message.removeprefix("Pod was rejected: ")
    if message == status.message and (status.container_statuses or not status.reason):
        return None
    return ": ".join(filter(None, (status.reason, message)))[:1000]


def workload_of(pod: Pod, cluster: ClusterReader, options: ClusterOptions) -> Workload:
    if detachment := detachment_of(pod):
        pod = as_attached(pod, detachment)
    metadata, spec = pod.metadata, pod.spec
    needs, tolerations = _needs_of(pod, cluster), tuple(affinity.tolerations(pod))
    namespace = cluster.find(NAMESPACES, metadata.namespace)
    peer_rules = affinity.peer_rules(pod, namespaces_known=cluster.knows(NAMESPACES))
    daemon, machine = owners.is_daemon(pod), neon.machine_of(pod)
    # A daemon never moves, and a VM moves by live migration.
    replica = not (daemon or machine)
    membership = gangs.membership_of(pod, cluster)
    eviction = eviction_of(pod, cluster, in_gang=any(membership)) if replica else Eviction()
    foreign = _is_foreign(pod, options)
    # In a cluster that Dunnage schedules, the nomination of one of its own pods is its own write.
    is_nominated = not spec.node_name and (foreign or options.sole_scheduler)
    workload = Workload(
        **pod.identity,
        requests=Resources(needs.requests),
        volume_claims=tuple(needs.volume_claims),
        device_claims=tuple(needs.device_claims),
        shared=needs.shared,
        node=spec.node_name or None,
        selector=dict(spec.node_selector),
        tolerations=tolerations,
        migratable=not (daemon or eviction.pinned),
        migrating=detachment is not None,
        detached_for=detachment.move if detachment else None,
        priority=spec.priority,
        preempts=spec.preemption_policy != "Never",
        preemptible=not daemon,
        protected=not daemon and metadata.annotations.get(_PROTECTED) == "true",
        gang=membership.gang,
        runtime=_runtime(pod),
        grace_period=_grace_period(pod),
        budgets=tuple(sorted(budgets.covering(pod, cluster))),
        nominated=(pod.status.nominated_node_name or None) if is_nominated else None,
        created_at=metadata.creation_timestamp,
        project=metadata.namespace,
        labels=metadata.labels | needs.labels,
        project_labels=(namespace.metadata.labels if namespace else {})
        | {affinity.NAMESPACE_LABEL: metadata.namespace},
        node_affinity=(*affinity.node_rules(pod), *needs.node_rules),
        peer_affinity=(*peer_rules, *needs.peer_rules),
        spread=tuple(affinity.spread_rules(pod)),
        ports=ports_of(pod),
        tolerates_cordon=any(tolerates(toleration, Taint(key=CORDON_TAINT)) for toleration in tolerations),
        tolerates_unready=any(tolerates(toleration, _NOT_READY) for toleration in tolerations),
        service=owners.service_of(pod, cluster) if replica else None,
        ready=not replica or _is_ready(pod),
        blocked="; ".join((*_waits(pod, membership), *needs.obstacles))[:1000] or None,
        **eviction._asdict(),
        foreign=foreign,
        daemon=daemon,
        daemon_set=owners.daemon_set_of(pod) if daemon else None,
        ballast=metadata.namespace in options.settings.ignored_namespaces,
        ending=metadata.deletion_timestamp is not None,
        lineage=None if daemon else owners.lineage_of(pod),
    )
    return neon.as_runner(workload, pod, machine, cluster) if machine else workload


def _needs_of(pod: Pod, cluster: ClusterReader) -> Needs:
    needs = Needs(requests=requests_of(pod))
    needs.obstacles += extended_resource_obstacles(needs.requests, cluster)
    if pod.spec.volumes:
        add_volumes(needs, pod, cluster)
    if pod.spec.resource_claims:
        add_resource_claims(needs, pod, cluster)
    return needs


def _is_ready(pod: Pod) -> bool:
    """Whether a pod is ready. It also is if a file gives it no status, or only says that it is running."""
    status = pod.status
    if not pod.spec.node_name or (status.phase in ("", "Running") and not status.conditions):
        return True
    return status.condition("Ready").status == "True"


def _runtime(pod: Pod) -> Duration | None:
    seconds = pod.spec.active_deadline_seconds or 0
    return Duration(seconds=seconds) if 0 < seconds <= _YEAR_SECONDS else None


def _grace_period(pod: Pod) -> Duration | None:
    seconds = min(pod.spec.termination_grace_period_seconds, _YEAR_SECONDS)
    return Duration(seconds=seconds) if seconds > _DEFAULT_GRACE_SECONDS else None


def _waits(pod: Pod, membership: gangs.Membership) -> Iterator[str]:
    spec = pod.spec
    if spec.scheduling_gates:
        yield f"it waits for its scheduling gates: {', '.join(gate.name for gate in spec.scheduling_gates)}"
    if membership.obstacle and not spec.node_name:
        yield membership.obstacle


def _is_foreign(pod: Pod | Unreadable, options: ClusterOptions) -> bool:
    scheduler = pod.scheduler_name if isinstance(pod, Unreadable) else pod.spec.scheduler_name
    return not options.sole_scheduler and scheduler not in options.settings.scheduler_names


def unreadable_workload(pod: Pod | Unreadable, cause: str, options: ClusterOptions) -> Workload:
    """Return a stand-in for a pod that cannot be translated. It is never placed, moved or evicted."""
    return Workload(
        **pod.identity,
        requests=NOTHING,
        node=(pod.node_name if isinstance(pod, Unreadable) else pod.spec.node_name) or None,
        project=pod.metadata.namespace or None,
        preemptible=False,
        blocked=f"it could not be read: {cause}",
        foreign=_is_foreign(pod, options),
    )
