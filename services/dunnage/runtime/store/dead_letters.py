"""A fleet's dead letters: the inbound messages that were not applied, and why."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple
from zlib import crc32

from msgspec import DecodeError
from msgspec.structs import replace
from nats.aio.client import Client
from nats.aio.msg import Msg

from dunnage.files.storage.formats import cloud_event
from dunnage.runtime.base.tasks import now
from dunnage.runtime.broker.reader import stored
from dunnage.runtime.broker.streams import Outgoing, publish_burst, stream_name
from dunnage.runtime.store.inbox import Inbox
from dunnage_schemas import subjects
from dunnage_schemas.codec import decode, encode
from dunnage_schemas.facts import DeadLetter, Event


class StoredLetter(NamedTuple):
    # Its sequence among the dead letters.
    number: int
    at: datetime
    letter: DeadLetter

    @property
    def event_type(self) -> str:
        return self.letter.subject.split(".", 3)[-1]

    @property
    def body(self) -> bytes:
        return self.letter.message_base64 or (self.letter.message or "").encode()


class DeadLetters:
    def __init__(self, nats: Client, fleet: str) -> None:
        self._nats, self._fleet, self._stream = nats, fleet, stream_name("dead", fleet)

    async def store(self, rejected: Sequence[tuple[Msg, str]]) -> None:
        """Store messages with why they were rejected. One that a later ledger rejects again is kept once."""
        await publish_burst(self._nats, [self._letter(message, reason) for message, reason in rejected])

    async def listed(self) -> list[StoredLetter]:
        letters = []
        async for message in stored(self._nats, self._stream):
            with suppress(DecodeError):
                event = decode(message.data, Event[DeadLetter])
                letters.append(StoredLetter(message.metadata.sequence.stream, event.time, event.data))
        return letters

    async def count(self) -> int:
        return (await self._nats.jetstream().stream_info(self._stream)).state.messages

    async def drop(self, letter: StoredLetter) -> None:
        await self._nats.jetstream().delete_msg(self._stream, letter.number)

    def _letter(self, message: Msg, reason: str) -> Outgoing:
        body, sequence = message.data, message.metadata.sequence.stream
        # The events of a batch share a sequence.
        letter_id = f"dead-{sequence}-{message.metadata.timestamp.timestamp()}-{crc32(body)}"
        letter = DeadLetter(
            reason=reason[:2000],
            subject=message.subject,
            sequence=sequence,
            size=len(body),
            asking=Inbox.is_asking(message),
        )
        room = self._nats.max_payload - len(encode(letter)) - 1024
        if len(body) <= room and (text := _as_text(body)) is not None and len(encode(text)) <= room:
            letter = replace(letter, message=text)
        else:
            most = room * 3 // 4
            letter = replace(letter, message_base64=body[:most], truncated=len(body) > most)
        event = cloud_event(self._fleet, letter_id, letter.TYPE, letter, now())
        return subjects.dead(self._fleet), event, {"Nats-Msg-Id": letter_id}


def _as_text(body: bytes) -> str | None:
    try:
        return body.decode()
    except UnicodeDecodeError:
        return None
