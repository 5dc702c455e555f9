"""Works out the resources and ports that a pod takes of its node, by Kubernetes' own rule."""

from collections import Counter

from dunnage.platforms.kubernetes.base.wire import (
    Amounts,
    Container,
    ContainerStatus,
    Pod,
    PodStatus,
    Requirements,
)
from dunnage_schemas.constraints import Port
from dunnage_schemas.quantities import WHOLE, Resources

# Each pod takes one of its node's allocatable pods.
POD_COUNT = "pods"


def amounts(written: Amounts) -> Counter[str]:
    return Counter(dict(Resources.parse(written).items()))


def requests_of(pod: Pod) -> Counter[str]:
    """Return a pod's peak: all containers and sidecars, or an init container and earlier sidecars."""
    spec, status = pod.spec, pod.status
    refused = status.condition("PodResizePending").reason == "Infeasible"
    statuses = {entry.name: entry for entry in (*status.container_statuses, *status.init_container_statuses)}

    def of(container: Container) -> Counter[str]:
        return _resized(_asked(container), statuses.get(container.name), refused)

    sidecars, starting = Counter[str](), Counter[str]()
    for container in spec.init_containers:
        if _is_sidecar(container):
            sidecars += of(container)
        else:
            starting |= sidecars + _asked(container)
    total = sum(map(of, spec.containers), sidecars) | starting
    if own := _pod_level(spec.resources, total):
        whole = _resized(amounts(own), status, refused)
        for name in own:
            total[name] = whole[name]
    total[POD_COUNT] += WHOLE
    return total + amounts(spec.overhead)


def _pod_level(given: Requirements, of_containers: Counter[str]) -> Amounts:
    """Return a pod's own requests. Its limit stands in for huge pages, and for what no container asks for."""
    limits = given.limits.items()
    implied = {name: limit for name, limit in limits if name not in of_containers or "hugepages-" in name}
    return implied | given.requests


def _asked(container: Container) -> Counter[str]:
    """Return a container's requests. A limit stands for a missing request, as in the API server."""
    return amounts(container.resources.limits | container.resources.requests)


def _resized(asked: Counter[str], status: ContainerStatus | PodStatus | None, refused: bool) -> Counter[str]:
    """Return the larger of the old and new size during a resize, unless the node has refused the new."""
    if status is None or not status.resources.requests:
        return asked
    held = amounts(status.resources.requests) | amounts(status.allocated_resources)
    return held if refused else held | asked


def _is_sidecar(container: Container) -> bool:
    return container.restart_policy == "Always"


def ports_of(pod: Pod) -> tuple[Port, ...]:
    """Return a pod's host ports. On the host's network, every port of a container is one."""
    containers = (*filter(_is_sidecar, pod.spec.init_containers), *pod.spec.containers)
    return tuple(
        Port(number=number, protocol=port.protocol, address=port.host_ip.removeprefix("0.0.0.0"))
        for container in containers
        for port in container.ports
        if (number := port.host_port or (port.container_port if pod.spec.host_network else 0)) > 0
    )
