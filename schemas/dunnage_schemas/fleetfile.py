"""A whole fleet in one document."""

from dunnage_schemas.base import Schema
from dunnage_schemas.claims import Volume
from dunnage_schemas.kinds import KINDS, WORKLOADS
from dunnage_schemas.model import Budget, CapacityReservation, Metric, Node, Pool, Quota, Workload
from dunnage_schemas.policy import Policy


class FleetFile(Schema, frozen=True, kw_only=True):
    """What `plan` and `apply` read and `export` writes, as YAML or JSON."""

    nodes: tuple[Node, ...] = ()
    workloads: tuple[Workload, ...] = ()
    pools: tuple[Pool, ...] = ()
    volumes: tuple[Volume, ...] = ()
    quotas: tuple[Quota, ...] = ()
    budgets: tuple[Budget, ...] = ()
    reservations: tuple[CapacityReservation, ...] = ()
    metrics: tuple[Metric, ...] = ()
    policy: Policy | None = None

    def reports(self) -> list[Schema]:
        """Returns its contents as inbound events. Workloads follow the other kinds, which they rely on."""
        others = (report for kind in KINDS if kind is not WORKLOADS for report in getattr(self, kind.plural))
        return [*filter(None, [self.policy]), *others, *self.workloads, *self.metrics]
