"""Cortex's steps. Each class has a step's parameters as fields, and names the engine's step for its job."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

from dunnage.platforms.openstack.base import keys
from dunnage_schemas.base import Number
from dunnage_schemas.policy import Step

_Weight = Annotated[float, Meta(ge=0, le=1e18)]


class Alias(Struct, frozen=True, rename="camel"):
    def step(self) -> Step | None:
        """Returns the engine's step, or None if every pipeline does this anyway."""
        return None

    def caveat(self) -> str | None:
        """Returns what the step asks for that Dunnage does not do, to follow its name in a warning."""
        return None


class _QuotaEnforcement(Alias, frozen=True):
    """Admission checks the fleet's quotas, whatever the pipeline says."""

    enforce: bool = False

    def caveat(self) -> str | None:
        return (
            "enforces only the fleet's own quotas: ProjectQuota objects are not read"
            if self.enforce
            else None
        )


class _Evacuation(Alias, frozen=True):
    """An evacuation gets the server's standby host first, whatever the weights."""

    failover_host_weight: Number | None = None
    default_host_weight: Number | None = None


class _Consolidation(Alias, frozen=True):
    """Cortex weighs with this where to keep failover room. Here the ledger chooses that."""

    total_count_weight: Number | None = None
    same_spec_penalty: Number | None = None


class _Commitment(Alias, frozen=True):
    """Every pipeline has the preference `own-slots`, whatever the weights."""

    reservation_host_weight: Number | None = None
    default_host_weight: Number | None = None


class EnoughCapacity(Alias, frozen=True):
    ignore_allocations: bool = False
    lock_reserved: bool = False
    ignored_reservation_types: tuple[str, ...] = ()

    def caveat(self) -> str | None:
        if self.ignore_allocations:
            return None
        if self.lock_reserved:
            return "ignores lockReserved: a project may always use its own slots"
        if self.ignored_reservation_types:
            return "ignores ignoredReservationTypes: reserved room is always kept"
        return None


class _ExcludeHosts(Alias, frozen=True):
    excluded_hosts: tuple[str, ...] = ()

    def step(self) -> Step:
        return Step(name="excluded-nodes", params={"nodes": self.excluded_hosts})


class _AllowedProjects(Alias, frozen=True):
    def step(self) -> Step:
        return Step(name="listed-projects", params={"label": keys.ALLOWED_PROJECTS})


class _AggregateMetadata(Alias, frozen=True):
    def step(self) -> Step:
        return Step(name="listed-projects", params={"label": keys.AGGREGATE_TENANTS})


class _ExternalCustomer(Alias, frozen=True):
    domain_name_prefixes: Annotated[tuple[str, ...], Meta(min_length=1)]
    ignored_domain_names: tuple[str, ...] = ()

    def step(self) -> Step:
        params: dict[str, Any] = {"prefixes": self.domain_name_prefixes, "exempt": self.ignored_domain_names}
        params |= {"label": keys.DOMAIN, "trait": "CUSTOM_EXTERNAL_CUSTOMER_EXCLUSIVE"}
        return Step(name="label-needs-trait", params=params)


class _LiveMigratable(Alias, frozen=True):
    def step(self) -> Step:
        covering = (keys.CPU_MODES, keys.FEATURES, keys.EMULATED_DEVICES)
        return Step(name="like-source", params={"same": (keys.CPU_ARCH,), "covering": covering})


class _SmallerHosts(Alias, frozen=True):
    resource_weights: Annotated[dict[Literal["cpu", "memory"], _Weight], Meta(min_length=1)]

    def step(self) -> Step:
        return Step(name="smallness", params={"weights": dict(self.resource_weights.items())})


class _Binpack(_SmallerHosts, frozen=True):
    def __post_init__(self) -> None:
        if not all(self.resource_weights.values()):
            raise ValueError("resourceWeights: a weight is 0; leave its resource out instead")

    def step(self) -> Step:
        return Step(name="fullness", params={"weights": dict(self.resource_weights.items())})


class _SoftAffinity(Alias, frozen=True):
    def step(self) -> Step:
        return Step(name="soft-groups")


def _scales(scales: dict[str, tuple[float, float, float, float]], *, per_project: bool = False) -> Step:
    params: dict[str, Any] = {
        bound: {metric: scale[place] for metric, scale in scales.items()}
        for place, bound in enumerate(("low", "high", "lowScore", "highScore"))
    }
    return Step(name="metrics", params=params | {"perProject": per_project})


def _refuse_equal(prefix: str, low: float, high: float) -> None:
    if low == high:
        raise ValueError(f"{prefix}LowerBound and {prefix}UpperBound must differ")


class _ShortContention(Alias, frozen=True):
    term: ClassVar[str] = "short"
    avg_low: Number = field(name="avgCPUContentionLowerBound", default=0)
    avg_high: Number = field(name="avgCPUContentionUpperBound", default=0)
    avg_low_score: Number = field(name="avgCPUContentionActivationLowerBound", default=0)
    avg_high_score: Number = field(name="avgCPUContentionActivationUpperBound", default=0)
    max_low: Number = field(name="maxCPUContentionLowerBound", default=0)
    max_high: Number = field(name="maxCPUContentionUpperBound", default=0)
    max_low_score: Number = field(name="maxCPUContentionActivationLowerBound", default=0)
    max_high_score: Number = field(name="maxCPUContentionActivationUpperBound", default=0)

    def __post_init__(self) -> None:
        _refuse_equal("avgCPUContention", self.avg_low, self.avg_high)
        _refuse_equal("maxCPUContention", self.max_low, self.max_high)

    def step(self) -> Step:
        mean = self.avg_low, self.avg_high, self.avg_low_score, self.avg_high_score
        peak = self.max_low, self.max_high, self.max_low_score, self.max_high_score
        return _scales({f"cpu_contention_{self.term}_avg": mean, f"cpu_contention_{self.term}_max": peak})


class _LongContention(_ShortContention, frozen=True):
    term = "long"


class _NoisyProjects(Alias, frozen=True):
    low: Number = field(name="avgCPUUsageLowerBound", default=0)
    high: Number = field(name="avgCPUUsageUpperBound", default=0)
    low_score: Number = field(name="avgCPUUsageActivationLowerBound", default=0)
    high_score: Number = field(name="avgCPUUsageActivationUpperBound", default=0)

    def __post_init__(self) -> None:
        _refuse_equal("avgCPUUsage", self.low, self.high)

    def step(self) -> Step:
        scale = self.low, self.high, self.low_score, self.high_score
        return _scales({"project_cpu_usage_avg": scale}, per_project=True)


class HighSteal(Alias, frozen=True):
    # 0 switches it off.
    max_steal_pct_over_observed_time_span: _Weight = 0


FILTERS: dict[str, type[Alias]] = {
    "filter_status_conditions": Alias,
    "filter_correct_az": Alias,
    "filter_host_instructions": Alias,
    "filter_image_properties": Alias,
    "filter_capabilities": Alias,
    "filter_has_requested_traits": Alias,
    "filter_has_accelerators": Alias,
    "filter_instance_group_affinity": Alias,
    "filter_instance_group_anti_affinity": Alias,
    "filter_requested_destination": Alias,
    "filter_has_enough_capacity": EnoughCapacity,
    "filter_exclude_hosts": _ExcludeHosts,
    "filter_allowed_projects": _AllowedProjects,
    "filter_aggregate_metadata": _AggregateMetadata,
    "filter_external_customer": _ExternalCustomer,
    "filter_live_migratable": _LiveMigratable,
    "filter_quota_enforcement": _QuotaEnforcement,
}
TENANT_FILTERS = ("filter_allowed_projects", "filter_aggregate_metadata", "filter_external_customer")
WEIGHERS: dict[str, type[Alias]] = {
    "kvm_binpack": _Binpack,
    "vmware_binpack": _Binpack,
    "kvm_prefer_smaller_hosts": _SmallerHosts,
    "kvm_instance_group_soft_affinity": _SoftAffinity,
    "vmware_avoid_short_term_contended_hosts": _ShortContention,
    "vmware_avoid_long_term_contended_hosts": _LongContention,
    "vmware_anti_affinity_noisy_projects": _NoisyProjects,
    "kvm_failover_evacuation": _Evacuation,
    "kvm_failover_reservation_consolidation": _Consolidation,
    "kvm_committed_resource_reservation": _Commitment,
}
DETECTORS: dict[str, type[Alias]] = {"avoid_high_steal_pct": HighSteal}
