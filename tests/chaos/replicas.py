"""The worker processes. Each is forked from an interpreter that has Dunnage loaded, so a start is cheap."""

import asyncio
import json
import multiprocessing
import os
from contextlib import suppress

from dunnage.cli.local.servers import HOST
from tests.chaos.clocks import SkewedClock

# The workers that share a process. Each group has two replicas.
GROUPS = {
    "ledger": ["ledger"],
    "scheduler": ["scheduler", "api"],
    "actuator": ["actuator"],
    "watcher": ["watcher"],
    "planners": ["descheduler", "overcommit", "packleft", "autoscaler"],
}

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.chaos.worker"])


class Failed(Exception):
    """The run cannot go on."""


async def until(test, what, seconds=90, every=0.05):
    """Wait for a condition, which may be a coroutine function."""
    try:
        async with asyncio.timeout(seconds):
            while not (await met if asyncio.iscoroutine(met := test()) else met):
                await asyncio.sleep(every)
    except TimeoutError:
        raise Failed(f"waited {seconds} s for {what() if callable(what) else what}") from None


def _work(*arguments):
    from tests.chaos.worker import run

    run(*arguments)


class Replica:
    def __init__(self, group, number, folder, port, links, nats_clock):
        """`links` are its own ways to the servers, by their names. Without one it connects directly."""
        self.group, self.name = group, f"{group}-{number}"
        self.links, self.clock = links, SkewedClock()
        # Whether a fault has it now, and when the last one began.
        self.taken, self.hit_at = False, 0.0
        self._log = folder / f"{self.name}.log"
        self._log.touch()
        command = ["run", *GROUPS[group], "-c", str(folder / "settings.json")]
        urls = {f"DUNNAGE_{name.upper()}_URL": f"{name}://{HOST}:{link.port}" for name, link in links.items()}
        self._arguments = command, urls, self._log, port, (self.clock, nats_clock)
        self._process, self._log_start = None, 0

    @property
    def status(self):
        """None while it runs."""
        return self._process.exitcode

    @property
    def address(self):
        """Where it answers HTTP, once it has been ready."""
        return next((line["http"] for line in self.lines(self._log_start) if line["event"] == "ready"), None)

    @property
    def led_at(self):
        """When this process last took a lease, or an empty text."""
        leads = [line["timestamp"] for line in self.lines(self._log_start) if line["event"] == "leading"]
        return max(leads, default="")

    def lines(self, start=0):
        for line in self._log.read_bytes()[start:].splitlines():
            with suppress(ValueError):
                if isinstance(entry := json.loads(line), dict):
                    yield entry

    def start(self):
        self._log_start = self._log.stat().st_size
        self._process = _FORKS.Process(target=_work, args=self._arguments, daemon=True)
        self._process.start()

    def signal(self, number):
        if self.status is None:
            os.kill(self._process.pid, number)

    async def ended(self):
        await until(lambda: self.status is not None, f"{self.name} to end", 30)

    def close(self):
        if self._process:
            self._process.kill()
            self._process.join()
