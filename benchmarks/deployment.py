"""Private servers and worker processes for the benchmarks, driven through the `dunnage` command."""

import asyncio
import os
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from dunnage.cli.local.servers import free_port, local_servers

_DUNNAGE = [sys.executable, "-m", "dunnage"]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# Of CPU in about a second.
_RESTING_SECONDS = 0.15


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_bytes(pid: int) -> int:
    """The most memory that a process has had resident."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


class Running(NamedTuple):
    workers: str
    process: subprocess.Popen[bytes]
    address: str

    def metric(self, name: str, **labels: str) -> float:
        with _DIRECT.open(f"http://{self.address}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()


class Deployment:
    def __init__(
        self,
        folder: Path,
        stack: ExitStack,
        *,
        syncing: bool = True,
        nats_url: str | None = None,
        build: Mapping[str, str] = {},
    ) -> None:
        """With `nats_url`, the workers use that NATS. `build` has the variables of `released_build`."""
        self.folder, self._stack = folder, stack
        self.servers = stack.enter_context(local_servers(folder, syncing=syncing))
        self.nats_url = nats_url or self.servers.nats.url
        self.running: list[Running] = []
        self._environment = os.environ | {
            **build,
            "DUNNAGE_NATS_URL": self.nats_url,
            "DUNNAGE_REDIS_URL": self.servers.redis.url,
        }

    def start(self, workers: str, *options: str) -> Running:
        """Run some workers in a process of their own, and wait until it is ready."""
        address = f"127.0.0.1:{free_port()}"
        environment = self._environment | {"DUNNAGE_HTTP": address}
        with (log := self.folder / f"worker-{len(self.running)}.log").open("w") as errors:
            process = subprocess.Popen(
                [*_DUNNAGE, "run", *workers.split(), *options], env=environment, stderr=errors
            )
        self.running.append(running := Running(workers, process, address))
        self._stack.callback(running.stop)
        while process.poll() is None:
            with suppress(OSError), _DIRECT.open(f"http://{address}/readyz"):
                return running
            time.sleep(0.1)
        raise RuntimeError(f"the {workers} did not start: {log.read_text()[-2000:]}")

    def command(self, *arguments: str) -> str:
        return subprocess.check_output([*_DUNNAGE, *arguments], env=self._environment, text=True)

    def cpu_seconds(self) -> dict[str, float]:
        """What each server, and each kind of worker that still runs, has used so far."""
        used = {server.name: cpu_seconds(server.pid) for server in (self.servers.nats, self.servers.redis)}
        for one in self.running:
            if one.process.poll() is None:
                used[one.workers] = used.get(one.workers, 0) + cpu_seconds(one.process.pid)
        return used

    async def at_rest(self) -> None:
        """Wait until the work that trails a run, such as a checkpoint, is done."""
        before = -1.0
        while (used := sum(self.cpu_seconds().values())) - before > _RESTING_SECONDS:
            before = used
            await asyncio.sleep(1.1)


@contextmanager
def deployment(build: Mapping[str, str] = {}) -> Iterator[Deployment]:
    with TemporaryDirectory() as folder, ExitStack() as stack:
        yield Deployment(Path(folder), stack, build=build)
