"""The benchmarks' nodes and workloads as Kubernetes objects."""

from math import ceil
from typing import Any

from dunnage_schemas.codec import to_builtins
from dunnage_schemas.model import Node, Workload
from tests.support.kubernetes import objects

_GPU = "nvidia.com/gpu"


def node_of(node: Node) -> dict[str, Any]:
    return objects.node(
        node.name,
        **node.capacity.written(),
        labels=node.labels | dict.fromkeys(node.traits, "true"),
        resources={_GPU: node.devices["gpu"]} if node.devices else {},
        taints=to_builtins(node.taints),
    )


def _term(allowed: dict[str, Any]) -> dict[str, Any]:
    listed = {key: [values] if isinstance(values, str) else values for key, values in allowed.items()}
    return {"matchExpressions": [{"key": key, "operator": "In", "values": listed[key]} for key in listed]}


def pod_of(workload: Workload, scheduler: str, *, constrained: bool) -> dict[str, Any]:
    """A share of a GPU becomes a whole one."""
    requests = dict(workload.requests.written())
    if gpus := requests.pop("gpu", 0):
        requests[_GPU] = ceil(gpus)
    spec = _constraints(workload) if constrained else {}
    return objects.pod(
        workload.name, requests=requests, labels=workload.labels, schedulerName=scheduler, **spec
    )


def _constraints(workload: Workload) -> dict[str, Any]:
    replicas = {"labelSelector": {"matchLabels": {"app": workload.labels["app"]}}}
    affinity: dict[str, Any] = {}
    if allowed := workload.selector | dict.fromkeys(workload.traits, "true"):
        terms = {"nodeSelectorTerms": [_term(allowed)]}
        affinity["nodeAffinity"] = {"requiredDuringSchedulingIgnoredDuringExecution": terms}
    for rule in workload.node_affinity:
        wish = {"weight": rule.weight, "preference": _term({one.key: one.values for one in rule.any_of[0]})}
        affinity["nodeAffinity"] = {"preferredDuringSchedulingIgnoredDuringExecution": [wish]}
    if workload.group or workload.peer_affinity:
        apart = [replicas | {"topologyKey": objects.HOSTNAME}]
        affinity["podAntiAffinity"] = {"requiredDuringSchedulingIgnoredDuringExecution": apart}
    spread = [
        replicas | {"topologyKey": one.topology_key, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
        for one in workload.spread
    ]
    tolerations = to_builtins(workload.tolerations)
    return {"affinity": affinity, "topologySpreadConstraints": spread, "tolerations": tolerations}
