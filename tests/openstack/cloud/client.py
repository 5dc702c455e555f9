"""What a cloud's administrator does, in plain HTTP, so that none of it rests on the code under test."""

import asyncio
import json
import re
import sqlite3
from contextlib import asynccontextmanager, closing
from uuid import uuid4

import httpx

from tests.openstack.cloud.configuration import CPU_RATIO, HOSTS, REGION, admin_auth
from tests.openstack.cloud.standin import PLAIN

# A flavor's id: one CPU and 512 MB.
SMALL = "small"


async def until(test, seconds=120):
    """The first true value of the asynchronous `test`, which is asked at a pace that a cloud can bear."""
    async with asyncio.timeout(seconds):
        while not (value := await test()):
            await asyncio.sleep(0.2)
    return value


class Cloud:
    def __init__(self, folder, http):
        self.folder, self.ports = folder, json.loads((folder / "ports.json").read_text())
        self.auth, self._http = admin_auth(self.url("keystone")), http
        self.token = self.user = self.project = None
        self._providers = {}

    def url(self, service):
        return f"http://127.0.0.1:{self.ports[service]}"

    async def login(self, project="admin", user="admin"):
        """The token, and what Keystone says of it."""
        domain = {"domain": {"id": "default"}}
        who = {"user": {"name": user, "password": self.auth["password"], **domain}}
        scope = {"project": {"name": project, **domain}}
        request = {"auth": {"identity": {"methods": ["password"], "password": who}, "scope": scope}}
        answer = await self._http.post(f"{self.auth['auth_url']}/auth/tokens", json=request)
        return answer.raise_for_status().headers["X-Subject-Token"], answer.json()["token"]

    async def _call(self, method, url, body, version="", token=None):
        headers = {"X-Auth-Token": token or self.token, "Accept": "application/json"}
        headers |= {"OpenStack-API-Version": version} if version else {}
        answer = await self._http.request(method, url, json=body, headers=headers)
        assert answer.is_success, f"{method} {url}: {answer.status_code} {answer.text}"
        return answer.json() if answer.content else None

    async def identity(self, method, path, body=None, token=None):
        return await self._call(method, self.auth["auth_url"] + path, body, token=token)

    async def compute(self, method, path, body=None, token=None):
        return await self._call(method, f"{self.url('nova')}/v2.1{path}", body, "compute 2.100", token)

    async def placement(self, method, path, body=None):
        return await self._call(method, self.url("placement") + path, body, "placement 1.39")

    async def register_endpoints(self):
        urls = {
            "compute": f"{self.url('nova')}/v2.1",
            "placement": self.url("placement"),
            "image": self.url("standin"),
        }
        for kind, url in urls.items():
            made = await self.identity("POST", "/services", {"service": {"type": kind, "name": kind}})
            for interface in ("public", "internal"):
                endpoint = {"service_id": made["service"]["id"], "url": url, "region_id": REGION}
                await self.identity("POST", "/endpoints", {"endpoint": endpoint | {"interface": interface}})
        # Nova calls Placement as this user.
        await self.grant("service", self.user, self.project)

    async def grant(self, role, user, project):
        (found,) = (await self.identity("GET", f"/roles?name={role}"))["roles"]
        await self.identity("PUT", f"/projects/{project}/users/{user}/roles/{found['id']}")

    async def new_project(self):
        """Its id, and a token for it."""
        project = (await self.identity("POST", "/projects", {"project": {"name": uuid4().hex}}))["project"]
        await self.grant("admin", self.user, project["id"])
        return project["id"], (await self.login(project["name"]))[0]

    async def new_user(self, role="admin"):
        """One with the administrator's project and password."""
        asked = {"user": {"name": uuid4().hex, "password": self.auth["password"]}}
        user = (await self.identity("POST", "/users", asked))["user"]
        await self.grant(role, user["id"], self.project)
        return user

    async def flavor(self, vcpus=1, ram=512, specs=None, **fields):
        flavor = {"name": f"f-{uuid4().hex[:8]}", "vcpus": vcpus, "ram": ram, "disk": 1} | fields
        made = (await self.compute("POST", "/flavors", {"flavor": flavor}))["flavor"]["id"]
        if specs:
            await self.compute("POST", f"/flavors/{made}/os-extra_specs", {"extra_specs": specs})
        return made

    async def group(self, policy, token=None, **fields):
        group = {"server_group": {"name": policy, "policy": policy} | fields}
        return (await self.compute("POST", "/os-server-groups", group, token))["server_group"]["id"]

    async def aggregate(self, *hosts, **metadata):
        made = await self.compute("POST", "/os-aggregates", {"aggregate": {"name": uuid4().hex}})
        path = f"/os-aggregates/{made['aggregate']['id']}/action"
        await self.compute("POST", path, {"set_metadata": {"metadata": metadata}})
        for host in hosts:
            await self.compute("POST", path, {"add_host": {"host": host}})
        return made["aggregate"]

    async def request_boot(self, flavor=SMALL, group=None, token=None, **fields):
        """The server's id, at once. With `host`, Nova's scheduler is offered only that one."""
        server = {"name": "vm", "flavorRef": flavor, "imageRef": PLAIN, "networks": "none"}
        hints = {"os:scheduler_hints": {"group": group}} if group else {}
        made = await self.compute("POST", "/servers", {"server": server | fields, **hints}, token)
        return made["server"]["id"]

    async def boot(self, *arguments, **fields):
        """The server's id, once it is active."""
        server = await self.request_boot(*arguments, **fields)
        await self.host_of(server)
        return server

    async def server(self, server):
        return (await self.compute("GET", f"/servers/{server}"))["server"]

    async def act(self, server, action, body=None):
        await self.compute("POST", f"/servers/{server}/action", {action: body})

    async def settled(self, server):
        """The server, once Nova has nothing more to do to it."""

        async def idle():
            shown = await self.server(server)
            return shown if shown["status"] != "BUILD" and not shown["OS-EXT-STS:task_state"] else None

        return await until(idle)

    async def fault_of(self, server):
        """Nova records the fault a moment after the status `ERROR`."""
        assert (await self.settled(server))["status"] == "ERROR"

        async def recorded():
            return (await self.server(server)).get("fault")

        return (await until(recorded))["message"]

    async def host_of(self, server):
        shown = await self.settled(server)
        assert shown["status"] == "ACTIVE", shown.get("fault") or shown["status"]
        return shown["OS-EXT-SRV-ATTR:host"]

    async def migrations(self, server):
        """Newest first."""
        return (await self.compute("GET", f"/os-migrations?instance_uuid={server}"))["migrations"]

    async def migration_is(self, server, status):
        async def reached():
            return [one for one in (await self.migrations(server))[:1] if one["status"] == status]

        return (await until(reached))[0]

    async def migrate(self, server, host, force=False):
        """Only microversions before 2.68 can `force` a host past the scheduler."""
        asked = {"os-migrateLive": {"host": host, "block_migration": "auto", "force": force}}
        await self._call("POST", f"{self.url('nova')}/v2.1/servers/{server}/action", asked, "compute 2.67")
        assert await self.host_of(server) == host
        await self.migration_is(server, "completed")

    def script(self, what, whom):
        """A file. While it exists the cloud will `stall`, `roll-back` or `break` a server's migration, or
        `cut-off` the `cell`."""
        return self.folder / f"{what}-{whom}"

    def fail(self, pattern=""):
        """Answer 500 to the calls of Dunnage's that match, as `calls` shows them. By default, to none."""
        (self.folder / "failing").write_text(pattern)

    def calls(self):
        """Dunnage's in this test, such as `nova GET /v2.1/os-services?binary=nova-compute 200`."""
        return (self.folder / "calls").read_text().splitlines()

    async def called(self, pattern, times=1):
        """Wait until Dunnage has made so many more calls that match."""
        before = len(self.calls())

        async def made():
            return sum(bool(re.search(pattern, one)) for one in self.calls()[before:]) >= times

        await until(made)

    async def rounds_pass(self, count=2):
        await self.called("GET /v2.1/os-services[^&]*$", count + 1)

    def writes(self):
        return [one for one in self.calls() if " GET " not in one and "/auth/tokens" not in one]

    async def provider(self, host):
        if host not in self._providers:
            (found,) = (await self.placement("GET", f"/resource_providers?name={host}"))["resource_providers"]
            self._providers[host] = f"/resource_providers/{found['uuid']}"
        return self._providers[host]

    async def inventories(self, host):
        return (await self.placement("GET", f"{await self.provider(host)}/inventories"))["inventories"]

    async def set_cpu_ratio(self, host, ratio):
        """The compute service would put any other field of an inventory back."""
        held = await self.placement("GET", path := f"{await self.provider(host)}/inventories/VCPU")
        if held["allocation_ratio"] != ratio:
            await self.placement("PUT", path, held | {"allocation_ratio": ratio})

    async def set_custom_traits(self, host, *traits):
        for trait in traits:
            await self.placement("PUT", f"/traits/{trait}")
        held = await self.placement("GET", path := f"{await self.provider(host)}/traits")
        wanted = [*(trait for trait in held["traits"] if not trait.startswith("CUSTOM_")), *traits]
        if wanted != held["traits"]:
            await self.placement("PUT", path, held | {"traits": wanted})

    async def book(self, host, **resources):
        """Make an allocation that no server has, and return its path."""
        owner = {"project_id": self.project, "user_id": self.user, "consumer_type": "INSTANCE"}
        held = {(await self.provider(host)).rpartition("/")[2]: {"resources": resources}}
        path = f"/allocations/{uuid4()}"
        await self.placement("PUT", path, {"allocations": held, "consumer_generation": None} | owner)
        return path

    async def set_service(self, host, **fields):
        (service,) = (await self.compute("GET", f"/os-services?binary=nova-compute&host={host}"))["services"]
        await self.compute("PUT", f"/os-services/{service['id']}", fields)

    @asynccontextmanager
    async def silent(self, host):
        """Nova takes the host for down, as if its reports had stopped. They go on, but are not recorded."""
        seen = f"UPDATE services SET last_seen_up = {{}} WHERE host = '{host}';"
        forget = seen.format("'2000-01-01 00:00:00.000000'")
        await self._edit_cell(f"CREATE TRIGGER silence AFTER UPDATE ON services BEGIN {forget} END")
        try:
            await self._edit_cell(forget)
            yield
        finally:
            await self._edit_cell("DROP TRIGGER silence")
            await self._edit_cell(seen.format("datetime('now')"))

    async def bring_up(self, host):
        # Nova lets an evacuated host come up only after this, which its service does at a restart.
        await self._edit_cell("UPDATE migrations SET status = 'completed' WHERE status = 'done'")
        await self.set_service(host, forced_down=False)

    async def clear(self):
        """Undo what a test has done."""

        async def emptied():
            servers = (await self.compute("GET", "/servers/detail?all_tenants=1"))["servers"]
            for server in servers:
                if server["OS-EXT-STS:task_state"] not in ("deleting", "migrating"):
                    # It may be gone by now, so the answer does not matter.
                    url = f"{self.url('nova')}/v2.1/servers/{server['id']}"
                    await self._http.delete(url, headers={"X-Auth-Token": self.token})
            return not servers

        self.fail()
        await self.forget_fences()
        for script in [*self.folder.glob("stall-*"), *self.folder.glob("cut-off-*")]:
            script.unlink()
        for service in (await self.compute("GET", "/os-services?binary=nova-compute"))["services"]:
            # In this order, or Nova leaves the trait of a disabled host in Placement.
            if service["forced_down"]:
                await self.bring_up(service["host"])
            if service["status"] != "enabled":
                await self.set_service(service["host"], status="enabled")
        await until(emptied)
        for aggregate in (await self.compute("GET", "/os-aggregates"))["aggregates"]:
            path = f"/os-aggregates/{aggregate['id']}"
            for host in aggregate["hosts"]:
                await self.compute("POST", f"{path}/action", {"remove_host": {"host": host}})
            await self.compute("DELETE", path)
        while groups := (await self.compute("GET", "/os-server-groups?all_projects=true"))["server_groups"]:
            for group in groups:
                await self.compute("DELETE", f"/os-server-groups/{group['id']}")
        await asyncio.gather(*map(self._clear_provider, HOSTS))
        # Or every round of a watcher would page through the servers and migrations of earlier tests.
        for table in ("instances", "migrations"):
            await self._edit_cell(f"UPDATE {table} SET updated_at = '2000-01-01 00:00:00.000000'")
        (self.folder / "calls").write_text("")

    async def forget_fences(self, *, file=True, trait=True):
        """Remove the notes in which Nova's plug-in remembers that the fleet has fences."""
        if file:
            (self.folder / "dunnage-fences").unlink(missing_ok=True)
        if trait:
            await self.placement("PUT", "/traits/CUSTOM_DUNNAGE_FENCES")
            await self.placement("DELETE", "/traits/CUSTOM_DUNNAGE_FENCES")

    async def _edit_cell(self, statement):
        def edit():
            with closing(sqlite3.connect(self.folder / "cell1.db", timeout=100)) as cell, cell:
                cell.execute(statement)

        await asyncio.to_thread(edit)

    async def _clear_provider(self, host):
        for consumer in (await self.placement("GET", f"{await self.provider(host)}/allocations"))[
            "allocations"
        ]:
            await self._http.delete(
                f"{self.url('placement')}/allocations/{consumer}", headers={"X-Auth-Token": self.token}
            )
        await self.set_custom_traits(host)
        await self.set_cpu_ratio(host, CPU_RATIO)


@asynccontextmanager
async def administered(folder):
    """The cloud that runs in a folder."""
    async with httpx.AsyncClient(timeout=120, trust_env=False) as http:
        cloud = Cloud(folder, http)
        cloud.token, about = await cloud.login()
        cloud.user, cloud.project = about["user"]["id"], about["project"]["id"]
        yield cloud
