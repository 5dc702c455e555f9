"""The fleet's state in Redis: a hash for each table, and a head that says which revision they reflect.

The ledger keeps it by folding the log into it, so it is always exactly some prefix of the log, or has the
revision 0. Each write is guarded by the head, and copies the records' JSON without decoding it. The head also
holds each hash's size, under that hash's key, so that the ledger notices if Redis has evicted a hash.

A snapshot of an earlier format can be read. The ledger never adds to one, but writes it anew from the log.
"""

import asyncio
from collections.abc import Iterable
from contextlib import aclosing
from typing import Any
from uuid import uuid4

from redis.asyncio import Redis

from dunnage.engine.state import State
from dunnage.files.storage.folds import EncodedState, Spool, StateBuilder
from dunnage.files.storage.formats import Records, check_format, check_tables, effect_of, in_current_format
from dunnage.runtime.base.tasks import Interrupted, wait
from dunnage.runtime.broker.log_identity import has_identity
from dunnage.runtime.broker.reader import IDLE_SECONDS
from dunnage.runtime.broker.tail import Tip
from dunnage.runtime.store.checkpoints import Checkpoints
from dunnage.runtime.store.history import History
from dunnage.runtime.store.log import Log
from dunnage_schemas.codec import decode
from dunnage_schemas.facts import CURRENT, FORMAT, TABLES
from dunnage_schemas.records import Status

# This pause lets facts gather into one write.
_GATHER_SECONDS = 0.01
_FACTS_PER_WRITE = 512
_RECORDS_PER_READ = 2000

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
if ARGV[1] ~= '0' and redis.call('HGET', KEYS[1], 'format') ~= ARGV[6] then return 0 end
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
# Where the scripts find each table among their keys. Lua counts from 1, and the head comes first.
_KEY_NUMBERS = {table: number for number, table in enumerate(TABLES, 2)}
_CHANGED = "the snapshot was emptied, rolled back or written by another ledger"

Head = dict[bytes, bytes]


def _format(head: Head) -> int:
    return int(head.get(b"format", FORMAT))


def _records(head: Head, table: str, stored: dict[bytes, bytes]) -> Records:
    """Convert part of a hash, which was read together with `head`, to records of the current format."""
    records = {(table, key.decode(errors="replace")): record for key, record in stored.items()}
    return in_current_format(records, _format(head))


def _tip(head: Head) -> Tip:
    """Raises `NewerFormat`. A later build's table is no obstacle for as long as it is empty."""
    check_format(_format(head))
    filled = (key.decode() for key, size in head.items() if b":" in key and size != b"0")
    check_tables(key.rpartition(":")[2] for key in filled)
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
            self._checking = asyncio.ensure_future(self._redis.hgetall(self.key("head")))
            # Its caller may be gone by the time that it fails.
            self._checking.add_done_callback(lambda done: done.cancelled() or done.exception())
        _tip(await asyncio.shield(self._checking))

    async def load(self, source: Log, checkpoints: Checkpoints) -> tuple[State, Tip] | None:
        """Return the state at the head, unless the snapshot is empty, partial, rolled back or of another log.

        It is read in pieces while the ledger writes on, so that neither Redis nor this process is held up.
        Facts hold whole records, so folding in those that were logged meanwhile makes the pieces agree.
        """
        head, whole = await self._head()
        if not (await source.verify_holds(first := _tip(head), "Redis") and whole):
            return None
        builder, last = StateBuilder(first.revision, int(head.get(b"inbox", 0))), first
        written = _format(head)
        for table in TABLES:
            cursor = 0 if self._size(head, table) else None
            while cursor is not None:
                head, cursor, records = await self._piece(table, cursor)
                if last.revision > (last := _tip(head)).revision or _format(head) != written:
                    return None
                builder.write(_records(head, table, records))
        if last != first and not (
            # The log may have been trimmed or replaced meanwhile, and might never reach `last`.
            await source.holds(first)
            and await source.holds(last)
            and await History(source, checkpoints).advance(builder, last.revision) == last
        ):
            return None
        state = builder.state()
        if written != FORMAT:
            # The migration changes the tables' sizes, so only Redis can say that nothing was evicted.
            return (state, last) if await self._head() == (head, True) else None
        return (state, last) if self._is_whole(head, (len(state.tables[name]) for name in TABLES)) else None

    async def _piece(self, table: str, cursor: int) -> tuple[Head, int | None, dict[bytes, bytes]]:
        """Read some records, with the head at that moment and the next cursor, if there are more."""
        async with self._redis.pipeline(transaction=True) as transaction:
            transaction.hgetall(self.key("head"))
            transaction.hscan(self.key(table), cursor, count=_RECORDS_PER_READ)
            head, (cursor, records) = await transaction.execute()
        return head, cursor or None, records

    async def contents(self) -> tuple[EncodedState, Tip, bool]:
        """Read all that Redis has at one moment, and say whether each hash has the size in the head."""
        async with self._redis.pipeline(transaction=True) as transaction:
            for table in ("head", *TABLES):
                transaction.hgetall(self.key(table))
            head, *tables = await transaction.execute()
        tip = _tip(head)
        encoded = EncodedState(tip.revision, int(head.get(b"inbox", 0)))
        for table, stored in zip(TABLES, tables, strict=True):
            encoded.write(_records(head, table, stored))
        return encoded, tip, self._is_whole(head, map(len, tables))

    async def keep(self, source: Log, checkpoints: Checkpoints) -> None:
        """Follow the log from the head, for ever. Raises `Interrupted` if the snapshot changes under it.

        A snapshot that has facts which the log has lost is never overwritten.
        """
        head, whole = await self._head()
        tip, inbox = _tip(head), int(head.get(b"inbox", 0))
        if not (await source.verify_holds(tip, "Redis") and whole and _format(head) == FORMAT):
            await self.save_if_only_copy(tip, source, checkpoints)
            tip, inbox = await self._rebuild(head, checkpoints)
        history, tail = History(source, checkpoints), source.tail
        while True:
            end, batch = await source.last_revision(), []
            async with aclosing(history.facts(tip.revision, end, inbox)) as facts:
                async for fact in facts:
                    batch.append(fact)
                    if len(batch) == _FACTS_PER_WRITE or fact[0].revision == end:
                        (tip, inbox), batch = await self._advance(tip, batch), []
            while await wait(tail.arrived, IDLE_SECONDS):
                if len(tail) < _FACTS_PER_WRITE:
                    await asyncio.sleep(_GATHER_SECONDS)
                if not (batch := tail.take(tip, _FACTS_PER_WRITE)):
                    break
                tip, inbox = await self._advance(tip, batch)
            head, whole = await self._head()
            if _tip(head) != tip or _format(head) != FORMAT or (tip.revision and not whole):
                raise Interrupted(_CHANGED)
            if not await source.verify_holds(tip, "Redis"):
                raise Interrupted("the log no longer has the snapshot's revision")

    async def save_if_only_copy(self, tip: Tip, source: Log, checkpoints: Checkpoints) -> None:
        """Save the snapshot, which ends at `tip`, as a checkpoint if the log's start is missing.

        Before logs had identities, one could be trimmed past every checkpoint while Redis had the state.
        """
        if tip.revision and not has_identity(tip) and await checkpoints.gap():
            encoded, tip, whole = await self.contents()
            if whole and await source.holds(tip):
                await checkpoints.save(encoded, tip)

    async def _advance(self, tip: Tip, facts: list[tuple[Tip, bytes]]) -> tuple[Tip, int]:
        records: Records = {}
        for _, event in facts:
            effect = effect_of(event)
            records |= effect.records
        await self._write(tip, facts[-1][0], effect.inbox, records)
        return facts[-1][0], effect.inbox

    async def _rebuild(self, head: Head, checkpoints: Checkpoints) -> tuple[Tip, int]:
        """Write the newest checkpoint. Each write leaves a new id, so the next notices if it was lost."""
        spool, tip = await checkpoints.newest(Spool())
        marker = Tip(0, uuid4().hex)
        await self._run(_CLEAR, [*_tip(head), marker.id])
        for table, records in spool.parts():
            before, marker = marker, Tip(0, uuid4().hex)
            await self._write(before, marker, 0, {(table, key): record for key, record in records.items()})
        await self._write(marker, tip, spool.inbox, {})
        return tip, spool.inbox

    async def status(self) -> Status:
        """The fleet's status record alone, as recent as Redis has it."""
        stored: Any = await self._redis.hget(self.key("status"), CURRENT)
        return decode(stored or b"{}", Status)

    async def inbox_position(self) -> int:
        """How much of the inbox had been judged at its revision."""
        stored: Any = await self._redis.hget(self.key("head"), "inbox")
        return int(stored or 0)

    async def revision(self) -> int:
        return (await self.tip()).revision

    async def whole_revision(self) -> int:
        """Return the snapshot's revision, or 0 if it lacks records."""
        head, whole = await self._head()
        return _tip(head).revision if whole else 0

    async def tip(self) -> Tip:
        return _tip((await self._head())[0])

    async def _head(self) -> tuple[Head, bool]:
        async with self._redis.pipeline(transaction=True) as transaction:
            transaction.hgetall(self.key("head"))
            for table in TABLES:
                transaction.hlen(self.key(table))
            head, *sizes = await transaction.execute()
        return head, self._is_whole(head, sizes)

    def _is_whole(self, head: Head, sizes: Iterable[int]) -> bool:
        return _tip(head).revision > 0 and [self._size(head, table) for table in TABLES] == list(sizes)

    def _size(self, head: Head, table: str) -> int:
        return int(head.get(self.key(table).encode(), 0))

    async def _write(self, before: Tip, after: Tip, inbox: int, records: Records) -> None:
        arguments: list[int | str | bytes] = [*before, *after, inbox, FORMAT]
        for (table, key), record in records.items():
            arguments += _KEY_NUMBERS[table], key, record
        await self._run(_WRITE, arguments)

    async def _run(self, script: str, arguments: list[int | str | bytes]) -> None:
        """The script is sent each time, since loading it would need every shard of a cluster."""
        keys = [self.key(table) for table in ("head", *TABLES)]
        if not await self._redis.eval(script, len(keys), *keys, *arguments):
            raise Interrupted(_CHANGED)
