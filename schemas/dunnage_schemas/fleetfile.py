"""A whole fleet in one document."""

from dunnage_schemas.base import Schema
from dunnage_schemas.model import Metric, Node, Pool, Workload
from dunnage_schemas.policy import Policy


class FleetFile(Schema, frozen=True, kw_only=True):
    """What `plan` and `apply` read and `export` writes, as YAML or JSON."""

    nodes: tuple[Node, ...] = ()
    workloads: tuple[Workload, ...] = ()
    pools: tuple[Pool, ...] = ()
    metrics: tuple[Metric, ...] = ()
    policy: Policy | None = None

    def reports(self) -> list[Schema]:
        """Its contents as inbound events, each kind after those that it refers to."""
        return [*filter(None, [self.policy]), *self.nodes, *self.pools, *self.workloads, *self.metrics]
