"""The parts that Dunnage reads of the objects that describe gangs and tenants' quotas."""

from datetime import datetime

from dunnage.platforms.kubernetes.base.wire import Amounts, Object, SchedulingGroup, Wire, WorkloadRef


class NetworkTopology(Wire, frozen=True):
    mode: str = "hard"


class SubGroup(Wire, frozen=True):
    network_topology: NetworkTopology | None = None


class GangPolicy(Wire, frozen=True):
    min_count: int = 0


class GroupPolicy(Wire, frozen=True):
    # Without this, the pods are scheduled one by one.
    gang: GangPolicy = GangPolicy()


class TopologyConstraint(Wire, frozen=True):
    key: str = ""


class GroupConstraints(Wire, frozen=True):
    topology: tuple[TopologyConstraint, ...] = ()


class PodGroupSpec(Wire, frozen=True):
    # scheduler-plugins and Volcano have the first, and only Volcano the next three.
    min_member: int = 0
    min_task_member: dict[str, int] = {}
    network_topology: NetworkTopology | None = None
    sub_group_policy: tuple[SubGroup, ...] = ()
    # Kubernetes' own PodGroup has these.
    scheduling_policy: GroupPolicy = GroupPolicy()
    scheduling_constraints: GroupConstraints = GroupConstraints()


class PodGroupStatus(Wire, frozen=True):
    phase: str = ""


class PodGroup(Object, frozen=True):
    spec: PodGroupSpec = PodGroupSpec()
    status: PodGroupStatus = PodGroupStatus()


class NamedGroup(Wire, frozen=True):
    name: str = ""
    policy: GroupPolicy = GroupPolicy()


class GroupSetSpec(Wire, frozen=True):
    pod_groups: tuple[NamedGroup, ...] = ()


class GroupSet(Object, frozen=True):
    """The Workload of Kubernetes 1.35, which lists its pod groups itself."""

    spec: GroupSetSpec = GroupSetSpec()


class MemberSpec(Wire, frozen=True):
    workload_ref: WorkloadRef | None = None
    scheduling_group: SchedulingGroup | None = None


class Transition(Wire, frozen=True):
    last_transition_time: datetime | None = None


class SucceededStatus(Wire, frozen=True):
    conditions: tuple[Transition, ...] = ()


class SucceededPod(Object, frozen=True):
    """A pod that has succeeded, as far as it says which gang it was in and when it ended."""

    spec: MemberSpec = MemberSpec()
    status: SucceededStatus = SucceededStatus()


class ElasticQuotaSpec(Wire, frozen=True):
    min: Amounts = {}
    max: Amounts = {}


class ElasticQuota(Object, frozen=True):
    spec: ElasticQuotaSpec = ElasticQuotaSpec()


class TenantQuotaSpec(Wire, frozen=True):
    projects: tuple[str, ...] = ()
    guaranteed: Amounts = {}
    max: Amounts = {}
    weight: float = 1


class TenantQuota(Object, frozen=True):
    spec: TenantQuotaSpec = TenantQuotaSpec()
