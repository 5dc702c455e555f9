"""Short ways to write what Nova and Placement answer, and a cloud of such answers that needs no servers."""

import json
import re

import msgspec

from dunnage.engine.rules.mobility import why_unfit
from dunnage.platforms.openstack.base.errors import CloudError
from dunnage.platforms.openstack.base.settings import OpenStackSettings
from dunnage.platforms.openstack.translate.reports import Reporter
from dunnage.platforms.openstack.translate.reservations import CortexObjects
from dunnage.platforms.openstack.watch.listing import catch_up, list_cloud
from tests.support.fleets import START, Fleet

HOST, TASK = "OS-EXT-SRV-ATTR:host", "OS-EXT-STS:task_state"


def inventory(total, **fields):
    return {"total": total, "reserved": 0, "max_unit": total, "allocation_ratio": 1.0} | fields


async def destinations(cloud):
    """The hosts that the server `s` could be moved to, after one more round."""
    state = await cloud.look()
    return {host for host in state.nodes if not why_unfit(state, state.workloads["s"], host, soft=False)}


class Answers:
    """Stands in for `Cloud`. A test edits its listings, and `look` tells a fleet what a watcher would."""

    def __init__(self, *hosts, with_objects=False, **settings):
        self.time, self.fleet, self.cloud_state, self.objects = START, Fleet(), None, {}
        self.cortex = CortexObjects()
        self.reports = Reporter(OpenStackSettings(**settings), with_objects=with_objects)
        self.services, self.hypervisors, self.providers, self.servers, self.groups = {}, {}, {}, {}, {}
        self.aggregates, self.migrations, self.images = [], [], {}
        # Servers that listings leave out, and a pattern for the paths that fail.
        self.unlisted, self.failing = set(), None
        for host in hosts:
            self.host(host)

    def host(self, name, zone="a", **hypervisor):
        self.services[name] = {"host": name, "status": "enabled", "state": "up", "zone": zone}
        described = {"hypervisor_type": "QEMU", "hypervisor_version": 8000, "cpu_info": {"arch": "x86_64"}}
        self.hypervisors[name] = {"id": f"rp-{name}", "service": {"host": name}} | described | hypervisor
        room = {"VCPU": inventory(16), "MEMORY_MB": inventory(32768), "DISK_GB": inventory(100)}
        self.provider(f"rp-{name}", inventories=room)

    def provider(self, uuid, **parts):
        """Make or change one, which gives it a new generation."""
        empty = {"inventories": {}, "traits": [], "aggregates": [], "allocations": {}}
        old = self.providers.get(uuid) or {"uuid": uuid, "root_provider_uuid": uuid, "generation": 0} | empty
        self.providers[uuid] = old | parts | {"generation": old["generation"] + 1}

    def allocate(self, consumer, provider, **resources):
        held = self.providers[provider]["allocations"] | {consumer: {"resources": resources}}
        self.provider(provider, allocations={key: one for key, one in held.items() if one["resources"]})

    def server(self, name, host, /, specs=None, **fields):
        flavor = {"vcpus": 2, "ram": 1024, "disk": 10, "swap": 0, "extra_specs": specs or {}}
        usual = {"status": "ACTIVE", "tenant_id": "p", "image": {"id": "i"}, "scheduler_hints": {}}
        self.servers[name] = {"id": name, HOST: host, "flavor": flavor} | usual | fields

    def aggregate(self, name, *hosts, metadata):
        self.aggregates.append({"uuid": name, "name": name, "hosts": hosts, "metadata": metadata})

    def migration(self, server, source, to, status, kind="live-migration"):
        number = len(self.migrations) + 1
        route = {"source_compute": source, "dest_compute": to, "migration_type": kind, "status": status}
        head = {"id": number, "uuid": f"mig-{number}", "instance_uuid": server}
        self.migrations.append(head | route | {"created_at": f"{self.time:%Y-%m-%dT%H:%M:%S.%f}"})
        return self.migrations[-1]

    async def look(self, *, resync=False):
        """The fleet's state after one round."""
        if resync or self.cloud_state is None:
            self.cloud_state = await list_cloud(self, self.cloud_state)
        await catch_up(self, self.cloud_state)
        self.events = self.reports.changes(self.cloud_state, self.objects, self.cortex)
        self.fleet.see(*self.events)
        return self.fleet.state

    async def get(self, service, path, kind, query=None, *, version=""):
        if self.failing and re.search(self.failing, path):
            raise CloudError(f"{path} failed", 500)
        try:
            answer = self._answer(path.strip("/").split("/"), query or {})
        except KeyError:
            raise CloudError(f"there is no {path}", 404) from None
        return msgspec.json.decode(json.dumps(answer), type=kind)

    async def find(self, service, path, kind):
        try:
            return await self.get(service, path, kind)
        except CloudError as error:
            if error.status != 404:
                raise

    def _answer(self, path, query):
        match path:
            case ["os-services"]:
                return {"services": list(self.services.values())}
            case ["os-hypervisors", "detail"]:
                return {"hypervisors": [] if query else list(self.hypervisors.values())}
            case ["os-aggregates"]:
                return {"aggregates": self.aggregates}
            case ["os-migrations"]:
                return {"migrations": self.migrations}
            case ["os-server-groups"]:
                return {"server_groups": list(self.groups.values())[query["offset"] :]}
            case ["os-server-groups", group]:
                return {"server_group": self.groups[group]}
            case ["servers", "detail"]:
                return {"servers": [one for key, one in self.servers.items() if key not in self.unlisted]}
            case ["servers", server]:
                return {"server": self.servers[server]}
            case ["resource_providers"]:
                return {"resource_providers": list(self.providers.values())}
            case ["resource_providers", uuid, part]:
                return {part: self.providers[uuid][part]}
            case ["images", image]:
                return self.images[image]
        raise KeyError(path)
