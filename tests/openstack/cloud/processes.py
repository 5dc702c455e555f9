"""Starts a real Keystone, Placement and Nova on loopback. They end with the process that started them."""

import asyncio
import json
import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from dunnage.cli.local.servers import Server, port_is_free
from tests.openstack.cloud.client import SMALL, administered, until
from tests.openstack.cloud.configuration import HOSTS, INSTALLED, PASSWORD, REGION, write_configuration

_SERVICE = [str(INSTALLED / "openstack/bin/python"), str(Path(__file__).with_name("service.py"))]
_PORTS = ("keystone", "placement", "nova", "standin", "rabbitmq", "epmd", "erlang", "dunnage")
# `Server` wants a port for these too, though they listen on none.
_SILENT = ("conductor", "scheduler", *HOSTS)


class _Launcher:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.servers = folder, stack, {}
        # Below those that the kernel hands out, since some stay unbound for minutes.
        free = filter(port_is_free, count(20_000 + os.getpid() % 500 * 20))
        self.ports = {name: next(free) for name in (*_PORTS, *_SILENT)}
        variables = {
            "PATH": f"{INSTALLED}/rabbitmq/bin:{os.environ['PATH']}",
            "HOME": folder,
            "LC_ALL": "C.UTF-8",
            "OS_KEYSTONE_CONFIG_DIR": folder,
            "OS_PLACEMENT_CONFIG_DIR": folder,
            "OS_NOVA_CONFIG_DIR": folder,
            "OS_NOVA_CONFIG_FILES": f"{INSTALLED}/openstack/etc/nova/api-paste.ini;nova.conf",
            "OS_NOVA_DISABLE_EVENTLET_PATCHING": "true",
            "TEST_CLOUD": folder,
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": self.ports["epmd"],
            "ERL_INETRC": folder / "inetrc",
            "RABBITMQ_NODENAME": "rabbit@localhost",
            "RABBITMQ_DIST_PORT": self.ports["erlang"],
            "RABBITMQ_CONFIG_FILE": folder / "rabbitmq.conf",
            "RABBITMQ_ENABLED_PLUGINS_FILE": folder / "rabbitmq/plugins",
            "RABBITMQ_MNESIA_BASE": folder / "rabbitmq",
            "RABBITMQ_LOG_BASE": folder / "rabbitmq",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none -kernel inet_dist_use_interface {127,0,0,1}",
        }
        # From an empty environment, so that no proxy or cloud of the user's is picked up.
        self.environment = ["env", "-i", *(f"{name}={value}" for name, value in variables.items())]

    def start(self, name, ready, *command):
        command = [*self.environment, *map(str, command)]
        server = self.servers[name] = Server(
            name, self.ports[name], command=command, folder=self.folder / name, ready=ready
        )
        self.stack.callback(server.kill)
        server.start()

    def serve(self, name, module):
        self.start(name, "Serving", *_SERVICE, "wsgi", name, module, self.ports[name])

    def manage(self, project, *lines):
        option = shlex.quote(f"--config-file={self.folder}/{project}.conf")
        runs = [f"{option} {line}" for line in lines]
        command = [*self.environment, *_SERVICE, "each", f"{project}-manage", *runs]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=self.folder)
        assert done.returncode == 0, done.stdout + done.stderr

    def rabbitmq(self):
        self.start("epmd", "epmd running", "epmd", "-d")
        self.start(
            "rabbitmq", "Server startup complete", INSTALLED / "rabbitmq/lib/rabbitmq/sbin/rabbitmq-server"
        )

    def keystone(self):
        address = f"http://127.0.0.1:{self.ports['keystone']}/v3"
        urls = f"--bootstrap-public-url={address} --bootstrap-internal-url={address}"
        self.manage(
            "keystone",
            "db_sync",
            f"fernet_setup --keystone-user={os.getuid()} --keystone-group={os.getgid()}",
            f"bootstrap --bootstrap-password={PASSWORD} --bootstrap-region-id={REGION} {urls}",
        )
        self.serve("keystone", "keystone.wsgi.api")

    def placement(self):
        self.serve("standin", "standin")
        self.manage("placement", "db sync")
        self.serve("placement", "placement.wsgi.api")

    def cells(self):
        cell0 = shlex.quote(f"--database_connection=sqlite:///{self.folder}/cell0.db")
        cells = f"cell_v2 map_cell0 {cell0}", "cell_v2 create_cell --name=cell1"
        self.manage("nova", "api_db sync", *cells, "db sync")

    def nova(self, program, name, *files):
        options = [f"--config-file={self.folder}/{file}.conf" for file in ("nova", *files)]
        self.start(name, f"Starting {program} node", *_SERVICE, f"nova-{program}", *options)


def _together(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        for started in [pool.submit(*job) for job in jobs]:
            started.result()


async def _register(folder):
    async with administered(folder) as cloud:
        await cloud.register_endpoints()


async def _furnish(folder):
    async def hosts_have_room():
        listed = await cloud.placement("GET", "/resource_providers?resources=VCPU:1")
        return len(listed["resource_providers"]) == len(HOSTS)

    async with administered(folder) as cloud:
        await cloud.flavor(id=SMALL, name=SMALL)
        await until(hosts_have_room)


@contextmanager
def running_cloud(folder):
    """Its processes, by name."""
    assert Path(_SERVICE[0]).exists(), "OpenStack is not installed: run `make e2e-openstack`"
    with ExitStack() as stack:
        launch = _Launcher(folder, stack)
        write_configuration(folder, launch.ports)
        (folder / "ports.json").write_text(json.dumps(launch.ports))
        _together([launch.cells], [launch.keystone], [launch.placement], [launch.rabbitmq])
        asyncio.run(_register(folder))
        _together(
            [launch.serve, "nova", "nova.wsgi.osapi_compute"],
            [launch.nova, "conductor", "conductor"],
            [launch.nova, "scheduler", "scheduler", "scheduler"],
        )
        _together(*([launch.nova, "compute", host, host] for host in HOSTS))
        asyncio.run(_furnish(folder))
        launch.manage("nova", "cell_v2 discover_hosts")
        yield launch.servers
