"""Writing all that is stored of a fleet to one archive, and making a fleet of such an archive again.

Redis is in neither, since it follows from the log.
"""

from contextlib import aclosing, suppress
from functools import partial
from itertools import groupby, islice
from pathlib import Path

from msgspec.structs import replace
from nats.js.errors import NotFoundError

from dunnage.engine.rules.fleet import restate
from dunnage.engine.rules.judge import settle
from dunnage.files.errors import STANDARD_INPUT
from dunnage.files.storage.archive import Archive, Message, create_archive
from dunnage.files.storage.raw_state import Image
from dunnage.runtime.base.tasks import REDIS_OUTAGES, Interrupted, now
from dunnage.runtime.broker.log_identity import Label, identity_in, label_of, new_identity
from dunnage.runtime.broker.reader import stored
from dunnage.runtime.broker.streams import (
    ensure_stream,
    log_stream,
    other_streams,
    restored_subject,
    stream_name,
)
from dunnage.runtime.broker.tail import Tip
from dunnage.runtime.fleet.handles import Fleet
from dunnage_schemas import subjects
from dunnage_schemas.facts import RecordsKept

_AT_ONCE = 256


async def back_up(fleet: Fleet, path: Path) -> int:
    """Returns the last revision. The fleet may be running. Standard output cannot be begun again."""
    write = partial(_write, fleet, path)
    return await (write() if path == STANDARD_INPUT else fleet.history.steadily(write))


async def _write(fleet: Fleet, path: Path) -> int:
    """The inbox is read before the log's end is fixed, so each acknowledged event is in one or the other."""
    await fleet.log.require_open()
    inbox = (await fleet.inbox.info()).config.description
    waiting = [one async for one in stored(fleet.nats, stream_name("in", fleet.name))]
    image, end = await fleet.history.base(), await fleet.log.last_revision()
    with create_archive(path, fleet.name, image) as archive:
        async with aclosing(fleet.history.facts(image.revision, end, image.inbox)) as facts:
            async for _, event in facts:
                archive.fact(event)
                image.fold(event)
        judged = image.inbox if image.state(only="status").status.inbox == inbox else 0
        for one in waiting:
            if one.metadata.sequence.stream > judged:
                event_type = one.subject.removeprefix(subjects.inbox(fleet.name, ""))
                archive.message(
                    Message(stream="in", type=event_type, asking=fleet.inbox.is_asking(one), body=one.data)
                )
        async for one in stored(fleet.nats, stream_name("dead", fleet.name)):
            archive.message(Message(stream="dead", body=one.data))
    return end


async def has_data(fleet: Fleet) -> bool:
    for kind in ("log", "in"):
        with suppress(NotFoundError):
            if (await fleet.nats.jetstream().stream_info(stream_name(kind, fleet.name))).state.last_seq:
                return True
    return False


async def restore(fleet: Fleet, archive: Archive[Image]) -> int:
    """Replace whatever is stored of the fleet, and return the last revision. No worker may be running.

    Until the last step the log takes no subject but that of restored facts, so no ledger can write to it.
    """
    jetstream, image, known = fleet.nats.jetstream(), archive.base, []
    with suppress(NotFoundError):
        known.append(label_of((await fleet.log.info()).config).identity)
    with suppress(*REDIS_OUTAGES):
        known.append(identity_in(await fleet.snapshot.tip()))
    label = Label(new_identity(known), restored=True)
    await new_log(fleet, image.revision, label, tries=1)
    for stream in (stream_name("in", fleet.name), stream_name("dead", fleet.name), fleet.checkpoints.stream):
        await _delete(fleet, stream)

    tip = await begin_log(fleet, label, image) if image.revision else Tip()
    facts = archive.facts()
    while part := list(islice(facts, _AT_ONCE)):
        tip = await fleet.log.restore(label.identity, tip.revision, part)
        for event in part:
            image.fold(event)

    # A watched fleet has moved on since the backup, so nothing is decided until it has been listed again.
    state = image.state()
    status = replace(state.status, synced=False, inbox="")
    unsynced = restate(state, status, "the fleet was restored from a backup")
    await fleet.log.restore(
        label.identity, tip.revision, [fleet.log.entry(one, now()).payload for one in settle(state, unsynced)]
    )

    for config in other_streams(fleet.name):
        await ensure_stream(fleet.nats, config, fleet.replicas)
    for asking, run in groupby(
        (one for one in archive.messages if one.stream == "in"), lambda one: one.asking
    ):
        await fleet.inbox.forward([(one.type, one.body) for one in run], asking=asking)
    for one in archive.messages:
        if one.stream == "dead":
            await jetstream.publish(subjects.dead(fleet.name), one.body)
    await fleet.log.open(label)
    return tip.revision


async def new_log(fleet: Fleet, first: int, label: Label, tries: int = 10) -> None:
    """Put an empty, closed log in the place of the present one. A running worker may make its own first."""
    closed = log_stream(fleet.name).evolve(
        description=str(label), subjects=[restored_subject(fleet.name)], first_seq=first or None
    )
    for _ in range(tries):
        await _delete(fleet, stream_name("log", fleet.name))
        if (await ensure_stream(fleet.nats, closed, fleet.replicas)).description == closed.description:
            return
    raise Interrupted("a worker is running, and has made an empty log; stop it, and run this again")


async def begin_log(fleet: Fleet, label: Label, image: Image) -> Tip:
    """Have an empty, closed log start with a checkpoint of an image."""
    await fleet.log.start_at(image.revision)
    anchor = fleet.log.entry(RecordsKept(revision=image.revision, inbox=image.inbox), image.at or now())
    tip = await fleet.log.restore(label.identity, image.revision - 1, [anchor.payload])
    await fleet.checkpoints.save(image, tip, fleet.replicas)
    return tip


async def _delete(fleet: Fleet, stream: str) -> None:
    with suppress(NotFoundError):
        await fleet.nats.jetstream().delete_stream(stream)
