"""How a Deployment's pod is taken from its ReplicaSet, so that a successor starts while it still serves.

One patch takes the template hash off the pod, makes the Deployment itself the pod's controller, and notes
in an annotation how to undo that. So the pod is never without an owner: `kubectl drain` evicts it, it goes
with its Deployment, and its Services and its disruption budget still count it.
"""

from typing import Any

import msgspec
from msgspec.structs import replace

from dunnage.platforms.kubernetes.base.wire import Owner, Pod, Replicated, Wire
from dunnage.platforms.kubernetes.translate.owners import TEMPLATE_HASH, controller_of, is_built_in

DETACHED = "dunnage/detached"


class Detachment(Wire, frozen=True):
    move: str
    template_hash: str
    replica_set: str
    replica_set_uid: str
    # How many available pods the ReplicaSet had with this one.
    available: int

    @property
    def owner(self) -> Owner:
        return Owner("apps/v1", "ReplicaSet", self.replica_set, self.replica_set_uid, controller=True)


def detachment_of(pod: Pod) -> Detachment | None:
    """Return how a pod was detached, if it was. A mere copy of the annotation does not count."""
    noted = pod.metadata.annotations.get(DETACHED)
    if noted is None or not is_built_in(controller_of(pod), "Deployment"):
        return None
    try:
        return msgspec.json.decode(noted, type=Detachment)
    except msgspec.DecodeError:
        return None


def as_attached(pod: Pod, detachment: Detachment) -> Pod:
    """Return the pod as it was before it was detached."""
    labels = pod.metadata.labels | {TEMPLATE_HASH: detachment.template_hash}
    return replace(pod, metadata=replace(pod.metadata, labels=labels, owner_references=(detachment.owner,)))


def detaching_patch(pod: Pod, replica_set: Replicated, move_id: str) -> dict[str, Any] | None:
    """Return the strategic merge patch that detaches a pod, or None if it is not a Deployment's."""
    deployment, template = controller_of(replica_set), pod.metadata.labels.get(TEMPLATE_HASH)
    if not (deployment and template and is_built_in(deployment, "Deployment")):
        return None
    name, uid = replica_set.metadata.name, replica_set.metadata.uid
    detachment = Detachment(move_id, template, name, uid, replica_set.status.available_replicas)
    return _patch(pod, deployment, None, msgspec.json.encode(detachment).decode())


def attaching_patch(pod: Pod) -> dict[str, Any] | None:
    """Return the strategic merge patch that undoes a detachment, or None if there is nothing to undo.

    The ReplicaSet then has a pod too many, and ends one, choosing one that is not ready first.
    """
    detachment = detachment_of(pod)
    if detachment is None or pod.metadata.deletion_timestamp:
        return None
    return _patch(pod, detachment.owner, detachment.template_hash, None)


def _patch(pod: Pod, controller: Owner, template: str | None, noted: str | None) -> dict[str, Any]:
    """Change a pod's controller. The new reference lacks `blockOwnerDeletion`, which needs more rights."""
    former = controller_of(pod)
    assert former is not None
    owners = [{"$patch": "delete", "uid": former.uid}, msgspec.to_builtins(controller)]
    return pod.patch(labels={TEMPLATE_HASH: template}, annotations={DETACHED: noted}, ownerReferences=owners)
