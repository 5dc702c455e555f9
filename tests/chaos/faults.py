"""Faults that overlap, on one NATS server and one Redis. The seed decides their order and their lengths."""

import asyncio
import shutil
import signal
import time
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from functools import partial
from itertools import cycle
from math import ceil
from random import Random

from redis.asyncio import Redis
from redis.exceptions import RedisError

from dunnage.cli.servers import local_servers
from dunnage.runtime.tasks import alongside
from tests.chaos.checker import activity
from tests.chaos.replicas import GROUPS, Failed, until

# A lease lasts 5 s.
_PAUSE_SECONDS = (5.5, 7.0)
_DOWN_SECONDS = (0.0, 2.0)
_TROUBLE_SECONDS = (2.0, 4.0)
_READING_SECONDS = 1.0
_LEAST_A_MINUTE = {"start": 120, "grant": 10, "move": 4, "resize": 2, "remove": 1}
_SIGNS = {"duplicate": "duplicates", "reorder": "overtaken"}
KINDS = (
    *((how, group) for how in ("kill", "terminate", "pause") for group in GROUPS),
    ("kill", "nats"),
    ("kill", "redis"),
    ("wipe", "redis"),
    ("restore", "redis"),
    ("duplicate", "events"),
    ("reorder", "events"),
)


def plan(seed, count):
    """Rounds in which each kind comes once, as (how, what, seconds, a share of the gap before it)."""
    chance, planned = Random(f"{seed}/faults"), []
    while len(planned) < count:
        for how, what in chance.sample(KINDS, len(KINDS)):
            span = (
                _PAUSE_SECONDS if how == "pause" else _TROUBLE_SECONDS if what == "events" else _DOWN_SECONDS
            )
            planned.append((how, what, chance.uniform(*span), chance.uniform(0, 2)))
    return planned[:count]


class Single:
    KINDS = KINDS

    def __init__(self, servers, folder):
        self.settings = {"natsUrl": servers.nats.url, "redisUrl": servers.redis.url}
        self._servers, self._data, self._dump = servers, folder / "redis", folder / "old.rdb"
        self._turns = defaultdict(asyncio.Lock)

    @classmethod
    @contextmanager
    def started(cls, folder):
        with local_servers(folder) as servers:
            yield cls(servers, folder)

    async def redis_url(self, _):
        return self._servers.redis.url

    def least(self, options):
        """What each fleet's load must come to."""
        rounds, minutes = options.faults // len(KINDS), options.faults * options.gap / 60
        trouble = dict.fromkeys(_SIGNS.values(), rounds)
        return trouble | {action: ceil(each * max(0.5, minutes)) for action, each in _LEAST_A_MINUTE.items()}

    async def inflict(self, rig, options, note):
        await self._save()
        try:
            async with alongside(_keep_reading_redis(rig)), asyncio.TaskGroup() as group:
                for how, what, seconds, share in plan(options.seed, options.faults):
                    await asyncio.sleep(options.gap * share)
                    group.create_task(self._fault(rig, how, what, seconds, partial(note, f"{how} {what}")))
        except* Failed as failures:
            raise failures.exceptions[0] from None

    def figures(self, faults):
        kinds = Counter(fault["fault"] for fault in faults)
        yield ", ".join(f"{count} {kind}" for kind, count in sorted(kinds.items()))
        yield f"{sum(fault.get('leader', False) for fault in faults)} hit a process that had taken a lease"

    async def _fault(self, rig, how, what, seconds, note):
        if what in GROUPS:
            await _hit_worker(rig, how, what, seconds, note)
        elif what == "events":
            note(seconds=seconds)
            await asyncio.gather(*(_trouble_events(one.world.outbox, how, seconds) for one in rig.subjects))
        else:
            async with self._turns[what]:
                note(seconds=seconds)
                await self._hit_server(getattr(self._servers, what), how, seconds)

    async def _hit_server(self, server, how, seconds):
        if how == "wipe":
            async with Redis.from_url(self._servers.redis.url) as redis:
                await redis.flushall()
            return
        old = self._dump.read_bytes()
        if how == "restore":
            await self._save()
        await asyncio.to_thread(server.kill)
        if how == "restore":
            # Redis reads a dump that it finds in the place of its append-only file.
            shutil.rmtree(self._data)
            self._data.mkdir()
            (self._data / "appendonly.aof").write_bytes(old)
        await asyncio.sleep(seconds)
        await asyncio.to_thread(server.start)

    async def _save(self):
        """Take the dump that the next restore will bring back. An empty one would only be another wipe."""

        async def saved():
            with suppress(RedisError):
                async with Redis.from_url(self._servers.redis.url) as redis:
                    return await redis.dbsize() and await redis.save()

        await until(saved, "Redis to hold something")
        shutil.copy(self._data / "dump.rdb", self._dump)


async def _keep_reading_redis(rig):
    """At the end alone, the rebuild after one fault would hide what an earlier one had left wrong."""
    for subject in cycle(rig.subjects):
        await asyncio.sleep(_READING_SECONDS / len(rig.subjects))
        await rig.read_redis(subject)


async def _hit_worker(rig, how, group, seconds, note):
    """It takes the replica that last took a lease, since the loss of a standby shows little."""
    replicas = [one for one in rig.replicas if one.group == group]
    while not (free := [one for one in replicas if not one.taken]):
        await asyncio.sleep(0.05)
    replica = max(free, key=lambda one: (one.led_at, -one.hit_at))
    if replica.status is not None:
        raise Failed(f"{replica.name} ended by itself with status {replica.status}")
    replica.taken, replica.hit_at = True, time.monotonic()
    note(seconds=seconds, replica=replica.name, leader=bool(replica.led_at))
    if how == "pause":
        replica.signal(signal.SIGSTOP)
        await asyncio.sleep(seconds)
        replica.signal(signal.SIGCONT)
    else:
        if how == "kill":
            replica.signal(signal.SIGKILL)
        await (replica.ended() if how == "kill" else rig.stop(replica))
        await asyncio.sleep(seconds)
        replica.start()
    replica.taken = False


async def _trouble_events(outbox, how, seconds):
    """It lasts until such an event is acknowledged, which an outage may put off."""
    first, sign = len(outbox.acknowledged), _SIGNS[how]
    outbox.troubles[how] += 1
    await asyncio.sleep(seconds)
    await until(lambda: activity(outbox.acknowledged[first:], [])[sign], f"{sign} among the events")
    outbox.troubles[how] -= 1
