"""Holds a cloud's hosts, servers and providers as they were last read."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from dunnage.platforms.openstack.base import payloads


@dataclass(slots=True)
class CloudState:
    # Every change to a server or migration before this time, by Nova's clock, has been read.
    as_of: datetime
    # By host. A host exists for exactly as long as it has a compute service.
    services: dict[str, payloads.ComputeService] = field(default_factory=dict)
    hypervisors: dict[str, list[payloads.Hypervisor]] = field(default_factory=dict)
    aggregates: tuple[payloads.Aggregate, ...] = ()
    providers: dict[str, payloads.Provider] = field(default_factory=dict)
    # A deleted server stays here, marked as deleted, until the next full listing.
    servers: dict[str, payloads.Server | payloads.Unreadable] = field(default_factory=dict)
    groups: dict[str, payloads.ServerGroup | payloads.Unreadable] = field(default_factory=dict)
    # The id of each server's group. None says that it has none; a server that is absent is yet to be asked.
    membership: dict[str, str | None] = field(default_factory=dict)
    # By server, and then by uuid.
    migrations: dict[str, dict[str, payloads.Migration]] = field(default_factory=dict)
    # Properties by image, and the domain's name by project. None where they could not be had.
    images: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    domains: dict[str, str | None] = field(default_factory=dict)
    # Why the last listing of services may lack hosts. Nova's other listings then lack things too, silently.
    gap: str | None = None
    # This is true if the full listing had no such gap, so that a server which is not here does not exist.
    complete: bool = True
    # After this time, the hypervisor of a new host is no longer asked for until the next full listing.
    awaited_until: datetime | None = None

    def image_of(self, server: payloads.Server) -> dict[str, Any] | None:
        """The properties that Glance has for a server's image, if they are known."""
        return self.images.get(server.image.id) if isinstance(server.image, payloads.Image) else None
