"""Translates a Kubernetes node into a node of the fleet."""

from collections.abc import Collection, Iterator

from dunnage.platforms.kubernetes.base import wire
from dunnage.platforms.kubernetes.base.kinds import CSI_NODES
from dunnage.platforms.kubernetes.translate import marks
from dunnage.platforms.kubernetes.translate.cluster_reader import ClusterReader
from dunnage.platforms.kubernetes.translate.devices import devices_among
from dunnage.platforms.kubernetes.translate.identity import identity
from dunnage.platforms.kubernetes.translate.requests import POD_COUNT, amounts
from dunnage.platforms.kubernetes.translate.volumes import ATTACHED, attach_limits
from dunnage_schemas.codec import convert
from dunnage_schemas.model import Node, Taint
from dunnage_schemas.quantities import NOTHING, WHOLE, Resources

_KEEP = ("cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt")
_WATERMARKED = ("cpu", "memory", "ephemeral-storage", POD_COUNT)
_NO_LIMIT = 1_000_000
# The kubelet's default.
_PODS_PER_NODE = 110


def node_of(
    node: wire.Node,
    cluster: ClusterReader,
    *,
    taken_over: Collection[str],
    pool_label: str,
    annotated: tuple[str, ...],
) -> Node:
    """Translate a node. Only the annotations that start with one of `annotated` are kept."""
    metadata, status = node.metadata, node.status
    groups = marks.our_groups(node, taken_over)
    limits = attach_limits(cluster.find(CSI_NODES, node.key))
    attachable = {
        ATTACHED + driver: limits.get(driver, _NO_LIMIT) * WHOLE for driver in cluster.limited_drivers()
    }
    ours = marks.is_our_cordon(node)
    allocatable = {**amounts(status.allocatable or status.capacity), **attachable}
    devices = devices_among(allocatable)
    capacity = Resources({name: amount for name, amount in allocatable.items() if name not in devices})
    return Node(
        **identity(node),
        capacity=capacity,
        devices=devices,
        no_watermark=tuple(name for name in capacity if name not in _WATERMARKED),
        labels=metadata.labels,
        taints=tuple(_taints(node, groups)),
        # A node that no kubelet has reported on is held back by its taints, as for kube-scheduler.
        ready=all(condition.status == "True" for condition in status.conditions if condition.type == "Ready"),
        cordoned=(node.spec.unschedulable and not ours) or metadata.deletion_timestamp is not None,
        pool=metadata.labels.get(pool_label) or None,
        keep=any(metadata.annotations.get(key) == "true" for key in _KEEP),
        shows=marks.showing(node, groups),
        provider_id=node.spec.provider_id or None,
        addresses=tuple(entry.address for entry in status.addresses if entry.type.endswith("IP")),
        annotations={key: value for key, value in metadata.annotations.items() if key.startswith(annotated)},
    )


def _taints(node: wire.Node, groups: Collection[str]) -> Iterator[Taint]:
    """Yield a node's taints, less our pack-left and closing taints, which are only for other schedulers."""
    hidden = {marks.PACK_PREFIX + group for group in groups} | marks.closing_keys(node)
    for taint in node.spec.taints:
        if taint.get("key") not in hidden:
            yield convert({part: value for part, value in taint.items() if value}, Taint)


def unreadable_node(node: wire.Object, cause: str) -> Node:
    """Return a stand-in for a node that cannot be translated. Its labels still give its pods' topology."""
    return Node(**identity(node), capacity=NOTHING, labels=node.metadata.labels, fault=cause)


def template_defaults(cluster: ClusterReader) -> Resources:
    """Return the resources that a new node will offer although no pool's template says so."""
    attachable = {ATTACHED + driver: _NO_LIMIT * WHOLE for driver in cluster.limited_drivers()}
    return Resources({POD_COUNT: _PODS_PER_NODE * WHOLE, **attachable})
