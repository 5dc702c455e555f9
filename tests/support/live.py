"""One fleet on real servers, with workers in this process or in processes of their own."""

import asyncio
import inspect
import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import nats
from faststream.nats import NatsBroker
from msgspec import Raw

from dunnage.cli.config import wiring
from dunnage.cli.config.settings import FleetEntry, Settings
from dunnage.cli.local.servers import free_port
from dunnage.runtime.base.tasks import OUTAGES, end
from dunnage.runtime.broker.endpoints import Endpoints
from dunnage.runtime.broker.tail import Tip
from dunnage.runtime.fleet.handles import Fleet
from dunnage_schemas.codec import convert, decode
from dunnage_schemas.facts import FACTS, Event, Fact
from dunnage_schemas.inbound import encode_event
from tests.support.fleets import flat

DUNNAGE = [sys.executable, "-m", "dunnage"]
EXAMPLES = Path(__file__).parents[2] / "examples"
ALL_ACTING = dict.fromkeys(("descheduler", "overcommit", "packleft", "autoscaler"), "act")
_fleet_numbers = count(1)


async def eventually(test, seconds=40):
    """The first true value of `test`, which may be asynchronous."""
    async with asyncio.timeout(seconds):
        while True:
            value = test()
            if value := (await value if inspect.isawaitable(value) else value):
                return value
            await asyncio.sleep(0.02)


async def assert_closed(nats_port, redis_port):
    """Neither of the test's own servers serves a client that has no password."""
    for port, request, refusal in (
        (nats_port, b"CONNECT {}\r\nPING\r\n", b"Authorization Violation"),
        (redis_port, b"DBSIZE\r\n", b"NOAUTH"),
    ):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        if port == nats_port:
            await reader.readline()
        writer.write(request)
        answer = await reader.readline()
        writer.close()
        assert refusal in answer


def http_get(port, path):
    """The status and body, or None if nothing listens yet."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{port}{path}", timeout=10) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return None, ""


@dataclass
class Process:
    popen: subprocess.Popen
    port: int
    output: Path

    async def get(self, path):
        return await asyncio.to_thread(http_get, self.port, path)

    async def answers(self, path, status):
        assert self.popen.poll() is None, self.output.read_text()
        return (await self.get(path))[0] == status

    async def ready(self):
        await eventually(lambda: self.answers("/readyz", 200))
        return self

    async def metric(self, name, **labels):
        lines = (await self.get("/metrics"))[1].splitlines()
        wanted = [f'{key}="{value}"' for key, value in labels.items()]
        return sum(
            float(line.split()[-1])
            for line in lines
            if line.startswith(name + "{") and all(one in line for one in wanted)
        )

    async def exited(self):
        return await asyncio.to_thread(self.popen.wait, 40)

    def kill(self):
        self.popen.kill()
        self.popen.wait()


class Live:
    def __init__(self, servers, folder, fleet, stack):
        self.servers, self.folder, self.fleet, self._stack = servers, folder, fleet, stack
        self.name, self.nats, self.jetstream = fleet.name, fleet.nats, fleet.nats.jetstream()
        self.redis = fleet.snapshot._redis
        self.settings = folder / "settings.json"
        self.configure()

    def configure(self, **entry):
        """Set this fleet's settings, for the workers that are started afterwards."""
        self._entry = entry
        self.settings.write_text(json.dumps({"fleets": {self.name: entry}}))

    def environment(self, port=None):
        addresses = {"DUNNAGE_NATS_URL": self.servers.nats.url, "DUNNAGE_REDIS_URL": self.servers.redis.url}
        return os.environ | addresses | {"DUNNAGE_HTTP": f"127.0.0.1:{port or free_port()}"}

    async def start(self, *workers):
        """Run workers in this process, all by default. Returns a function that stops them."""
        settings = Settings(nats_url=self.servers.nats.url, redis_url=self.servers.redis.url)
        fleets = {self.name: convert(self._entry, FleetEntry)}
        application = wiring.application(settings, fleets, wiring.named_workers(workers or ["all"], settings))

        async def ready():
            return task.result() if task.done() else not await application.unready()

        task = asyncio.create_task(application.run())
        self._stack.push_async_callback(end, task)
        await eventually(ready)
        return lambda: end(task)

    async def connect_broker(self):
        """Give the test's own handle on the fleet a broker, so that it can act as a worker's replica."""
        self.fleet.broker = NatsBroker(self.servers.nats.url, apply_types=False, logger=None)
        await self.fleet.broker.connect()
        self._stack.push_async_callback(self.fleet.broker.stop)
        return self.fleet.broker

    def spawn(self, *arguments, port=None):
        """Start a command as a process of its own."""
        port = port or free_port()
        output = self.folder / f"{port}.log"
        with output.open("w") as sink:
            command = [*DUNNAGE, *map(str, arguments), "-c", str(self.settings)]
            popen = subprocess.Popen(command, env=self.environment(port), stdout=sink, stderr=sink)
        process = Process(popen, port, output)
        self._stack.callback(process.kill)
        return process

    async def spawn_ready(self, *workers):
        """One process for each argument, which names its workers."""
        return await asyncio.gather(*(self.spawn("run", *names.split()).ready() for names in workers))

    async def run(self, *command):
        options = {"env": self.environment(), "capture_output": True, "text": True, "timeout": 100}
        return await asyncio.to_thread(subprocess.run, list(map(str, command)), **options)

    async def cli(self, *arguments, status=0):
        done = await self.run(*DUNNAGE, *arguments, "-c", self.settings)
        assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stdout + done.stderr
        return done

    async def get(self, kind):
        return json.loads((await self.cli("get", kind, "-o", "json")).stdout)

    async def publish(self, *events):
        """Publish events and wait until they are logged."""
        return await self.judged(await self.fleet.inbox.publish(flat(events)))

    async def send(self, event_type, body):
        """Publish any bytes or JSON, and return the inbox sequence."""
        payload = body if isinstance(body, bytes) else json.dumps(body).encode()
        return (await self.jetstream.publish(f"dunnage.in.{self.name}.{event_type}", payload)).seq

    async def judged(self, sequences):
        async with asyncio.timeout(40):
            return await self.fleet.ledger.judged(sequences)

    async def place(self, request):
        payload = request if isinstance(request, bytes) else encode_event(request)
        return json.loads((await self.nats.request(f"dunnage.rpc.{self.name}.place", payload, 40)).data)

    async def state(self):
        return await self.fleet.mirror.catch_up()

    async def until(self, test):
        """The state, once `test` holds for it."""

        async def passed():
            try:
                state = await self.state()
            except OUTAGES:
                return None
            return state if test(state) else None

        return await eventually(passed)

    async def facts(self, event_type=None):
        """The log from its start, read without the snapshot."""
        facts, last = [], await self.fleet.log.last_revision()
        async with self.fleet.log.reader(Tip()).opened() as reader:
            while reader.position < last:
                for message in await reader.take():
                    event = decode(message.data, Event[Raw])
                    facts.append(decode(event.data, FACTS[event.type]))
        return [fact for fact in facts if event_type in (None, fact.TYPE)]

    async def dead_letters(self):
        stream = f"dunnage-dead-{self.name}"
        last = (await self.jetstream.stream_info(stream)).state.last_seq
        return [
            json.loads((await self.jetstream.get_msg(stream, one + 1)).data)["data"] for one in range(last)
        ]

    async def assert_redis_equals_the_log(self):
        async def caught_up():
            with suppress(*OUTAGES):
                image, tip, whole = await self.fleet.snapshot.contents()
                end = await self.fleet.log.last_revision()
                return image.state() if tip.revision == end and (whole or not end) else None

        async def fold():
            folded = (await self.fleet.history.base()).state()
            async for _, event in self.fleet.history.facts(folded.revision, stored.revision, folded.inbox):
                folded.apply(decode(event, Event[Fact]).data)
            return folded

        stored = await eventually(caught_up)
        folded = await self.fleet.history.retry_if_trimmed(fold)
        assert (stored.tables, stored.inbox) == (folded.tables, folded.inbox)


def all_decided(count):
    return lambda state: len(state.workloads) == count and not state.backlog.pending


@asynccontextmanager
async def deployment(servers, folder):
    async def ignore(_error):
        """The tests stop servers on purpose."""

    async with AsyncExitStack() as stack:
        endpoints = Endpoints(servers.nats.url, servers.redis.url)
        client = await nats.connect(
            endpoints.nats_servers, error_cb=ignore, max_reconnect_attempts=-1, reconnect_time_wait=0.2
        )
        redis = endpoints.open_redis()
        stack.push_async_callback(client.close)
        stack.push_async_callback(redis.aclose)
        fleet = Fleet(f"fleet-{next(_fleet_numbers)}", client, redis)
        await fleet.ensure_streams()
        yield Live(servers, folder, fleet, stack)
