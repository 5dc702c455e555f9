"""Which pods may be evicted, and which pod then takes an evicted one's place."""

from dunnage.engine.matching import meets
from dunnage.platforms.kubernetes.translate.affinity import requirements
from dunnage.platforms.kubernetes.translate.surroundings import Surroundings
from dunnage.platforms.kubernetes.wire import Budget, Owner, Pod

_SAFE = "cluster-autoscaler.kubernetes.io/safe-to-evict"
# Each annotation, with the value that it must have, if any.
_OPT_OUT = [
    (_SAFE, "false"),
    (_SAFE, "on-completion"),
    ("karpenter.sh/do-not-disrupt", "true"),
    ("karpenter.sh/do-not-evict", "true"),
    ("descheduler.alpha.kubernetes.io/prefer-no-eviction", None),
]
_OPT_IN = [(_SAFE, "true"), ("descheduler.alpha.kubernetes.io/evict", None)]
_SYSTEM_CRITICAL = 2_000_000_000


def controller_of(pod: Pod) -> Owner | None:
    return next((owner for owner in pod.metadata.owner_references if owner.controller), None)


def is_daemon(pod: Pod) -> bool:
    controller = controller_of(pod)
    return "kubernetes.io/config.mirror" in pod.metadata.annotations or (
        controller is not None and controller.kind in ("DaemonSet", "Node")
    )


def lineage_of(pod: Pod) -> str | None:
    """A StatefulSet replaces a pod with its namesake, and any other controller with any new pod."""
    if (controller := controller_of(pod)) is None:
        return None
    family = controller.uid or f"{pod.metadata.namespace}/{controller.name}"
    return f"{family}/{pod.metadata.name}" if controller.kind == "StatefulSet" else family


def service_of(pod: Pod) -> str | None:
    controller = controller_of(pod)
    if controller is None or controller.kind in ("DaemonSet", "Node", "Job", "VirtualMachine"):
        return None
    return f"{pod.metadata.namespace}/{controller.kind}/{controller.name}"


def is_closed(budget: Budget) -> bool:
    """Whether it needs all its pods. A budget that is only used up for now is left to the eviction API."""
    status = budget.status
    return status.disruptions_allowed <= 0 < status.expected_pods <= status.desired_healthy


def pin_of(pod: Pod, around: Surroundings) -> str | None:
    """Why a pod is not to be evicted, if it is not."""
    if annotation := _annotated(pod, _OPT_OUT):
        return f"it has the annotation {annotation}"
    if controller_of(pod) is None:
        return "no controller would replace it"
    if not _annotated(pod, _OPT_IN):
        if pod.spec.priority >= _SYSTEM_CRITICAL:
            return "its priority is system-critical"
        if volume := _local_volume(pod):
            return f"its volume {volume} is local storage"
    for budget in around.closed_budgets(pod):
        selector = budget.spec.selector
        if selector is not None and meets(requirements(selector), pod.metadata.labels):
            return f"the disruption budget {budget.key} allows no eviction"
    return None


def _annotated(pod: Pod, wanted: list[tuple[str, str | None]]) -> str | None:
    given = pod.metadata.annotations
    return next((key for key, value in wanted if key in given and value in (None, given[key])), None)


def _local_volume(pod: Pod) -> str | None:
    expendable = {
        name.strip() for name in pod.metadata.annotations.get(f"{_SAFE}-local-volumes", "").split(",")
    }
    for volume in pod.spec.volumes:
        on_disk = "emptyDir" in volume and (volume["emptyDir"] or {}).get("medium") != "Memory"
        if (on_disk or "hostPath" in volume or "ephemeral" in volume) and volume.get(
            "name"
        ) not in expendable:
            return str(volume.get("name"))
    return None
