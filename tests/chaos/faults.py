"""Faults on one NATS server and one Redis. The seed decides their order and their lengths.

All overlap but the losses of a log, each of which comes alone.
"""

import asyncio
import resource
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

from dunnage.cli.local.servers import local_servers
from dunnage.runtime.base.tasks import task_group
from tests.chaos import losses
from tests.chaos.checker import activity
from tests.chaos.collector import NATS_TROUBLE
from tests.chaos.replicas import GROUPS, Failed, until

# A lease lasts 5 s.
_PAUSE_SECONDS = (5.5, 7.0)
_DOWN_SECONDS = (0.0, 2.0)
_TROUBLE_SECONDS = (2.0, 4.0)
_READING_SECONDS = 1.0
_LEAST_A_MINUTE = {"start": 120, "grant": 10, "move": 4, "resize": 2, "remove": 1, "evict": 6}
_LEAST_A_MINUTE |= {"reclaims": 1, "gangs started": 4, "gangs kept waiting": 4, "starts after moves": 2}
_SIGNS = {"duplicate": "duplicates", "reorder": "overtaken"}
# How many seconds a wrong clock is ahead.
_SKEWS = (-8 * 86_400, -3600, -90, 90, 3600, 8 * 86_400)
# A recovery takes as long as a round of all other faults, so only some rounds have losses.
_ROUNDS_PER_LOSS = 6
KINDS = (
    *((how, group) for how in ("kill", "terminate", "pause", "partition") for group in GROUPS),
    *((how, "log") for how in losses.KINDS),
    ("skew", "hosts"),
    ("skew", "nats"),
    ("fill", "nats"),
    ("partition", "redis"),
    ("kill", "nats"),
    ("kill", "redis"),
    ("wipe", "redis"),
    ("restore", "redis"),
    ("duplicate", "events"),
    ("reorder", "events"),
)


def plan(seed, count):
    """Rounds in which each kind comes once, as (how, what, seconds, a share of the gap before it)."""
    chance, planned, rounds = Random(f"{seed}/faults"), [], cycle(range(_ROUNDS_PER_LOSS))
    while len(planned) < count:
        kinds = [kind for kind in KINDS if kind[1] != "log"] if next(rounds) else KINDS
        for how, what in chance.sample(kinds, len(kinds)):
            span = _TROUBLE_SECONDS if what == "events" or how == "fill" else _DOWN_SECONDS
            span = _PAUSE_SECONDS if how in ("pause", "partition", "skew") else span
            planned.append((how, what, chance.uniform(*span), chance.uniform(0, 2)))
    return planned[:count]


class Single:
    FAULTS = 1000

    def __init__(self, servers, folder):
        self.settings = {"natsUrl": servers.nats.url, "redisUrl": servers.redis.url}
        self._servers, self._data, self._dump = servers, folder / "redis", folder / "old.rdb"
        self.linked, self._streams = (servers.nats, servers.redis), folder / "nats/jetstream/$G/streams"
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
        self._chance, begun, subjects = Random(f"{options.seed}/skews"), [], cycle(rig.subjects)
        try:
            async with task_group(_keep_reading_redis(rig)), asyncio.TaskGroup() as group:
                for how, what, seconds, share in plan(options.seed, options.faults):
                    await asyncio.sleep(options.gap * share)
                    noted = partial(note, f"{how} {what}")
                    if what != "log":
                        begun.append(group.create_task(self._fault(rig, how, what, seconds, noted)))
                        continue
                    await asyncio.gather(*begun)
                    await rig.recovered()
                    noted(fleet=(subject := next(subjects)).name)
                    await losses.lose_log(rig, subject, how, self._servers.nats, self._streams)
                    await rig.recovered()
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
        elif how == "skew":
            clocks = [rig.nats_clock] if what == "nats" else [one.clock for one in rig.replicas]
            note(seconds=seconds, ahead=(skews := self._chance.choices(_SKEWS, k=len(clocks))))
            for clock, ahead in zip(clocks, skews, strict=True):
                clock.skew(ahead, seconds)
            await asyncio.sleep(seconds)
        elif how == "partition":
            note(seconds=seconds)
            await _partition([one.links[what] for one in rig.replicas], seconds)
        else:
            async with self._turns[what]:
                note(seconds=seconds)
                await self._hit_server(rig, getattr(self._servers, what), how, seconds)

    async def _hit_server(self, rig, server, how, seconds):
        if how == "wipe":
            async with Redis.from_url(self._servers.redis.url) as redis:
                await redis.flushall()
            return
        if how == "fill":
            # No file of the server can then be written. It has to be started again once there is room.
            resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (0, 0))
            await asyncio.sleep(seconds)
            with suppress(*NATS_TROUBLE):
                await rig.connection.jetstream(timeout=1).publish("$KV.dunnage-leases.full")
                raise Failed("NATS acknowledged a message while its disk was full")
            seconds = 0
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
    elif how == "partition":
        await _partition(replica.links.values(), seconds)
    else:
        if how == "kill":
            replica.signal(signal.SIGKILL)
        await (replica.ended() if how == "kill" else rig.stop(replica))
        await asyncio.sleep(seconds)
        replica.start()
    replica.taken = False


async def _partition(links, seconds):
    for link in links:
        link.cut()
    await asyncio.sleep(seconds)
    for link in links:
        link.mend()


async def _trouble_events(outbox, how, seconds):
    """It lasts until such an event is acknowledged, which an outage may put off."""
    first, sign = len(outbox.acknowledged), _SIGNS[how]
    outbox.troubles[how] += 1
    await asyncio.sleep(seconds)
    await until(lambda: activity(outbox.acknowledged[first:], [])[sign], f"{sign} among the events")
    outbox.troubles[how] -= 1
