"""The parts of Nova's and Placement's answers, and of `Hypervisor` objects, that Dunnage reads."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import UNSET, Meta, Raw, Struct, UnsetType, field

from dunnage_schemas.base import Name, with_zone

T = TypeVar("T")
Amount = Annotated[int, Meta(ge=0, le=2**40)]


class Payload(Struct, frozen=True, kw_only=True):
    pass


class Unreadable(Payload, frozen=True, kw_only=True):
    """An object that could not be read, with what little could."""

    cause: str
    id: str | None = None
    host: str | None = None
    # UNKNOWN for a server whose cell does not answer.
    status: str | None = None

    @property
    def gone(self) -> bool:
        """Whether it is a deleted server, which is unreadable if it has lost its flavor."""
        return self.status == "DELETED"


class Flavor(Payload, frozen=True, kw_only=True):
    vcpus: Amount
    ram: Amount
    disk: Amount = 0
    ephemeral: Amount = 0
    swap: Amount | Literal[""] = 0
    original_name: str = ""
    # Absent where Nova's policy hides them.
    extra_specs: dict[str, str] | None = None


class Image(Payload, frozen=True, kw_only=True):
    id: str
    # From microversion 2.98: those that the server was built with, less the traits.
    properties: dict[str, Any] | None = None


class Fault(Payload, frozen=True, kw_only=True):
    message: str = ""


class Hints(Payload, frozen=True, kw_only=True):
    group: tuple[str, ...] | str = ()


class Server(Payload, frozen=True, kw_only=True):
    id: Name
    status: str
    host: Name | None = field(name="OS-EXT-SRV-ATTR:host")
    flavor: Flavor
    tenant_id: str = ""
    name: str | None = None
    task: str | None = field(name="OS-EXT-STS:task_state", default=None)
    power_state: int | None = field(name="OS-EXT-STS:power_state", default=None)
    hypervisor: str | None = field(name="OS-EXT-SRV-ATTR:hypervisor_hostname", default=None)
    zone: str | None = field(name="OS-EXT-AZ:availability_zone", default=None)
    pinned_availability_zone: str | None = None
    # Empty text for a server that boots from a volume.
    image: Image | str | None = None
    volumes: tuple[dict[str, Any], ...] = field(name="os-extended-volumes:volumes_attached", default=())
    created: datetime | None = None
    locked: bool = False
    tags: tuple[str, ...] = ()
    metadata: dict[str, str | None] = {}
    fault: Fault | None = None
    # Hints are listed from microversion 2.100. Groups are shown only for a single server.
    scheduler_hints: Hints | UnsetType | None = UNSET
    server_groups: tuple[str, ...] | None = None

    @property
    def gone(self) -> bool:
        """Whether it takes no room, and is not about to."""
        coming = self.status == "BUILD" or self.task in ("unshelving", "spawning")
        return self.status == "DELETED" or (self.host is None and not coming)

    def image_properties(self, in_glance: Mapping[str, Any] | None = None) -> Mapping[str, Any]:
        """Return the image's properties. Nova's copy wins, since Glance's may have changed meanwhile."""
        if not isinstance(self.image, Image) or self.image.properties is None:
            return in_glance or {}
        traits = {key: value for key, value in (in_glance or {}).items() if key.startswith("trait:")}
        return traits | self.image.properties


class ServerGroup(Payload, frozen=True, kw_only=True):
    id: Name
    policy: str | None = None
    rules: dict[str, Any] | None = None
    members: tuple[str, ...] = ()


class Migration(Payload, frozen=True, kw_only=True):
    # The number counts up within a cell, and the uuid is what Placement knows it by.
    id: int
    uuid: str
    instance_uuid: str
    status: str | None = None
    migration_type: str | None = None
    source_compute: str | None = None
    dest_compute: str | None = None
    created_at: datetime
    updated_at: datetime | None = None

    @property
    def failed(self) -> bool:
        return self.status in ("error", "failed", "cancelled")

    @property
    def ended(self) -> bool:
        return self.failed or self.status in ("completed", "done", "confirmed", "reverted")

    def is_recent(self, now: datetime) -> bool:
        """Whether the record has just changed. Nova can leave one unfinished for ever, as after a restart."""
        touched = with_zone(self.updated_at or self.created_at)
        return touched is not None and now - touched < timedelta(minutes=5)


class ComputeService(Payload, frozen=True, kw_only=True):
    host: Name
    # In a cell that does not answer this is UNKNOWN, and the rest is missing.
    status: str
    state: str = "down"
    # An operator or a monitor has told Nova that the host is fenced.
    forced_down: bool = False
    zone: str | None = None


class _Host(Payload, frozen=True, kw_only=True):
    host: Name


class _Processor(Payload, frozen=True, kw_only=True):
    arch: str | None = None


class Hypervisor(Payload, frozen=True, kw_only=True):
    # Also the uuid of its resource provider.
    id: Name
    service: _Host
    hypervisor_type: str | None = None
    hypervisor_version: int | None = None
    cpu_info: _Processor | None = None


class Aggregate(Payload, frozen=True, kw_only=True):
    uuid: Name
    name: str | None = None
    hosts: tuple[str, ...] | None = None
    metadata: dict[str, str | None] | None = None


class Inventory(Payload, frozen=True, kw_only=True):
    total: Amount
    reserved: Amount = 0
    max_unit: Amount = 2**31 - 1
    allocation_ratio: Annotated[float, Meta(ge=0)] = 1.0


class Allocation(Payload, frozen=True, kw_only=True):
    resources: dict[Name, Amount]


class ProviderHead(Payload, frozen=True, kw_only=True):
    uuid: Name
    generation: int
    root_provider_uuid: str | None = None


class Provider(ProviderHead, frozen=True, kw_only=True):
    """Placement's answers about one provider, put together."""

    inventories: dict[Name, Inventory] = {}
    traits: tuple[str, ...] = ()
    aggregates: tuple[str, ...] = ()
    allocations: dict[str, Allocation] = {}
    fault: str | None = None

    @property
    def sharing(self) -> bool:
        return "MISC_SHARES_VIA_AGGREGATE" in self.traits


class _Named(Payload, frozen=True, kw_only=True):
    name: str


class _Membership(Payload, frozen=True, kw_only=True):
    trait: _Named | None = None


class _Spec(Payload, frozen=True, kw_only=True, rename="camel"):
    maintenance: str | None = None
    groups: tuple[_Membership, ...] | None = None
    allowed_projects: tuple[str, ...] | None = None
    custom_traits: tuple[str, ...] | None = None
    overcommit: dict[str, Annotated[float, Meta(ge=0)]] | None = None


class _Capabilities(Payload, frozen=True, kw_only=True, rename="camel"):
    supported_cpu_modes: tuple[str, ...] | None = None
    supported_features: tuple[str, ...] | None = None
    supported_devices: tuple[str, ...] | None = None


class _Condition(Payload, frozen=True, kw_only=True):
    type: str
    status: str


class _Status(Payload, frozen=True, kw_only=True, rename="camel"):
    traits: tuple[str, ...] | None = None
    conditions: tuple[_Condition, ...] | None = None
    domain_capabilities: _Capabilities = _Capabilities()


class HypervisorObject(Payload, frozen=True, kw_only=True):
    """A `kvm.cloud.sap/v1` `Hypervisor`. It is named after its compute service's host."""

    spec: _Spec = _Spec()
    status: _Status = _Status()
    # The cluster that it was found in.
    cluster: str = ""


def read_each(items: Iterable[Raw], kind: type[T]) -> Iterator[T | Unreadable]:
    """Decode objects one by one, so that a bad one does not cost the others."""
    for item in items:
        try:
            yield msgspec.json.decode(item, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            yield _unread(item, str(error))


def _unread(item: Raw, cause: str) -> Unreadable:
    try:
        fields = msgspec.json.decode(bytes(item).decode(errors="replace"), type=dict[str, Raw])
    except msgspec.DecodeError:
        fields = {}

    def text(*keys: str) -> str | None:
        for key in keys:
            try:
                return str(msgspec.json.decode(fields.get(key, b""), type=Name))
            except msgspec.DecodeError:
                continue
        return None

    host = text("OS-EXT-SRV-ATTR:host", "host")
    return Unreadable(cause=cause[:300], id=text("uuid", "id"), host=host, status=text("status"))
