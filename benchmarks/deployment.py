"""Private servers and worker processes for the benchmarks, driven through the `dunnage` command."""

import os
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from dunnage.cli.servers import free_port, local_servers

_DUNNAGE = [sys.executable, "-m", "dunnage"]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Deployment:
    def __init__(self, nats_url: str, redis_url: str, stack: ExitStack) -> None:
        self.nats_url, self._stack = nats_url, stack
        self._environment = os.environ | {"DUNNAGE_NATS_URL": nats_url, "DUNNAGE_REDIS_URL": redis_url}

    def start(self, worker: str) -> subprocess.Popen[bytes]:
        """Run a worker in a process of its own, and wait until it is ready."""
        address = f"127.0.0.1:{free_port()}"
        environment = self._environment | {"DUNNAGE_HTTP": address}
        process = subprocess.Popen([*_DUNNAGE, "run", worker], env=environment, stderr=subprocess.DEVNULL)
        self._stack.callback(process.wait)
        self._stack.callback(process.terminate)
        while process.poll() is None:
            with suppress(OSError), _DIRECT.open(f"http://{address}/readyz"):
                return process
            time.sleep(0.05)
        raise RuntimeError(f"the {worker} did not start")

    def command(self, *arguments: str) -> str:
        return subprocess.check_output([*_DUNNAGE, *arguments], env=self._environment, text=True)


@contextmanager
def deployment() -> Iterator[Deployment]:
    with TemporaryDirectory() as data, local_servers(Path(data)) as servers, ExitStack() as stack:
        yield Deployment(servers.nats.url, servers.redis.url, stack)
