"""A fleet's checkpoints: its state at some revisions, as compressed archives in the JetStream object store.

One counts only while the log holds the very fact that it ends with, and the store holds all of it. A paused
ledger may save one late or a second time, so none takes another's place, and their order means nothing.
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
from dunnage.files.storage.raw_state import Fold, Image, Stored, check_format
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
    """An object's description."""

    revision: int
    id: str
    at: datetime
    records: int
    # The bucket's first sequence that may be part of it.
    since: int
    # The object's name.
    name: str
    format: int = FORMAT

    @property
    def tip(self) -> Tip:
        return Tip(self.revision, self.id)


class Checkpoints:
    def __init__(self, nats: Client, source: Log) -> None:
        self._nats, self._jetstream, self._log = nats, nats.jetstream(), source
        self._bucket = stream_name("checkpoints", source.fleet)
        self.stream = f"OBJ_{self._bucket}"

    async def listed(self) -> list[Checkpoint]:
        """Those that the log holds, oldest first."""
        return [one for one in await self.stored() if await self._log.holds(one.tip)]

    async def check(self) -> None:
        """Raises `Damaged` unless the log agrees with every checkpoint, and can be folded from one."""
        info = await self._log.info()
        for checkpoint in await self.stored():
            # A log without an identity may have been made anew beside the checkpoints of an earlier one.
            if self._log.label.identity or not info.created or checkpoint.at >= info.created:
                await self._log.vouches_for(checkpoint.tip, "a checkpoint")
        await self._log.stop_if(self.gap)

    async def gap(self) -> str | None:
        """Why the log cannot be folded to its end, if it cannot."""
        stored = (await self._log.info()).state
        if stored.last_seq and not stored.messages:
            return "the log was purged"
        if stored.messages and stored.messages <= stored.last_seq - stored.first_seq:
            return "facts were removed from the middle of the log"
        if stored.first_seq > 1 and not await self.listed():
            return f"the log starts at revision {stored.first_seq}, and no checkpoint holds what came before"
        return None

    async def stored(self) -> list[Checkpoint]:
        """All that are whole, whichever log they are of, oldest first."""
        try:
            objects = await self._read(lambda store: store.list(ignore_deletes=True))
        except NotFoundError:
            return []
        # The client takes an object's chunks away if the last step of writing it goes unacknowledged.
        prefix = f"$O.{self._bucket}.C."
        chunks = (await self._jetstream.stream_info(self.stream, f"{prefix}>")).state.subjects or {}
        whole = (one for one in objects if chunks.get(f"{prefix}{one.nuid}") == one.chunks)
        found = (decode((one.description or "").encode(), Checkpoint) for one in whole)
        return sorted(found, key=lambda one: one.revision)

    async def newest(self, empty: F) -> tuple[F, Tip]:
        """With none, it is the empty state before the log's start. Raises `Damaged`."""
        await self.check()
        listed = await self.listed()
        return (await self.fill(empty, listed[-1]), listed[-1].tip) if listed else (empty, Tip())

    async def load(self, checkpoint: Checkpoint) -> Image:
        return await self.fill(Image(), checkpoint)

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

    async def save(self, image: Stored, tip: Tip, replicas: int | None) -> Checkpoint:
        with _scratch() as packed:
            await asyncio.to_thread(_pack, self._log.fleet, image, packed)
            return await self._put(packed, image, tip, replicas)

    async def _put(self, packed: BufferedIOBase, image: Stored, tip: Tip, replicas: int | None) -> Checkpoint:
        records = sum((await asyncio.to_thread(image.sizes)).values())
        try:
            store = await self._jetstream.object_store(self._bucket)
        except NotFoundError:
            store = await create_replicated(
                self._nats,
                replicas,
                lambda count: self._jetstream.create_object_store(self._bucket, replicas=count),
            )
        since = (await self._jetstream.stream_info(self.stream)).state.last_seq + 1
        name = f"{tip.revision}-{uuid4().hex}"
        checkpoint = Checkpoint(*tip, image.at or now(), records, since, name)
        await store.put(name, packed, api.ObjectMeta(name=name, description=encode(checkpoint).decode()))
        return checkpoint

    async def trim_to(self, base: Checkpoint) -> list[Checkpoint]:
        """Have the log start at a checkpoint, once that has been read back. Returns those that are left."""
        if base not in await self.listed():
            raise Interrupted(f"the checkpoint at revision {base.revision} is gone")
        await self.fill(Fold(), base)
        await self._log.trim(base.tip)
        # Listed again, since another ledger may have saved one meanwhile.
        left = await self.listed()
        # A purge also takes what a killed writer left half written. Below 2, it would take everything.
        if (since := min((one.since for one in left), default=0)) > 1:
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


def _pack(fleet: str, image: Stored, packed: BufferedIOBase) -> None:
    with gzip.GzipFile("", "wb", 1, packed) as sink:
        Writer(sink, fleet, image).finish()
    packed.seek(0)


def _unpack(revision: int, packed: BufferedIOBase, empty: F) -> F:
    packed.seek(0)
    try:
        archive = Archive(Path(str(revision)), gzip.GzipFile("", "rb", fileobj=packed), empty)
        list(archive.facts())
    except BadFile as error:
        raise DamagedCheckpoint(f"the checkpoint at revision {revision} is damaged: {error.cause}") from None
    return archive.base
