"""The fleet's state in Redis: a hash for each table, and a head that says which revision they reflect.

The ledger keeps it by folding the log into it, so it is always exactly some prefix of the log. Each write is
guarded by the head, and records pass through as opaque bytes. The head also holds each hash's size, under
its key, so that one which Redis has evicted is missed.
"""

import asyncio
from collections.abc import Iterable
from typing import get_args, get_type_hints

from msgspec import DecodeError, Raw, Struct
from redis.asyncio import Redis

from dunnage.engine.state import State
from dunnage.runtime.log import Log, Tip, check_format, step
from dunnage.runtime.tasks import Interrupted
from dunnage.runtime.telemetry import log
from dunnage_schemas.codec import decode
from dunnage_schemas.facts import FORMAT, TABLES, Changes

_RECORD_TYPES = {table: get_args(hint)[1] for table, hint in get_type_hints(Changes).items()}
# Lets facts gather into one write.
_GATHER_SECONDS = 0.01

# Lua does not roll back, so every check comes before the first write. An empty record deletes.
_WRITE = """
local head = redis.call('HMGET', KEYS[1], 'revision', 'id')
if (head[1] or '0') ~= ARGV[1] or (head[2] or '') ~= ARGV[2] then return 0 end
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


class _OpaqueFact(Struct):
    inbox: int = 0
    explanation: Raw = Raw()
    changes: dict[str, dict[str, Raw]] = {}


class _OpaqueEvent(Struct):
    data: _OpaqueFact


class _Explained(Struct):
    workload: str


def _tip(head: dict[bytes, bytes]) -> Tip:
    check_format(head.get(b"format", b"0"))
    return Tip(int(head.get(b"revision", 0)), head.get(b"id", b"").decode())


class Snapshot:
    def __init__(self, redis: Redis, fleet: str) -> None:
        self._redis, self._fleet = redis, fleet
        self._write = redis.register_script(_WRITE)

    def key(self, table: str) -> str:
        return f"dunnage:{{{self._fleet}}}:{table}"

    async def load(self) -> tuple[State, Tip]:
        """The state at the head. A snapshot that cannot be read counts as empty."""
        async with self._redis.pipeline(transaction=True) as transaction:
            for table in ("head", *TABLES):
                transaction.hgetall(self.key(table))
            head, *tables = await transaction.execute()
        state, tip = State(), _tip(head)
        if tip.revision == 0 or not self._is_whole(head, map(len, tables)):
            return state, Tip()
        try:
            for table, records in zip(TABLES, tables, strict=True):
                for key, record in records.items():
                    state.put(table, key.decode(), decode(record, _RECORD_TYPES[table]))
        except DecodeError as error:
            log.warning("the snapshot is damaged, so the log is read from its start", cause=str(error))
            return State(), Tip()
        state.revision, state.inbox = tip.revision, int(head[b"inbox"])
        return state, tip

    async def keep(self, source: Log) -> None:
        """Follow the log from the head, for ever. Raises `Interrupted` if the snapshot changes under it."""
        tip, inbox = await self._head()
        if tip.revision == 0 or not await source.holds(tip):
            await self._redis.unlink(*map(self.key, ("head", *TABLES)))
            tip, inbox = Tip(), 0
        async with source.reader(tip).opened() as reader:
            while True:
                messages, before = await reader.take(), tip
                records: dict[tuple[str, str], bytes] = {}
                for message in messages:
                    tip, event = step(tip, message)
                    if event is not None:
                        inbox = _gather(event, records)
                if not await self._advance(before, tip, inbox, records):
                    raise Interrupted("the snapshot was emptied, rolled back or written by another ledger")
                if not reader.arrived.is_set():
                    await asyncio.sleep(_GATHER_SECONDS)

    async def _head(self) -> tuple[Tip, int]:
        """Its tip and inbox position, or the log's start if part of the snapshot is missing."""
        async with self._redis.pipeline(transaction=True) as transaction:
            transaction.hgetall(self.key("head"))
            for table in TABLES:
                transaction.hlen(self.key(table))
            head, *sizes = await transaction.execute()
        tip = _tip(head)
        return (tip, int(head.get(b"inbox", 0))) if self._is_whole(head, sizes) else (Tip(), 0)

    def _is_whole(self, head: dict[bytes, bytes], sizes: Iterable[int]) -> bool:
        return [int(head.get(self.key(table).encode(), 0)) for table in TABLES] == list(sizes)

    async def _advance(
        self, before: Tip, after: Tip, inbox: int, records: dict[tuple[str, str], bytes]
    ) -> bool:
        if after == before:
            return (await self._head())[0] == before
        places = {table: place for place, table in enumerate({*TABLES, *(table for table, _ in records)}, 2)}
        arguments: list[int | str | bytes] = [*before, *after, inbox, FORMAT]
        for (table, key), record in records.items():
            arguments += places[table], key, record
        return bool(await self._write([self.key(table) for table in ("head", *places)], arguments))


def _gather(event: bytes, records: dict[tuple[str, str], bytes]) -> int:
    """Add a fact's records as `State.apply` would store them, and return its inbox position."""
    fact = decode(event, _OpaqueEvent).data
    for table, changed in fact.changes.items():
        for key, record in changed.items():
            written = bytes(record)
            records[table, key] = b"" if written == b"null" else written
    if fact.explanation:
        records["explanations", decode(fact.explanation, _Explained).workload] = bytes(fact.explanation)
    return fact.inbox
