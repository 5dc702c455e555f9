"""Works out what a pool's next node will offer: from its shape, or better, from its present nodes."""

import re
from collections import Counter
from collections.abc import Sequence

from dunnage.engine.model.amounts import charge, limits
from dunnage.engine.state import State
from dunnage.platforms.oci.model import Hardware, InstancePool
from dunnage.platforms.oci.settings import PoolSettings
from dunnage_schemas.model import OWN_NAME, Taint, Template
from dunnage_schemas.quantities import WHOLE, Resources
from dunnage_schemas.records import NodeRecord

_GPUS = _NVIDIA, _AMD = "nvidia.com/gpu", "amd.com/gpu"

_PODS = 110
# Room for kube-proxy and the storage driver.
_SYSTEM_PODS, _SYSTEM_CPU = 2, 100
# In a GPU shape, A10 and A100 name the GPU.
_ARM = re.compile(r"(?<!GPU)\.A[0-9]+\.")
_AMD_SHAPE = re.compile(r"\.GPU\.MI[0-9]")
_HOSTNAME = "kubernetes.io/hostname"
_OWN_LABELS = frozenset((_HOSTNAME, "hostname", "displayName", "internal_addr", "instance-id_suffix"))
# Taints that tell what a node is going through, and not what kind it is.
_TRANSIENT_TAINT = re.compile(
    r"node\.(kubernetes|cloudprovider\.kubernetes|cilium)\.io/|\w+ClusterAutoscaler$"
    r"|(startup|status|ignore)-taint\.cluster-autoscaler\.kubernetes\.io/"
)


def estimate(pool: InstancePool, hardware: Hardware, pool_settings: PoolSettings) -> Template:
    capacity = {
        "cpu": max(0, round(hardware.vcpus * WHOLE) - _SYSTEM_CPU),
        "memory": round(hardware.memory_gib * 2**30),
        "pods": (_PODS - _SYSTEM_PODS) * WHOLE,
    } | dict(pool_settings.capacity)
    gpu = _AMD if _AMD_SHAPE.search(hardware.shape) else _NVIDIA
    devices = {gpu: hardware.gpus} if hardware.gpus else {}
    devices |= {name: capacity.pop(name) // WHOLE for name in _GPUS if name in capacity}
    architecture = "arm64" if _ARM.search(hardware.shape) else "amd64"
    # An availability domain starts with a prefix that differs for each tenancy.
    zone = pool.domains[0].rpartition(":")[2] if pool.domains else ""
    region = pool.id.split(".")[3]
    labels = {
        key: value
        for value, *keys in (
            (OWN_NAME, _HOSTNAME),
            ("linux", "kubernetes.io/os", "beta.kubernetes.io/os"),
            (architecture, "kubernetes.io/arch", "beta.kubernetes.io/arch"),
            (hardware.shape, "node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type"),
            (zone, "topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone"),
            (region, "topology.kubernetes.io/region", "failure-domain.beta.kubernetes.io/region"),
        )
        for key in keys
        if value
    }
    tainted = hardware.gpus and all(taint.key != gpu for taint in pool_settings.taints)
    return Template(
        capacity=Resources(capacity),
        devices=devices,
        labels=labels | pool_settings.labels,
        taints=(*pool_settings.taints, Taint(key=gpu)) if tainted else pool_settings.taints,
    )


def is_typical(node: NodeRecord, expected: Template, *, had_its_time: bool) -> bool:
    """Whether a node shows what the next will be. One that is starting may have a taint that will go."""
    hard = [taint for taint in node.taints if taint.effect != "PreferNoSchedule"]
    transient = any(_TRANSIENT_TAINT.match(taint.key) for taint in hard)
    if not node.ready or node.cordoned or node.drain or node.fault or transient:
        return False
    # A GPU shows only once its driver runs, and a pool must not be thought to have none.
    if _has_gpus(expected) and not _has_gpus(node):
        return False
    plain = all(taint in expected.taints for taint in hard)
    equipped = all(limits(node).get(name) for name in expected.capacity.keys() - {"pods", *_GPUS})
    return had_its_time or (plain and equipped)


def _has_gpus(template: Template) -> bool:
    return any(template.devices.values()) or any(map(template.capacity.get, _GPUS))


def learn(state: State, nodes: Sequence[NodeRecord]) -> Template:
    """Make a template of the first node, less its daemons and the labels and taints that not all share."""
    first, load = nodes[0], Counter[str]()
    for node in nodes:
        daemons = Counter[str]()
        for name in state.accounts.of(node.name).daemons:
            daemons.update(charge(state.workloads[name]))
        # On a node that has just joined they have not all started.
        load |= daemons
    personal = {first.name, *first.addresses}
    return Template(
        capacity=Resources({name: max(0, amount - load[name]) for name, amount in first.capacity.items()}),
        devices=first.devices,
        labels={
            key: OWN_NAME if key in _OWN_LABELS or value in personal else value
            for key, value in first.labels.items()
            if all(key in node.labels for node in nodes)
        },
        traits=first.traits,
        taints=tuple(
            taint
            for taint in first.taints
            if not _TRANSIENT_TAINT.match(taint.key) and all(taint in node.taints for node in nodes)
        ),
        overcommit=first.own_ratios,
    )
