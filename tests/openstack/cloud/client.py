"""What a cloud's administrator does, in plain HTTP, so that none of it rests on the code under test."""

import json
import time
from functools import cached_property
from uuid import uuid4

import httpx

from tests.openstack.cloud.configuration import HOSTS, PASSWORD, REGION
from tests.openstack.cloud.standin import PLAIN


def until(test, seconds=120):
    """The first true value of `test`."""
    deadline = time.monotonic() + seconds
    while not (value := test()):
        assert time.monotonic() < deadline, "the cloud did not get there in time"
        time.sleep(0.2)
    return value


class Cloud:
    def __init__(self, folder):
        self.folder, self.ports = folder, json.loads((folder / "ports.json").read_text())
        self.auth = {
            "auth_url": f"{self.url('keystone')}/v3",
            "username": "admin",
            "password": PASSWORD,
            "project_name": "admin",
            "user_domain_id": "default",
            "project_domain_id": "default",
        }
        self._http = httpx.Client(timeout=120, trust_env=False)

    def url(self, service):
        return f"http://127.0.0.1:{self.ports[service]}"

    def login(self, project="admin"):
        """The token, and what Keystone says of it."""
        domain = {"domain": {"id": "default"}}
        identity = {
            "methods": ["password"],
            "password": {"user": {"name": "admin", "password": PASSWORD, **domain}},
        }
        request = {"auth": {"identity": identity, "scope": {"project": {"name": project, **domain}}}}
        answer = self._http.post(f"{self.auth['auth_url']}/auth/tokens", json=request).raise_for_status()
        return answer.headers["X-Subject-Token"], answer.json()["token"]

    @cached_property
    def admin(self):
        return self.login()

    def _call(self, method, url, body, version="", token=None):
        headers = {"X-Auth-Token": token or self.admin[0], "Accept": "application/json"}
        headers |= {"OpenStack-API-Version": version} if version else {}
        answer = self._http.request(method, url, json=body, headers=headers)
        assert answer.is_success, f"{method} {url}: {answer.status_code} {answer.text}"
        return answer.json() if answer.content else None

    def identity(self, method, path, body=None):
        return self._call(method, self.auth["auth_url"] + path, body)

    def compute(self, method, path, body=None, token=None):
        return self._call(method, f"{self.url('nova')}/v2.1{path}", body, "compute 2.100", token)

    def placement(self, method, path, body=None):
        return self._call(method, self.url("placement") + path, body, "placement 1.39")

    def register_endpoints(self):
        urls = {
            "compute": f"{self.url('nova')}/v2.1",
            "placement": self.url("placement"),
            "image": self.url("standin"),
        }
        for kind, url in urls.items():
            service = self.identity("POST", "/services", {"service": {"type": kind, "name": kind}})["service"]
            for interface in ("public", "internal"):
                endpoint = {
                    "service_id": service["id"],
                    "interface": interface,
                    "url": url,
                    "region_id": REGION,
                }
                self.identity("POST", "/endpoints", {"endpoint": endpoint})
        # Nova calls Placement as this user.
        self.grant("service", self.admin[1]["user"]["id"], self.admin[1]["project"]["id"])
        del self.admin

    def grant(self, role, user, project):
        (found,) = self.identity("GET", f"/roles?name={role}")["roles"]
        self.identity("PUT", f"/projects/{project}/users/{user}/roles/{found['id']}")

    def new_project(self):
        """Its id, and a token for it."""
        project = self.identity("POST", "/projects", {"project": {"name": uuid4().hex}})["project"]
        self.grant("admin", self.admin[1]["user"]["id"], project["id"])
        return project["id"], self.login(project["name"])[0]

    def flavor(self, vcpus=1, ram=512, specs=None):
        flavor = {"name": f"f-{uuid4().hex[:8]}", "vcpus": vcpus, "ram": ram, "disk": 1}
        made = self.compute("POST", "/flavors", {"flavor": flavor})["flavor"]["id"]
        if specs:
            self.compute("POST", f"/flavors/{made}/os-extra_specs", {"extra_specs": specs})
        return made

    def group(self, policy):
        group = {"server_group": {"name": policy, "policy": policy}}
        return self.compute("POST", "/os-server-groups", group)["server_group"]["id"]

    def aggregate(self, *hosts, **metadata):
        made = self.compute("POST", "/os-aggregates", {"aggregate": {"name": uuid4().hex}})["aggregate"]["id"]
        self.compute("POST", f"/os-aggregates/{made}/action", {"set_metadata": {"metadata": metadata}})
        for host in hosts:
            self.compute("POST", f"/os-aggregates/{made}/action", {"add_host": {"host": host}})

    def request_boot(self, flavor=None, group=None, token=None, **fields):
        server = {"name": "vm", "flavorRef": flavor or self.flavor(), "imageRef": PLAIN, "networks": "none"}
        hints = {"os:scheduler_hints": {"group": group}} if group else {}
        return self.compute("POST", "/servers", {"server": server | fields, **hints}, token)["server"]["id"]

    def server(self, server):
        return self.compute("GET", f"/servers/{server}")["server"]

    def settled(self, server):
        """The server, once Nova has nothing more to do to it."""

        def idle():
            shown = self.server(server)
            return shown if shown["status"] != "BUILD" and not shown["OS-EXT-STS:task_state"] else None

        return until(idle)

    def host_of(self, server):
        shown = self.settled(server)
        assert shown["status"] == "ACTIVE", shown.get("fault") or shown["status"]
        return shown["OS-EXT-SRV-ATTR:host"]

    def boot(self, *arguments, **fields):
        server = self.request_boot(*arguments, **fields)
        self.host_of(server)
        return server

    def migrations(self, server):
        """Newest first."""
        return self.compute("GET", f"/os-migrations?instance_uuid={server}")["migrations"]

    def migrate(self, server, host):
        request = {"os-migrateLive": {"host": host, "block_migration": "auto"}}
        self.compute("POST", f"/servers/{server}/action", request)
        assert self.host_of(server) == host
        until(lambda: self.migrations(server)[0]["status"] == "completed")

    def script(self, what, server):
        """While this file exists, the hypervisor will `stall` or `roll-back` the server's migration."""
        return self.folder / f"{what}-{server}"

    def provider(self, host):
        (found,) = self.placement("GET", f"/resource_providers?name={host}")["resource_providers"]
        return f"/resource_providers/{found['uuid']}"

    def inventories(self, host):
        return self.placement("GET", f"{self.provider(host)}/inventories")["inventories"]

    def change_inventory(self, host, resource_class, **fields):
        path = f"{self.provider(host)}/inventories/{resource_class}"
        self.placement("PUT", path, self.placement("GET", path) | fields)

    def set_custom_traits(self, host, *traits):
        for trait in traits:
            self.placement("PUT", f"/traits/{trait}")
        held = self.placement("GET", path := f"{self.provider(host)}/traits")
        kept = [trait for trait in held["traits"] if not trait.startswith("CUSTOM_")]
        self.placement("PUT", path, held | {"traits": [*kept, *traits]})

    def set_service(self, host, **fields):
        (service,) = self.compute("GET", f"/os-services?binary=nova-compute&host={host}")["services"]
        self.compute("PUT", f"/os-services/{service['id']}", fields)

    def clear(self):
        """Undo what a test has done."""

        def emptied():
            servers = self.compute("GET", "/servers/detail?all_tenants=1")["servers"]
            for server in servers:
                if server["OS-EXT-STS:task_state"] != "deleting":
                    # It may be gone by now, so the answer does not matter.
                    url = f"{self.url('nova')}/v2.1/servers/{server['id']}"
                    self._http.delete(url, headers={"X-Auth-Token": self.admin[0]})
            return not servers

        for script in self.folder.glob("stall-*"):
            script.unlink()
        until(emptied)
        for aggregate in self.compute("GET", "/os-aggregates")["aggregates"]:
            for host in aggregate["hosts"]:
                self.compute(
                    "POST", f"/os-aggregates/{aggregate['id']}/action", {"remove_host": {"host": host}}
                )
            self.compute("DELETE", f"/os-aggregates/{aggregate['id']}")
        for service in self.compute("GET", "/os-services?binary=nova-compute")["services"]:
            if (service["status"], service["state"]) != ("enabled", "up"):
                self.set_service(service["host"], status="enabled", forced_down=False)
        for host in HOSTS:
            self.set_custom_traits(host)
            self.change_inventory(host, "VCPU", allocation_ratio=2.0, max_unit=16)
