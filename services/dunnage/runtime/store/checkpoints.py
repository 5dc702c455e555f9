"""A fleet's checkpoints: its state at some revisions, as compressed archives in the JetStream object store.

A checkpoint counts only while the log holds the very fact that it ends with, and the store holds all of its
chunks. A paused ledger may save one late or twice, so each has a name of its own and none is overwritten.
"""

import asyncio
import gzip
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from datetime import datetime
from io import BufferedIOBase
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import TypeVar, cast
from uuid import uuid4

from msgspec import Struct
from nats.aio.client import Client
from nats.js import api
from nats.js.errors import NotFoundError
from nats.js.object_store import ObjectStore

from dunnage.files.errors import BadFile
from dunnage.files.storage.archive import Archive, Writer
from dunnage.files.storage.folds import EncodedState, Fold, Spool
from dunnage.files.storage.formats import check_format
from dunnage.runtime.base.tasks import Interrupted, now
from dunnage.runtime.broker.streams import create_replicated, stream_name
from dunnage.runtime.broker.tail import Tip
from dunnage.runtime.store.log import Log
from dunnage_schemas.codec import decode, encode
from dunnage_schemas.facts import FORMAT

T = TypeVar("T")
F = TypeVar("F", bound=Fold)

# The client waits for ever for a listing or an object that it will not get.
_PATIENCE_SECONDS = 10
_ATTEMPTS = 4
_BYTES_A_SECOND = 2**20
_BYTES_IN_MEMORY = 2**24


class DamagedCheckpoint(Interrupted):
    """A checkpoint is there, and cannot be read."""


class Checkpoint(Struct, frozen=True):
    """What the object store keeps as a checkpoint's description."""

    revision: int
    id: str
    at: datetime
    records: int
    # No chunk of the object lies before this sequence of the bucket's stream.
    since: int
    # The object's name.
    name: str
    format: int = FORMAT

    @property
    def tip(self) -> Tip:
        return Tip(self.revision, self.id)


class Checkpoints:
    def __init__(self, nats: Client, source: Log, replicas: int | None) -> None:
        self._nats, self._jetstream, self._log = nats, nats.jetstream(), source
        self._bucket, self._replicas = stream_name("checkpoints", source.fleet), replicas
        self.stream = f"OBJ_{self._bucket}"

    async def listed(self) -> list[Checkpoint]:
        """Return the checkpoints whose last fact the log holds, oldest first."""
        return [checkpoint for checkpoint in await self.stored() if await self._log.holds(checkpoint.tip)]

    async def check(self) -> None:
        """Raises `Damaged` unless the log agrees with every checkpoint, and can be folded from one."""
        info = await self._log.info()
        for checkpoint in await self.stored():
            # A log without an identity may have been made anew beside the checkpoints of an earlier one.
            if self._log.label.identity or not info.created or checkpoint.at >= info.created:
                await self._log.verify_holds(checkpoint.tip, "a checkpoint")
        await self._log.stop_if(self.gap)

    async def gap(self) -> str | None:
        """Say why the log cannot be folded to its end, or return None if it can."""
        stored = (await self._log.info()).state
        if stored.last_seq and not stored.messages:
            return "the log was purged"
        if stored.messages and stored.messages <= stored.last_seq - stored.first_seq:
            return "facts were removed from the middle of the log"
        if stored.first_seq > 1 and not await self.listed():
            return f"the log starts at revision {stored.first_seq}, and no checkpoint holds what came before"
        return None

    async def stored(self) -> list[Checkpoint]:
        """Return every complete checkpoint, also those of another log, oldest first."""
        try:
            objects = await self._read(lambda store: store.list(ignore_deletes=True))
        except NotFoundError:
            return []
        # The client takes an object's chunks away if the last step of writing it goes unacknowledged.
        prefix = f"$O.{self._bucket}.C."
        chunks = (await self._jetstream.stream_info(self.stream, f"{prefix}>")).state.subjects or {}
        whole = (info for info in objects if chunks.get(f"{prefix}{info.nuid}") == info.chunks)
        found = (decode((info.description or "").encode(), Checkpoint) for info in whole)
        return sorted(found, key=lambda checkpoint: checkpoint.revision)

    async def newest(self, empty: F) -> tuple[F, Tip]:
        """Fill `empty` from the newest checkpoint, or leave it empty if there is none. Raises `Damaged`."""
        await self.check()
        listed = await self.listed()
        return (await self.fill(empty, listed[-1]), listed[-1].tip) if listed else (empty, Tip())

    async def load(self, checkpoint: Checkpoint) -> EncodedState:
        return await self.fill(EncodedState(), checkpoint)

    async def fill(self, empty: F, checkpoint: Checkpoint) -> F:
        check_format(checkpoint.format)

        async def fetch(store: ObjectStore) -> BufferedIOBase:
            # Each attempt has a file of its own, since an abandoned one may still be written to.
            await store.get(checkpoint.name, packed := files.enter_context(_scratch()))
            return packed

        size = (await self._read(lambda store: store.get_info(checkpoint.name))).size or 0
        with ExitStack() as files:
            packed = await self._read(fetch, size)
            return await asyncio.to_thread(_unpack, checkpoint.revision, packed, empty)

    async def save(self, encoded: EncodedState | Spool, tip: Tip) -> Checkpoint:
        with _scratch() as packed:
            await asyncio.to_thread(_pack, self._log.fleet, encoded, packed)
            records = sum((await asyncio.to_thread(encoded.sizes)).values())
            try:
                store = await self._jetstream.object_store(self._bucket)
            except NotFoundError:
                store = await create_replicated(self._nats, self._replicas, self._create_store)
            since = (await self._jetstream.stream_info(self.stream)).state.last_seq + 1
            name = f"{tip.revision}-{uuid4().hex}"
            checkpoint = Checkpoint(*tip, encoded.at or now(), records, since, name)
            await store.put(name, packed, api.ObjectMeta(name=name, description=encode(checkpoint).decode()))
            return checkpoint

    async def _create_store(self, replicas: int) -> ObjectStore:
        return await self._jetstream.create_object_store(self._bucket, replicas=replicas)

    async def trim_to(self, base: Checkpoint) -> list[Checkpoint]:
        """Drop the facts before a checkpoint, once it has been read back. Returns the checkpoints left."""
        if base not in await self.listed():
            raise Interrupted(f"the checkpoint at revision {base.revision} is gone")
        await self.fill(Fold(), base)
        await self._log.trim(base.tip)
        # They are listed again, since another ledger may have saved one meanwhile.
        left = await self.listed()
        # A purge also takes what a killed writer left half written. Below 2, it would take everything.
        if (since := min((checkpoint.since for checkpoint in left), default=0)) > 1:
            await self._jetstream.purge_stream(self.stream, seq=since)
        return left

    async def _read(self, read: Callable[[ObjectStore], Awaitable[T]], size: int = 0) -> T:
        """A cluster that has just lost or regained a server may leave one attempt unanswered."""
        for _ in range(_ATTEMPTS):
            with suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE_SECONDS + size / _BYTES_A_SECOND):
                    return await read(await self._jetstream.object_store(self._bucket))
        raise Interrupted(f"NATS does not answer for the checkpoints in {self._bucket}")


def _scratch() -> BufferedIOBase:
    return cast(BufferedIOBase, SpooledTemporaryFile(_BYTES_IN_MEMORY))


def _pack(fleet: str, encoded: EncodedState | Spool, packed: BufferedIOBase) -> None:
    with gzip.GzipFile("", "wb", 1, packed) as sink:
        Writer(sink, fleet, encoded).finish()
    packed.seek(0)


def _unpack(revision: int, packed: BufferedIOBase, empty: F) -> F:
    packed.seek(0)
    try:
        archive = Archive(Path(str(revision)), gzip.GzipFile("", "rb", fileobj=packed), empty)
        list(archive.facts())
    except BadFile as error:
        raise DamagedCheckpoint(f"the checkpoint at revision {revision} is damaged: {error.cause}") from None
    return archive.base
