"""Clustered servers on loopback: three NATS nodes, Redis under Sentinel, and a Redis Cluster.

Each has a `url` for Dunnage, and `nodes` that can be killed and started again. Every call blocks.
"""

import asyncio
import json
import socket
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import permutations

import nats
from redis import Redis, RedisError

from dunnage.cli.local.servers import HOST, Server, find_program, free_port
from dunnage.runtime.base.tasks import OUTAGES
from tests.support.network import Link


def until(test, seconds=60):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(*OUTAGES):
            if value := test():
                return value
        time.sleep(0.05)
    raise TimeoutError(f"{test.__qualname__} never held")


def nats_server(folder, config):
    """Not yet started. `config` is the server's own settings as a dict, or as text."""
    port, path = free_port(), folder.with_suffix(".conf")
    folder.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(config if isinstance(config, str) else json.dumps(config, indent=1))
    command = [find_program("nats-server"), "-c", path, "-a", HOST, "-p", port, "-js", "-sd", "."]
    return Server("nats", port, command=list(map(str, command)), folder=folder, ready="Server is ready")


def redis_server(folder, *lines, sentinel=False, port=None):
    """Not yet started. Its settings are in a file, which it rewrites when its role changes."""
    port, path = port or free_port(), folder.with_suffix(".conf")
    folder.parent.mkdir(parents=True, exist_ok=True)
    own = [] if sentinel else ['save ""', "appendonly yes", "repl-diskless-sync-delay 0"]
    path.write_text("\n".join([f"bind {HOST}", f"port {port}", *own, *lines, ""]))
    command = [str(find_program("redis-server", "valkey-server")), str(path), *["--sentinel"] * sentinel]
    ready = "+monitor" if sentinel else "Ready to accept connections"
    return Server("redis", port, command=command, folder=folder, ready=ready)


def _started(stack, servers):
    for server in servers:
        stack.callback(server.kill)
        server.start()
    return servers


def _addresses(servers):
    return ",".join(f"{HOST}:{server.port}" for server in servers)


def _ask(server, *command):
    with Redis(HOST, server.port, socket_timeout=2, decode_responses=True, protocol=2, retry=None) as client:
        return client.execute_command(*command)


@dataclass
class NatsCluster:
    nodes: list
    # If it is linked, the link by which one node reaches another, by their numbers.
    links: dict

    def links_of(self, node):
        return [link for ends, link in self.links.items() if self.nodes.index(node) in ends]

    @property
    def url(self):
        return ",".join(node.url for node in self.nodes)

    def leader(self, stream):
        """The node that leads a stream, once all of its running replicas are current."""

        async def settled(jetstream):
            group = (await jetstream.stream_info(stream)).cluster
            running = [one for one in group.replicas if self.nodes[int(one.name)].running]
            return group.leader and all(one.current for one in running) and self.nodes[int(group.leader)]

        return self._until(settled, 180)

    def _until(self, test, seconds=60):
        async def ask():
            async def ignore(_error):
                """The tests stop servers on purpose."""

            urls = [node.url for node in self.nodes if node.running]
            async with await nats.connect(urls, error_cb=ignore, max_reconnect_attempts=1) as client:
                return await test(client.jetstream(timeout=1))

        return until(lambda: asyncio.run(ask()), seconds)


@contextmanager
def nats_cluster(folder, *, delay=None, syncing=False):
    """Use it outside an event loop, or from a thread, as also `leader`.

    With a `delay`, which may be 0, the nodes reach each other through links that take so many seconds.
    """

    async def takes_three_replicas(jetstream):
        await jetstream.add_stream(name="probe", num_replicas=3, storage="memory")
        return await jetstream.delete_stream("probe")

    def config(n):
        ports = [links[n, m].port if links else routes[m] for m in range(3) if m != n]
        peers = {
            "name": "test",
            "listen": f"{HOST}:{routes[n]}",
            "routes": [f"nats://{HOST}:{p}" for p in ports],
        }
        if links:
            # Nodes tell each other of their addresses, and would connect around the links.
            peers["advertise"] = f"{HOST}:{nowhere.getsockname()[1]}"
        storage = {"jetstream": {"sync_interval": "always"}} if syncing else {}
        return {"server_name": f"{n}", "cluster": peers} | storage

    routes = [free_port() for _ in range(3)]
    with ExitStack() as stack:
        stack.enter_context(nowhere := socket.socket()).bind((HOST, 0))
        pairs = () if delay is None else permutations(range(3), 2)
        links = {(n, m): stack.enter_context(Link(routes[m], delay)) for n, m in pairs}
        servers = [nats_server(folder / f"nats{n}", config(n)) for n in range(3)]
        cluster = NatsCluster(_started(stack, servers), links)
        cluster._until(takes_three_replicas)
        yield cluster


@dataclass
class SentinelRedis:
    nodes: list
    sentinels: list

    @property
    def url(self):
        return f"redis+sentinel://{_addresses(self.sentinels)}/main"

    def primary(self, key=None):
        """Once every running node is known to the sentinels and in step."""

        def settled():
            port = int(_ask(self.sentinels[0], "SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main")[1])
            primary = next(node for node in self.nodes if node.port == port)
            replicas = [node for node in self.nodes if node.running and node is not primary]
            known = (_ask(one, "SENTINEL", "REPLICAS", "main") for one in self.sentinels)
            met = (_ask(one, "SENTINEL", "SENTINELS", "main") for one in self.sentinels)
            ready = all(map(_is_in_step, replicas)) and all(known) and all(len(one) == 2 for one in met)
            return ready and primary.running and primary

        return until(settled)


def _is_in_step(replica):
    return _ask(replica, "INFO").get("master_link_status") == "up"


@contextmanager
def sentinel_redis(folder):
    """A primary, a replica, and three sentinels that fail over after a second of silence."""
    with ExitStack() as stack:
        first = redis_server(folder / "redis0")
        nodes = _started(stack, [first, redis_server(folder / "redis1", f"replicaof {HOST} {first.port}")])
        until(lambda: _is_in_step(nodes[1]))
        watch = [
            f"sentinel monitor main {HOST} {first.port} 2",
            "sentinel down-after-milliseconds main 1000",
            "sentinel failover-timeout main 3000",
        ]
        sentinels = [redis_server(folder / f"sentinel{n}", *watch, sentinel=True) for n in range(3)]
        watched = SentinelRedis(nodes, _started(stack, sentinels))
        watched.primary()
        yield watched


@dataclass
class ShardedRedis:
    nodes: list

    @property
    def url(self):
        return f"redis+cluster://{_addresses(self.nodes)}"

    def primary(self, key):
        """The node that has a key, once every running node agrees that the cluster is whole."""

        def settled():
            running = [node for node in self.nodes if node.running]
            whole = all("cluster_state:ok" in _ask(node, "CLUSTER", "INFO") for node in running)
            following = (node for node in running if _ask(node, "ROLE")[0] == "slave")
            return whole and all(map(_is_in_step, following)) and next(filter(has_key, running), None)

        def has_key(node):
            with suppress(RedisError):
                return _ask(node, "EXISTS", key) is not None
            return False

        return until(settled)


@contextmanager
def sharded_redis(folder):
    """Three shards, each with a replica, that fail over after a second of silence."""
    buses = [free_port() for _ in range(6)]
    lines = "cluster-enabled yes", "cluster-node-timeout 1000", "cluster-replica-validity-factor 0"
    with ExitStack() as stack:
        servers = [
            redis_server(folder / f"redis{n}", *lines, f"cluster-port {bus}") for n, bus in enumerate(buses)
        ]
        nodes = _started(stack, servers)
        for n, node in enumerate(nodes):
            _ask(node, "CLUSTER", "SET-CONFIG-EPOCH", n + 1)
        for n, node in enumerate(nodes[:3]):
            _ask(node, "CLUSTER", "ADDSLOTSRANGE", 16384 * n // 3, 16384 * (n + 1) // 3 - 1)
        for node in nodes[1:]:
            _ask(node, "CLUSTER", "MEET", HOST, nodes[0].port, buses[0])
        for primary, replica in zip(nodes[:3], nodes[3:], strict=True):
            name = _ask(primary, "CLUSTER", "MYID")
            until(lambda replica=replica, name=name: _ask(replica, "CLUSTER", "REPLICATE", name))
        sharded = ShardedRedis(nodes)
        sharded.primary("any")
        yield sharded
