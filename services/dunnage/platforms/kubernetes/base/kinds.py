"""The kinds of object that Dunnage reads, where they are served, and how one is decoded."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from dunnage.platforms.kubernetes.base import wire, wire_batch, wire_devices, wire_storage
from dunnage.platforms.kubernetes.base.wire import Metadata, Object, Unreadable

W = TypeVar("W", bound=Object, covariant=True)
# This annotation of a DaemonSet counts the changes of its template.
TEMPLATE_GENERATION = "deprecated.daemonset.template.generation"


@dataclass(frozen=True, eq=False)
class Kind(Generic[W]):
    name: str
    # The group and version, as in an object's `apiVersion`.
    api: str
    plural: str
    shape: type[W]
    # A cluster need not have an optional kind, and Dunnage need not be allowed to read it.
    optional: bool = False
    field_selector: str = ""
    # If this is set, no other annotation is kept. Tools copy whole manifests there, secrets included.
    annotations: tuple[str, ...] | None = None

    @property
    def resource(self) -> str:
        """The plural, with the API group if other groups are known to use that plural too."""
        is_shared = self.plural in ("podgroups", "workloads")
        return f"{self.plural}.{self.api.partition('/')[0]}" if is_shared else self.plural

    def path(self, key: str = "", subresource: str = "") -> str:
        """Return the path of all objects, of those in `namespace/`, or of one object or its subresource."""
        namespace, _, name = key.rpartition("/")
        root = "/apis" if "/" in self.api else "/api"
        scope = namespace and "namespaces/" + quote(namespace, "")
        return "/".join(filter(None, (root, self.api, scope, self.plural, quote(name, ""), subresource)))

    def decode(self, payload: bytes | msgspec.Raw) -> W | Unreadable:
        """Decode an object. Text may stand for a number or a boolean, and null for an absent field."""
        item = self._decode_whole(payload)
        if self.annotations is None:
            return item
        kept = {key: value for key, value in item.metadata.annotations.items() if key in self.annotations}
        return replace(item, metadata=replace(item.metadata, annotations=kept))

    def _decode_whole(self, payload: bytes | msgspec.Raw) -> W | Unreadable:
        try:
            return msgspec.json.decode(payload, type=self.shape)
        except msgspec.ValidationError:
            tree = without_nulls(msgspec.json.decode(payload))
        try:
            return msgspec.convert(tree, self.shape, strict=False)
        except msgspec.ValidationError as error:
            return _unreadable(tree, str(error))


def without_nulls(tree: Any, verbatim: str = "") -> Any:
    """Drop the null fields of a document, except inside the fields that are named `verbatim`."""
    if isinstance(tree, dict):
        present = ((key, value) for key, value in tree.items() if value is not None)
        return {key: value if key == verbatim else without_nulls(value, verbatim) for key, value in present}
    return [without_nulls(item, verbatim) for item in tree] if isinstance(tree, list) else tree


def _unreadable(tree: Any, cause: str) -> Unreadable:
    def text(section: str, key: str) -> str:
        part = tree.get(section) if isinstance(tree, dict) else None
        return str(part.get(key, "")) if isinstance(part, dict) else ""

    try:
        metadata = msgspec.convert(tree["metadata"], Metadata, strict=False)
    except (msgspec.ValidationError, KeyError, TypeError):
        names = {key: text("metadata", key) for key in ("name", "namespace", "uid", "resourceVersion")}
        metadata = msgspec.convert(names, Metadata)
    node, scheduler = text("spec", "nodeName"), text("spec", "schedulerName")
    return Unreadable(metadata=metadata, cause=cause, node_name=node, scheduler_name=scheduler)


_STORAGE, _RESOURCE = "storage.k8s.io/v1", "resource.k8s.io/v1"
NODES = Kind("Node", "v1", "nodes", wire.Node)
PODS = Kind("Pod", "v1", "pods", wire.Pod, field_selector="status.phase!=Succeeded")
NAMESPACES = Kind("Namespace", "v1", "namespaces", Object)
CLAIMS = Kind("PersistentVolumeClaim", "v1", "persistentvolumeclaims", wire_storage.Claim)
VOLUMES = Kind("PersistentVolume", "v1", "persistentvolumes", wire_storage.Volume)
CSI_NODES = Kind("CSINode", _STORAGE, "csinodes", wire_storage.CsiNode)
STORAGE_CLASSES = Kind("StorageClass", _STORAGE, "storageclasses", wire_storage.StorageClass, optional=True)
CSI_DRIVERS = Kind("CSIDriver", _STORAGE, "csidrivers", wire_storage.CsiDriver, optional=True)
CAPACITIES = Kind("CSIStorageCapacity", _STORAGE, "csistoragecapacities", wire_storage.StorageCapacity, True)
ATTACHMENTS = Kind("VolumeAttachment", _STORAGE, "volumeattachments", wire_storage.Attachment, optional=True)
RESOURCE_CLAIMS = Kind(
    "ResourceClaim", _RESOURCE, "resourceclaims", wire_devices.ResourceClaim, optional=True
)
DEVICE_CLASSES = Kind("DeviceClass", _RESOURCE, "deviceclasses", wire_devices.DeviceClass, optional=True)
SLICES = Kind("ResourceSlice", _RESOURCE, "resourceslices", wire_devices.Slice, optional=True)
BUDGETS = Kind("PodDisruptionBudget", "policy/v1", "poddisruptionbudgets", wire.Budget, optional=True)
DEPLOYMENTS = Kind("Deployment", "apps/v1", "deployments", wire.Replicated, optional=True, annotations=())
REPLICA_SETS = Kind("ReplicaSet", "apps/v1", "replicasets", wire.Replicated, optional=True, annotations=())
STATEFUL_SETS = Kind("StatefulSet", "apps/v1", "statefulsets", wire.Replicated, optional=True, annotations=())
DAEMON_SETS = Kind(
    "DaemonSet", "apps/v1", "daemonsets", wire.DaemonSet, optional=True, annotations=(TEMPLATE_GENERATION,)
)
RUNTIME_CLASSES = Kind("RuntimeClass", "node.k8s.io/v1", "runtimeclasses", wire.RuntimeClass, optional=True)
LIMIT_RANGES = Kind("LimitRange", "v1", "limitranges", wire.LimitRange, optional=True)
SERVICES = Kind("Service", "v1", "services", wire.Service, optional=True)
QUOTAS = Kind("ResourceQuota", "v1", "resourcequotas", wire.Quota, optional=True)
GROUPS = Kind(
    "NodeAssignmentGroup", "assignments.kube-valet.io/v1alpha1", "nodeassignmentgroups", wire.Custom, True
)
MIGRATIONS = Kind("VirtualMachineMigration", "vm.neon.tech/v1", "virtualmachinemigrations", wire.Custom, True)
MACHINES = Kind("VirtualMachine", "vm.neon.tech/v1", "virtualmachines", wire.Machine, optional=True)
# The watch of `PODS` does not say whether a pod that leaves it has succeeded, and a gang needs to know.
SUCCEEDED_PODS = Kind(
    "SucceededPod",
    "v1",
    "pods",
    wire_batch.SucceededPod,
    optional=True,
    field_selector="status.phase=Succeeded",
)
_PLUGINS, _SCHEDULING = "scheduling.x-k8s.io/v1alpha1", "scheduling.k8s.io"


def _pod_groups(api: str) -> Kind[wire_batch.PodGroup]:
    return Kind("PodGroup", api, "podgroups", wire_batch.PodGroup, optional=True, annotations=())


PLUGIN_POD_GROUPS = _pod_groups(_PLUGINS)
VOLCANO_POD_GROUPS = _pod_groups("scheduling.volcano.sh/v1beta1")
# Kubernetes 1.37 serves the first, and 1.36 the second.
NATIVE_POD_GROUPS = _pod_groups(f"{_SCHEDULING}/v1beta1"), _pod_groups(f"{_SCHEDULING}/v1alpha2")
GROUP_SETS = Kind(
    "Workload", f"{_SCHEDULING}/v1alpha1", "workloads", wire_batch.GroupSet, True, annotations=()
)
ELASTIC_QUOTAS = Kind("ElasticQuota", _PLUGINS, "elasticquotas", wire_batch.ElasticQuota, optional=True)
TENANT_QUOTAS = Kind("TenantQuota", "dunnage.io/v1alpha1", "tenantquotas", wire_batch.TenantQuota, True)
EVENTS = Kind("Event", "v1", "events", Object)
# Only a plan reads these, since in a cluster a controller makes the claims from them.
CLAIM_TEMPLATES = Kind(
    "ResourceClaimTemplate", _RESOURCE, "resourceclaimtemplates", wire_devices.ClaimTemplate
)

FOR_VOLUMES = CLAIMS, VOLUMES, CSI_NODES, STORAGE_CLASSES, CSI_DRIVERS, CAPACITIES, ATTACHMENTS
FOR_DEVICES = RESOURCE_CLAIMS, DEVICE_CLASSES, SLICES
_AROUND_PODS = BUDGETS, DEPLOYMENTS, REPLICA_SETS, STATEFUL_SETS, SERVICES, QUOTAS
_DAEMONS = DAEMON_SETS, RUNTIME_CLASSES, LIMIT_RANGES
_FOR_GANGS = SUCCEEDED_PODS, PLUGIN_POD_GROUPS, VOLCANO_POD_GROUPS, *NATIVE_POD_GROUPS, GROUP_SETS
FOR_TENANTS: tuple[Kind[wire_batch.ElasticQuota | wire_batch.TenantQuota], ...] = (
    ELASTIC_QUOTAS,
    TENANT_QUOTAS,
)
_OTHERS = *_AROUND_PODS, *_DAEMONS, *_FOR_GANGS, *FOR_TENANTS, GROUPS, MIGRATIONS, MACHINES
WATCHED: tuple[Kind[Object], ...] = (NODES, PODS, NAMESPACES, *FOR_VOLUMES, *FOR_DEVICES, *_OTHERS)
