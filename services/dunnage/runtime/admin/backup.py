"""Writes all that is stored of a fleet to one archive, and restores a fleet from such an archive.

Redis is left out, since it follows from the log.
"""

from contextlib import aclosing, suppress
from functools import partial
from itertools import groupby, islice
from pathlib import Path

from msgspec.structs import replace
from nats.js.errors import NotFoundError

from dunnage.engine.rules.judge import settle
from dunnage.engine.rules.status import set_status
from dunnage.files.errors import STANDARD_INPUT
from dunnage.files.storage.archive import Archive, Message, create_archive
from dunnage.files.storage.folds import EncodedState
from dunnage.runtime.admin import closed_log
from dunnage.runtime.base.tasks import REDIS_OUTAGES
from dunnage.runtime.broker.log_identity import Label, identity_in, label_of, new_identity
from dunnage.runtime.broker.reader import stored
from dunnage.runtime.broker.streams import ensure_stream, other_streams, stream_name
from dunnage.runtime.broker.tail import Tip
from dunnage.runtime.fleet.handles import Fleet
from dunnage_schemas import subjects

_AT_ONCE = 256


async def back_up(fleet: Fleet, path: Path) -> int:
    """Write a backup of a fleet, which may be running, and return its last revision.

    If the log is trimmed meanwhile, a file is written again. Standard output cannot be, so that fails.
    """
    write = partial(_write, fleet, path)
    return await (write() if path == STANDARD_INPUT else fleet.history.retry_if_trimmed(write))


async def _write(fleet: Fleet, path: Path) -> int:
    """The inbox is read before the log's end is fixed, so each acknowledged event is in one or the other."""
    await fleet.log.require_open()
    inbox = (await fleet.inbox.info()).config.description
    waiting = [message async for message in stored(fleet.nats, fleet.inbox.stream)]
    encoded, end = await fleet.history.base(), await fleet.log.last_revision()
    with create_archive(path, fleet.name, encoded) as archive:
        async with aclosing(fleet.history.facts(encoded.revision, end, encoded.inbox)) as facts:
            async for _, event in facts:
                archive.fact(event)
                encoded.fold(event)
        judged = encoded.inbox if encoded.state(only="status").status.inbox == inbox else 0
        for message in waiting:
            if message.metadata.sequence.stream > judged:
                event_type = message.subject.removeprefix(subjects.inbox(fleet.name, ""))
                asking = fleet.inbox.is_asking(message)
                archive.message(Message(stream="in", type=event_type, asking=asking, body=message.data))
        async for message in stored(fleet.nats, stream_name("dead", fleet.name)):
            archive.message(Message(stream="dead", body=message.data))
    return end


async def has_data(fleet: Fleet) -> bool:
    for kind in ("log", "in"):
        with suppress(NotFoundError):
            if (await fleet.nats.jetstream().stream_info(stream_name(kind, fleet.name))).state.last_seq:
                return True
    return False


async def restore(fleet: Fleet, archive: Archive[EncodedState]) -> int:
    """Replace whatever is stored of the fleet, and return the last revision. No worker may be running."""
    jetstream, encoded, known = fleet.nats.jetstream(), archive.base, []
    with suppress(NotFoundError):
        known.append(label_of((await fleet.log.info()).config).identity)
    with suppress(*REDIS_OUTAGES):
        known.append(identity_in(await fleet.snapshot.tip()))
    label = Label(new_identity(known), restored=True)
    await closed_log.create(fleet, encoded.revision, label, tries=1)
    for stream in (fleet.inbox.stream, stream_name("dead", fleet.name), fleet.checkpoints.stream):
        with suppress(NotFoundError):
            await jetstream.delete_stream(stream)

    tip = await closed_log.start_from(fleet, label, encoded) if encoded.revision else Tip()
    facts = archive.facts()
    while part := list(islice(facts, _AT_ONCE)):
        tip = await closed_log.append(fleet, label, tip.revision, part)
        for event in part:
            encoded.fold(event)

    # A watched fleet has moved on since the backup, so nothing is decided until it has been listed again.
    state = encoded.state()
    status = replace(state.status, synced=False, inbox="")
    unsynced = set_status(state, status, "the fleet was restored from a backup")
    await closed_log.append_facts(fleet, label, tip.revision, settle(state, unsynced))

    for config in other_streams(fleet.name):
        await ensure_stream(fleet.nats, config, fleet.replicas)
    unjudged = (message for message in archive.messages if message.stream == "in")
    for asking, run in groupby(unjudged, lambda message: message.asking):
        await fleet.inbox.forward([(message.type, message.body) for message in run], asking=asking)
    for message in archive.messages:
        if message.stream == "dead":
            await jetstream.publish(subjects.dead(fleet.name), message.body)
    await closed_log.reopen(fleet, label)
    return tip.revision
