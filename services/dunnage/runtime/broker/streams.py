"""Creates and configures a fleet's streams and buckets, and publishes to them in acknowledged bursts."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, TypeVar
from uuid import uuid4
from weakref import WeakKeyDictionary

from msgspec import Struct
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import api, errors
from nats.js.kv import KeyValue

from dunnage.runtime.base.tasks import OUTAGES, Interrupted, describe
from dunnage.runtime.base.telemetry import log
from dunnage.runtime.broker.log_identity import Damaged, Label, label_of, new_identity
from dunnage_schemas import subjects
from dunnage_schemas.codec import decode, encode

T = TypeVar("T")

ACK_SECONDS = 5
# A request that a cluster drops while it elects a leader is never answered, so it is soon made again.
API_SECONDS = 2
BURST = 256
DEAD_LETTERS_KEPT = 10_000
# The first server that appends in atomic batches, and the first that can sync each write to disk.
BATCHING_SINCE, SYNCING_SINCE = (2, 12, 1), (2, 10, 0)
# A standby takes over within the life of a lease plus one poll.
LEASE_BUCKET, LEASE_SECONDS = "dunnage-leases", 5.0
_LOCK_POLL_SECONDS = 0.05
_NAME_IN_USE = 10058
_TOO_FEW_SERVERS = (10005, 10023, 10074)

Outgoing = tuple[str, bytes, dict[str, str] | None]


def stream_name(kind: str, fleet: str) -> str:
    return f"dunnage-{kind}-{fleet}"


def log_stream(fleet: str) -> api.StreamConfig:
    return api.StreamConfig(
        name=stream_name("log", fleet),
        description=str(Label(new_identity())),
        subjects=[subjects.log(fleet)],
        discard=api.DiscardPolicy.NEW,
        duplicate_window=5,
        deny_delete=True,
    )


def other_streams(fleet: str) -> list[api.StreamConfig]:
    return [
        api.StreamConfig(
            name=stream_name("dead", fleet), subjects=[subjects.dead(fleet)], max_msgs=DEAD_LETTERS_KEPT
        ),
        # The description tells this inbox from an earlier one, whose sequences meant other events.
        api.StreamConfig(
            name=stream_name("in", fleet),
            description=uuid4().hex,
            subjects=[subjects.inbox(fleet)],
            discard=api.DiscardPolicy.NEW,
        ),
    ]


async def ensure_streams(nats: Client, fleet: str, replicas: int | None) -> None:
    """Create what is missing. A stream that exists keeps whatever limits an operator gave it."""
    found = await ensure_stream(nats, log_stream(fleet), replicas)
    _, inbox = [await ensure_stream(nats, config, replicas) for config in other_streams(fleet)]
    if server_version(nats) < BATCHING_SINCE:
        return
    try:
        if not (found.allow_atomic and found.subject_transform):
            await reconfigure(nats, stream_name("log", fleet), lambda config: _batching(fleet, config))
        if not inbox.allow_atomic:
            await reconfigure(nats, stream_name("in", fleet), lambda _: {"allow_atomic": True})
    except errors.APIError as error:
        log.warning("a stream cannot be set to take atomic batches", cause=describe(error))


def server_version(nats: Client) -> tuple[int, int, int]:
    version = nats.connected_server_version
    return version.major, version.minor, version.patch


def append_subject(fleet: str, event_type: str = ">") -> str:
    """Where the ledger offers facts. The stream stores those that it takes under their public subjects."""
    return f"dunnage.append.{fleet}.{event_type}"


def _batching(fleet: str, config: dict[str, Any]) -> dict[str, Any] | None:
    if config["subjects"] == [restored_subject(fleet)]:
        return None
    transform = {"src": append_subject(fleet), "dest": subjects.log(fleet)}
    return {
        "allow_atomic": True,
        "subjects": list(dict.fromkeys([*config["subjects"], append_subject(fleet)])),
        "subject_transform": config.get("subject_transform", transform),
    }


async def reconfigure(
    nats: Client, stream: str, changes: Callable[[dict[str, Any]], dict[str, Any] | None]
) -> None:
    """Change some of a stream's settings. They pass as JSON, since the client drops unknown ones.

    One process does so at a time. A lone server subscribes the stream to a new subject once for each update
    that overlaps the first, and until it restarts it then stores messages twice and refuses every batch.
    """
    request, lock = nats.jetstream()._api_request, f"{stream}.settings"

    async def wanted() -> dict[str, Any] | None:
        config: dict[str, Any] = (await request(f"$JS.API.STREAM.INFO.{stream}", b"", API_SECONDS))["config"]
        changed = config | (changes(config) or {})
        return None if changed == config else changed

    while config := await wanted():
        leases = await open_bucket(nats, LEASE_BUCKET, LEASE_SECONDS, config["num_replicas"])
        if (revision := await create_key(leases, lock, b"")) is None:
            await asyncio.sleep(_LOCK_POLL_SECONDS)
            continue
        try:
            if config := await wanted():
                await request(f"$JS.API.STREAM.UPDATE.{stream}", encode(config), ACK_SECONDS)
            return
        finally:
            with suppress(*OUTAGES):
                await leases.delete(lock, last=revision)


def check_open(fleet: str, config: api.StreamConfig) -> None:
    if damage := label_of(config).damage:
        raise Damaged(damage)
    if config.subjects == [restored_subject(fleet)]:
        raise Interrupted("the fleet is being restored; if that was broken off, run it again with --replace")


def restored_subject(fleet: str) -> str:
    """Where restored facts are stored, so that nothing that follows the log takes them for new orders."""
    return f"dunnage.restored.{fleet}"


async def ensure_stream(nats: Client, config: api.StreamConfig, replicas: int | None) -> api.StreamConfig:
    assert config.name
    jetstream = nats.jetstream(timeout=API_SECONDS)
    with suppress(errors.NotFoundError):
        return (await jetstream.stream_info(config.name)).config
    try:
        await create_replicated(
            nats, replicas, lambda count: jetstream.add_stream(config.evolve(num_replicas=count))
        )
    except errors.BadRequestError as error:
        if error.err_code != _NAME_IN_USE:
            raise
        return (await jetstream.stream_info(config.name)).config
    return config


async def open_bucket(
    nats: Client, name: str, life: float | None = None, replicas: int | None = None
) -> KeyValue:
    jetstream = nats.jetstream(timeout=API_SECONDS)
    try:
        return await jetstream.key_value(name)
    except errors.BucketNotFoundError:
        create = partial(jetstream.create_key_value, bucket=name, ttl=life, history=1)
        return await create_replicated(nats, replicas, lambda count: create(replicas=count))


async def create_key(bucket: KeyValue, key: str, value: bytes) -> int | None:
    """Return the new key's revision, or None if someone else has the key or is just writing it."""
    # After a refusal nats-py reads the key. It is not found if it has lapsed since, or if a cluster
    # refused because a rival's write was not yet stored.
    with suppress(errors.KeyWrongLastSequenceError, errors.KeyNotFoundError):
        return await bucket.create(key, value)
    return None


def is_clustered(nats: Client) -> bool:
    return bool(nats._server_info.get("cluster"))


async def create_replicated(nats: Client, replicas: int | None, create: Callable[[int], Awaitable[T]]) -> T:
    """Unless `replicas` is given, a cluster keeps three copies."""
    count = replicas or (3 if is_clustered(nats) else 1)
    try:
        return await create(count)
    except errors.APIError as error:
        if count == 1 or error.err_code not in _TOO_FEW_SERVERS:
            raise
        raise Interrupted(
            f"NATS cannot keep {count} replicas ({error.description}); add servers, or set nats.replicas"
        ) from None


class NotStored(Interrupted):
    """NATS has refused a message. Of an atomic batch it has then stored nothing."""


class _Refusal(Struct):
    description: str = ""


class _Ack(Struct):
    seq: int = 0
    error: _Refusal | None = None


_NO_STREAM = _Ack(error=_Refusal("no stream takes its subject"))


@dataclass(slots=True)
class _Burst:
    size: int
    # Why it was refused, if it was.
    outcome: asyncio.Future[str | None]
    sequences: list[int] = field(default_factory=list)


class _Bursts(dict[str, _Burst]):
    """The bursts of one connection that await acknowledgements, by their reply subjects."""

    def __init__(self, address: str) -> None:
        self.address, self.numbers = address, count()

    async def acknowledged(self, reply: Msg) -> None:
        if (burst := self.get(reply.subject)) and not burst.outcome.done():
            ack = decode(reply.data, _Ack) if reply.data else _NO_STREAM
            burst.sequences.append(ack.seq)
            if ack.error or len(burst.sequences) == burst.size:
                burst.outcome.set_result(ack.error.description if ack.error else None)


# One lasting subscription serves them all: a new one is costly, and a cluster has to spread it.
_BURSTS = WeakKeyDictionary[Client, _Bursts]()


def _as_batch(messages: Sequence[Outgoing]) -> list[Outgoing]:
    batch_id, batch = uuid4().hex, list[Outgoing]()
    for place, (subject, payload, own) in enumerate(messages, 1):
        headers = {**(own or {}), "Nats-Batch-Id": batch_id, "Nats-Batch-Sequence": str(place)}
        batch.append((subject, payload, headers))
    headers["Nats-Batch-Commit"] = "1"
    return batch


async def publish_burst(nats: Client, messages: Sequence[Outgoing], *, atomic: bool = False) -> list[int]:
    """Send without waiting in between, and return the stored sequences. Raises `Interrupted` at any refusal.

    Of an `atomic` batch only the last message is acknowledged, so only its sequence is returned.
    nats-py's `publish_async` is not used, because a refusal never reaches its future.
    """
    if not messages:
        return []
    if (bursts := _BURSTS.get(nats)) is None:
        bursts = _Bursts(nats.new_inbox())
        await nats.subscribe(f"{bursts.address}.*", cb=bursts.acknowledged)
        _BURSTS[nats] = bursts
    address = f"{bursts.address}.{next(bursts.numbers)}"
    seconds = ACK_SECONDS if len(messages) > 1 else API_SECONDS
    messages, silent = (_as_batch(messages), len(messages) - 1) if atomic else (messages, 0)
    burst = bursts[address] = _Burst(len(messages) - silent, asyncio.get_running_loop().create_future())
    try:
        async with asyncio.timeout(seconds):
            for place, (subject, payload, headers) in enumerate(messages):
                await nats.publish(subject, payload, reply="" if place < silent else address, headers=headers)
            refusal = await burst.outcome
    except TimeoutError:
        raise Interrupted(f"NATS did not acknowledge a message within {seconds} s") from None
    finally:
        del bursts[address]
    if refusal is not None:
        raise NotStored(f"NATS refused a message: {refusal}")
    return sorted(burst.sequences)
