"""Which cluster a fleet is, and which of its pods are ours."""

from typing import Annotated

from msgspec import Meta

from dunnage_schemas.base import Name, Schema


class Access(Schema, frozen=True, kw_only=True):
    """With no `kubeconfig`: $KUBECONFIG, then a pod's own service account, then ~/.kube/config."""

    kubeconfig: Name | None = None
    context: Name | None = None
    service_account_dir: Name = "/var/run/secrets/kubernetes.io/serviceaccount"


class KubernetesSettings(Access, frozen=True, kw_only=True):
    # The pods that name this scheduler, or one of these, are Dunnage's to place.
    scheduler_name: Name | Annotated[tuple[Name, ...], Meta(min_length=1)] = "dunnage"
    # Their pods count for fit, but not toward the watermark.
    ignored_namespaces: tuple[Name, ...] = ()
    # The node label that names a node's pool.
    pool_label: Name = "dunnage/pool"
    # A fleet that is tied to the cluster with this identity may leave it for the one that is now reached.
    replaces_cluster: Name | None = None

    @property
    def scheduler_names(self) -> tuple[str, ...]:
        return (self.scheduler_name,) if isinstance(self.scheduler_name, str) else self.scheduler_name
