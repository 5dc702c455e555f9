"""The fleet's state in Redis: a hash for each table, and a head that says which revision they reflect.

The ledger keeps it by folding the log into it, so it is always exactly some prefix of the log, or has the
revision 0. Each write is guarded by the head, and records pass through as opaque bytes. The head also holds
each hash's size, under its key, so that one which Redis has evicted is missed.
"""

import asyncio
from collections.abc import Iterable
from itertools import islice
from typing import Any
from uuid import uuid4

from redis.asyncio import Redis

from dunnage.files.image import Image, check_format, effect_of
from dunnage.runtime.checkpoints import Checkpoints
from dunnage.runtime.log import Log, Tip, step
from dunnage.runtime.tasks import Interrupted
from dunnage_schemas.facts import FORMAT, TABLES

# Lets facts gather into one write.
_GATHER_SECONDS = 0.01
_RECORDS_PER_WRITE = 1000

# Lua does not roll back, so every check comes before the first write.
_GUARD = """
local head = redis.call('HMGET', KEYS[1], 'revision', 'id')
if (head[1] or '0') ~= ARGV[1] or (head[2] or '') ~= ARGV[2] then return 0 end
"""
_CLEAR = f"""{_GUARD}
redis.call('UNLINK', unpack(KEYS))
redis.call('HSET', KEYS[1], 'revision', 0, 'id', ARGV[3])
return 1
"""
# An empty record deletes.
_WRITE = f"""{_GUARD}
for key = 2, #KEYS do
  if redis.call('HLEN', KEYS[key]) ~= tonumber(redis.call('HGET', KEYS[1], KEYS[key]) or 0) then return 0 end
end
for at = 7, #ARGV, 3 do
  local key = KEYS[tonumber(ARGV[at])]
  if ARGV[at + 2] == '' then redis.call('HDEL', key, ARGV[at + 1])
  else redis.call('HSET', key, ARGV[at + 1], ARGV[at + 2]) end
end
for key = 2, #KEYS do redis.call('HSET', KEYS[1], KEYS[key], redis.call('HLEN', KEYS[key])) end
redis.call('HSET', KEYS[1], 'revision', ARGV[3], 'id', ARGV[4], 'inbox', ARGV[5], 'format', ARGV[6])
return 1
"""
_CHANGED = "the snapshot was emptied, rolled back or written by another ledger"

Head = dict[bytes, bytes]


def _tip(head: Head) -> Tip:
    check_format(head.get(b"format", b"0"))
    return Tip(int(head.get(b"revision", 0)), head.get(b"id", b"").decode())


class Snapshot:
    def __init__(self, redis: Redis, fleet: str) -> None:
        self._redis, self._fleet = redis, fleet
        self._checking: asyncio.Future[Any] | None = None

    def key(self, table: str) -> str:
        return f"dunnage:{{{self._fleet}}}:{table}"

    async def check(self) -> None:
        """Raises unless the server that has this fleet answers, with data of a format that we read."""
        # A cluster's client learns of a fail-over only from a call that fails, so none is cancelled.
        if self._checking is None or self._checking.done():
            self._checking = asyncio.gather(
                self._redis.hget(self.key("head"), "format"), return_exceptions=True
            )
        (written,) = await asyncio.shield(self._checking)
        if isinstance(written, BaseException):
            raise written
        check_format(written or 0)

    async def image(self) -> tuple[Image, Tip]:
        """The records at the head. A snapshot of which part is missing counts as empty."""
        image, tip, whole = await self.contents()
        return (image, tip) if whole else (Image(), Tip())

    async def contents(self) -> tuple[Image, Tip, bool]:
        """Whatever is there, and whether each hash has the size that the head gives."""
        async with self._redis.pipeline(transaction=True) as transaction:
            for table in ("head", *TABLES):
                transaction.hgetall(self.key(table))
            head, *tables = await transaction.execute()
        tip = _tip(head)
        records = {
            name: {key.decode(errors="replace"): record for key, record in table.items()}
            for name, table in zip(TABLES, tables, strict=True)
            if table
        }
        image = Image(tip.revision, int(head.get(b"inbox", 0)), records)
        return image, tip, self._is_whole(head, map(len, tables))

    async def keep(self, source: Log, checkpoints: Checkpoints) -> None:
        """Follow the log from the head, for ever. Raises `Interrupted` if the snapshot changes under it."""
        head, whole = await self._head()
        tip, inbox = _tip(head), int(head.get(b"inbox", 0))
        if not (whole and await source.holds(tip)):
            tip, inbox = await self._rebuild(head, checkpoints)
        async with source.reader(tip).opened() as reader:
            while True:
                messages, before = await reader.take(), tip
                records: dict[tuple[str, str], bytes] = {}
                for message in messages:
                    tip, event = step(tip, message)
                    if event is not None:
                        inbox, _, written = effect_of(event)
                        records |= written
                if messages:
                    await self._write(before, tip, inbox, records)
                else:
                    head, whole = await self._head()
                    if _tip(head) != tip or (tip.revision and not whole):
                        raise Interrupted(_CHANGED)
                if not reader.arrived.is_set():
                    await asyncio.sleep(_GATHER_SECONDS)

    async def _rebuild(self, head: Head, checkpoints: Checkpoints) -> tuple[Tip, int]:
        """Start from the newest checkpoint. Each write leaves a new id, so a lost one is missed."""
        image, tip = await checkpoints.newest()
        turn = Tip(0, uuid4().hex)
        listed = (key.decode() for key in head if key.startswith(self.key("").encode()))
        keys = list(dict.fromkeys([*map(self.key, ("head", *TABLES, *image.tables)), *listed]))
        await self._run(_CLEAR, keys, [*_tip(head), turn.id])
        rest = (
            ((table, key), one) for table, records in image.tables.items() for key, one in records.items()
        )
        while part := dict(islice(rest, _RECORDS_PER_WRITE)):
            before, turn = turn, Tip(0, uuid4().hex)
            await self._write(before, turn, 0, part)
        await self._write(turn, tip, image.inbox, {})
        return tip, image.inbox

    async def revision(self) -> int:
        return _tip((await self._head())[0]).revision

    async def _head(self) -> tuple[Head, bool]:
        async with self._redis.pipeline(transaction=True) as transaction:
            transaction.hgetall(self.key("head"))
            for table in TABLES:
                transaction.hlen(self.key(table))
            head, *sizes = await transaction.execute()
        return head, self._is_whole(head, sizes)

    def _is_whole(self, head: Head, sizes: Iterable[int]) -> bool:
        expected = [int(head.get(self.key(table).encode(), 0)) for table in TABLES]
        return _tip(head).revision > 0 and expected == list(sizes)

    async def _write(
        self, before: Tip, after: Tip, inbox: int, records: dict[tuple[str, str], bytes]
    ) -> None:
        places = {table: place for place, table in enumerate({*TABLES, *(table for table, _ in records)}, 2)}
        arguments: list[int | str | bytes] = [*before, *after, inbox, FORMAT]
        for (table, key), record in records.items():
            arguments += places[table], key, record
        await self._run(_WRITE, [self.key(table) for table in ("head", *places)], arguments)

    async def _run(self, script: str, keys: list[str], arguments: list[int | str | bytes]) -> None:
        """The script is sent each time, since loading it would need every shard of a cluster."""
        if not await self._redis.eval(script, len(keys), *keys, *arguments):
            raise Interrupted(_CHANGED)
