"""Which instance pools a fleet scales, and how it reaches them."""

import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated, Literal

from msgspec import Meta

from dunnage.runtime.base.addresses import split_address
from dunnage_schemas.base import Integer, Name, NonEmpty, Schema
from dunnage_schemas.model import PoolSize, Scaling, Taint
from dunnage_schemas.quantities import NOTHING, Duration, Resources

Auth = Literal["configFile", "instancePrincipal", "workloadIdentity"]

_REFRESH = timedelta(minutes=2)
_OCID = re.compile(r"ocid\d+\.([a-z]+)\.[a-z0-9]+\.[a-z0-9-]*(?:\.[a-z0-9-]*)?\.[\w-]{1,200}", re.ASCII)


def kind_of(ocid: str | None) -> str | None:
    """The kind of resource that an OCID names, such as `instancepool`, or None for any other text."""
    match = _OCID.fullmatch(ocid or "")
    return match[1] if match else None


def _check_compartment(ocid: str | None) -> None:
    if ocid is not None and kind_of(ocid) not in ("compartment", "tenancy"):
        raise ValueError(f"{ocid!r:.150} is not the OCID of a compartment, like ocid1.compartment.oc1..aaaa")


class PoolSettings(Schema, frozen=True, kw_only=True):
    """What an operator says about a pool, whether it is listed or discovered."""

    max: PoolSize
    min: PoolSize = 0
    cost: Annotated[float, Meta(ge=0, le=1e12)] | None = None
    priority: Integer = 0
    scaling: Scaling | None = None
    # What its nodes have that their shape does not tell.
    capacity: Resources = NOTHING
    labels: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()

    def __post_init__(self) -> None:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")


class ListedPool(PoolSettings, frozen=True, kw_only=True):
    id: str
    name: Name | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if kind_of(self.id) == "nodepool":
            raise ValueError(f"{self.id} is an OKE node pool, and only instance pools can be scaled")
        if kind_of(self.id) != "instancepool":
            raise ValueError(
                f"{self.id!r:.150} is not the OCID of an instance pool, like ocid1.instancepool.oc1.phx.aaaa"
            )


class Discovery(PoolSettings, frozen=True, kw_only=True):
    """Every pool of a compartment that has all of these tags. A key like `namespace.key` is a defined tag."""

    tags: Annotated[dict[NonEmpty, str], Meta(min_length=1)]
    compartment_id: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_compartment(self.compartment_id)

    def takes(self, tags: Mapping[str, str]) -> bool:
        return self.tags.items() <= tags.items()


class OciSettings(Schema, frozen=True, kw_only=True):
    pools: tuple[ListedPool, ...] = ()
    discover: tuple[Discovery, ...] = ()
    # What is None may still come from `cloud_config` or the environment.
    auth: Auth | None = None
    region: str | None = None
    compartment_id: str | None = None
    refresh_interval: Duration | None = None
    use_non_member_annotation: bool | None = None
    cloud_config: NonEmpty | None = None
    config_file: NonEmpty | None = None
    profile: NonEmpty = "DEFAULT"
    endpoint: str | None = None
    # How often a pool is read while it changes.
    poll_interval: Duration = Duration(seconds=5)

    def __post_init__(self) -> None:
        if self.pools and self.discover:
            raise ValueError("list the pools or discover them, not both")
        for known in ([pool.id for pool in self.pools], [pool.name or pool.id for pool in self.pools]):
            if twice := next((name for name in known if known.count(name) > 1), None):
                raise ValueError(f"the pool {twice} is listed twice")
        _check_compartment(self.compartment_id)
        # It becomes part of a host name.
        if self.region is not None and not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", self.region):
            raise ValueError(f"{self.region!r:.100} is not a region, like us-phoenix-1")
        if self.endpoint is not None and not _is_endpoint(self.endpoint):
            raise ValueError("endpoint is not an address like https://iaas.us-phoenix-1.oraclecloud.com")
        if not (self.poll_interval and self.refresh_seconds):
            raise ValueError("refreshInterval and pollInterval must be more than 0")

    @property
    def refresh_seconds(self) -> float:
        return (_REFRESH if self.refresh_interval is None else self.refresh_interval).total_seconds()

    @property
    def poll_seconds(self) -> float:
        return min(self.poll_interval.total_seconds(), self.refresh_seconds)

    def compartment_of(self, rule: Discovery) -> str:
        return rule.compartment_id or self.compartment_id or ""

    def settings_of(self, pool_id: str, compartment: str, tags: Mapping[str, str]) -> PoolSettings | None:
        """Return a pool's settings, or None if it is not this fleet's. Of several rules, the last wins."""
        listed = (pool for pool in self.pools if pool.id == pool_id)
        rules = (rule for rule in reversed(self.discover) if self.compartment_of(rule) == compartment)
        return next(listed, None) or next((rule for rule in rules if rule.takes(tags)), None)


def _is_endpoint(url: str) -> bool:
    """Whether an address is usable. Plain HTTP is only for a proxy or a stand-in on this machine."""
    if (parts := split_address(url, ("http", "https"))) is None:
        return False
    bare = "@" not in url and parts.path in ("", "/") and not (parts.query or parts.fragment)
    return bare and (parts.scheme == "https" or parts.hostname in ("127.0.0.1", "localhost", "::1"))
